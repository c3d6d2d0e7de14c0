"""A Selection beside our own dense call, and beside the same choice as a mask function.

Every rate counts the keys that a list has room for, so a ratio is a ratio of times.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attentile
from attentile.front import batches, dispatch, launching, lists, options
from attentile.front.problem import Problem
from attentile.front.running import Planned
from attentile.tools import contest, reference, timing
from attentile.tools.bench.settings import Settings
from attentile.tools.bench.steps import Row, SuiteStep
from attentile.tools.contenders import Contender
from attentile.tools.workload import Inputs, Pass, Workload

_ROWS_CHECKED = 48
_ATTENDING = ("forward", "token_forward", "decode", "merge")  # the kernels that are no part of preparing


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dims: tuple[int, int]
    query_block: int
    key_block: int
    share: int  # a list has room for one key in so many
    rivals: bool = True  # whether dense attention is affordable
    latent: bool = False  # whether the values are the keys' first columns


_GPU = (
    Shape(8, 8, (128, 128), 64, 64, 8),  # as in VSA
    Shape(8, 8, (128, 128), 128, 128, 8),
    Shape(16, 1, (128, 128), 1, 64, 32),  # as in NSA
    # As in DeepSeek-V3.2, for the last eighth of the queries.
    Shape(128, 1, (576, 512), 1, 1, 16, rivals=False, latent=True),
)
_CPU = tuple(Shape(4, 1, (64, 64), *blocks, 32) for blocks in ((64, 64), (1, 64), (1, 1)))


def steps(settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    gpu = device.type == "cuda"
    for dtype in settings.dtypes:
        for length in settings.lengths or (32768 if gpu else 8192,):
            for shape in _GPU if gpu else _CPU:
                queries, keys = (length, None) if shape.rivals else (max(length // 8, 1), length)
                workload = Workload(dtype, 1, queries, *shape[:2], *shape.dims, causal=not gpu, keys=keys)
                count = max(length // shape.share // shape.key_block, 1)
                label = f"{workload}, {count} x {shape.key_block} keys for each {shape.query_block}"
                yield SuiteStep(label, functools.partial(_race, label, workload, shape, count, settings, device))


def _race(
    label: str, workload: Workload, shape: Shape, count: int, settings: Settings, device: torch.device
) -> Iterator[contest.Cell | Row]:
    inputs, (rows, columns) = workload.inputs(device), (shape.query_block, shape.key_block)
    if shape.latent:
        inputs = inputs._replace(v=inputs.k[..., : workload.value_dim])
    indices, table = _choose(workload, shape, count, device)
    selection, group = attentile.Selection(indices, query_block=rows, key_block=columns), shape.heads // shape.kv_heads
    masks: dict[str, Any] = {"attentile": selection}
    if shape.rivals:
        masks |= {"dense": None, "mask function": lambda b, h, i, j: table[h // group, i // rows, j // columns]}
    scores = workload.length * workload.key_length / (2 if workload.causal else 1)
    share = workload.length * count * columns / scores
    for which in settings.passes:
        q, k, v = (x.detach().requires_grad_(which != "forward") for x in inputs[:3])
        chosen, runners = (
            attentile.which_backend(q, k, v.shape[3] if shape.latent else v, mask=selection, backend=settings.backend),
            [],
        )
        for name, mask in masks.items():
            given = {"causal": workload.causal, "mask": mask, "deterministic": settings.deterministic}
            attend = functools.partial(
                _latent if shape.latent else attentile.attention, backend=settings.backend, **given
            )
            contender = Contender(name, workload, attend, ours=True)
            check = functools.partial(_check, attend, workload, shape, None if mask is None else table, inputs, which)
            prepare = functools.partial(contender.prepare, which, inputs)
            runners.append(
                contest.Runner(name, prepare, check, workload.flops(which) * share, workload.bytes(which), True)
            )
        yield contest.Cell(label, workload.dtype, which, chosen, contest.race(runners, device, settings.rounds))
    if chosen != "cpu":  # whose kernels sort each list as they reach it
        problem = batches.dense(*inputs[:3], workload.causal, None, None, False)
        options.apply(problem, mask=selection)
        seconds = timing.fastest(_preparation(problem, chosen), device, settings.rounds + 1)
        yield Row(label, {"ms": seconds * 1e3}, "preparing the lists, which the times above include")


def _latent(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """The keys' gradient takes in that of the values. `v` lends its width, and must be in the graph all the same."""
    out: Tensor = attentile.attention(q, k + 0 * v[:, :1, :, :1] if v.requires_grad else k, v.shape[3], **options)
    return out


def _preparation(problem: Problem, backend: str) -> timing.Call:
    """In a CUDA family, the forward's plan without the kernels that attend."""
    call, device = problem.describe(), problem.q.device
    planned = dispatch.route(call, device, backend).run
    if not isinstance(planned, Planned):
        return lambda: lists.prepared(problem, lists.places(problem))
    plan = planned.plan(problem)
    plan = plan._replace(launches=tuple(x for x in plan.launches if x.function not in _ATTENDING))
    return functools.partial(launching.OnGpu(call, device, launching.architecture(device), lambda _: plan), problem)


def _choose(workload: Workload, shape: Shape, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Random lists in random order, and the same as booleans, `(Hk, lists, blocks)`."""
    first_rows = torch.arange(0, workload.length, shape.query_block, device=device)
    first_keys = torch.arange(0, workload.key_length, shape.key_block, device=device)
    generator = torch.Generator(device).manual_seed(0)
    scores = torch.rand(shape.kv_heads, len(first_rows), len(first_keys), generator=generator, device=device)
    if workload.causal:
        scores.masked_fill_(first_keys > first_rows[:, None], -1.0)
    top, indices = scores.topk(min(count, len(first_keys)))
    table = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, indices, top >= 0)
    return indices.masked_fill(top < 0, -1).int()[None], table


def _check(
    attend: Callable[..., Any],
    workload: Workload,
    shape: Shape,
    table: Tensor | None,
    inputs: Inputs,
    which: Pass,
    _: Any,
) -> float:
    """The worst relative error beside float64, in a call of its own whose `d_out` is zero outside a few rows."""
    device = inputs.q.device
    rows = torch.arange(workload.length - 1, -1, -(workload.length // _ROWS_CHECKED | 1), device=device)
    keys = torch.arange(workload.key_length, device=device)
    kept = (keys <= rows[:, None]) | (not workload.causal)
    if table is not None:
        kept = kept & table[:, None, rows // shape.query_block][..., keys // shape.key_block]

    def naive(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        values = k[..., : v.shape[3]] + 0 * v if shape.latent else v
        scores = torch.einsum("ihgd,jhd->hgij", torch.unflatten(q[0], 1, (shape.kv_heads, -1)), k[0])
        weights = (scores * workload.dim**-0.5).masked_fill(~kept, -torch.inf).softmax(3)
        return torch.einsum("hgij,jhd->ihgd", weights, values[0]).flatten(1, 2)[None]

    def results(function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(which != "forward") for x in tensors]
        out = function(*leaves)
        return [out, *(torch.autograd.grad(out, leaves, inputs.d_out[:, rows].to(out)) if out.requires_grad else ())]

    ours = results(lambda *x: attend(*x)[:, rows], *inputs[:3])
    exact = results(naive, inputs.q[:, rows].double(), inputs.k.double(), inputs.v.double())
    worst = 0.0
    for name, x, y in zip(("out", "dq", "dk", "dv"), ours, exact, strict=False):
        error = ((x[:, rows] if name == "dq" else x) - y).norm() / y.norm().clamp(min=1)  # a gradient may be zero
        worst = max(worst, reference.accept(name, error.item(), workload.dtype))
    return worst
