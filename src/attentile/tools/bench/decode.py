"""The decode suite: attention over shuffled pages, beside attention over a contiguous cache.

As in a model, each call reads another copy of the cache, so none finds its keys in the processor's caches. On a GPU the
calls are replayed from a CUDA graph, which leaves out the host's time.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attentile
from attentile.front import batches, dispatch
from attentile.front.problem import FP8
from attentile.tools import contest, reference
from attentile.tools.bench import extend
from attentile.tools.bench.settings import Settings
from attentile.tools.bench.steps import SuiteStep
from attentile.tools.workload import DTYPES

ROTATED_BYTES = 200 << 20  # four times an H100's L2
_MOST_COPIES = 64
_GRAPH_CALLS = 4  # at least, so that the start of a replay counts for little
_ROWS_CHECKED = 16  # of each sequence
_GPU_SHAPES = ((1, 1024), (1, 16384), (1, 131072), (16, 4096), (64, 4096), (128, 1024))


@dataclass(frozen=True)
class _Case:
    dtype: str
    lengths: tuple[int, ...]
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    value_dim: int = 128
    latent: bool = False

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        lengths = f"{longest}" if shortest == longest else f"{shortest} to {longest}"
        queries = f", {self.queries} queries" if self.queries > 1 else ""
        return f"{len(self.lengths)} x {lengths}, {self.heads}/{self.kv_heads} heads{queries}"

    def flops(self) -> float:
        scores = self.queries * (sum(self.lengths) - len(self.lengths) * (self.queries - 1) / 2)
        return 2 * scores * self.heads * (self.dim + self.value_dim)

    def bytes(self, fp8: bool) -> int:
        item, both = DTYPES[self.dtype].itemsize, self.dim + self.value_dim
        cache = sum(self.lengths) * self.kv_heads * (self.dim if self.latent else both)
        return cache * (1 if fp8 else item) + len(self.lengths) * self.queries * self.heads * both * item


class _Batch(NamedTuple):
    """Keys and values are packed end to end."""

    case: _Case
    q: Tensor
    k: Tensor
    v: Tensor


class _Method(NamedTuple):
    name: str
    lay_out: Callable[[_Batch], Callable[[], Tensor]]  # makes a copy of the cache, and gives the call that reads it
    ours: bool = True
    fp8: bool = False


def steps(settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    def pages(name: str, size: int, fp8: bool = False) -> _Method:
        return _Method(name, functools.partial(_paged, size, fp8, settings), fp8=fp8)

    def step(section: str, case: _Case, *methods: _Method, memory_bound: bool = True) -> SuiteStep:
        measure = functools.partial(_measure, section, case, methods, memory_bound, settings, device)
        small = dataclasses.replace(case, lengths=(max(case.queries, 512),))
        jobs = [functools.partial(_compile, small, x, device) for x in methods if x.ours]
        return SuiteStep(f"{case}, {case.dtype}, {section or 'decode'}", measure, jobs)

    longest = max(settings.lengths, default=131072)
    yield SuiteStep("host time of extend", functools.partial(extend.measure, longest, settings.rounds, device))
    usual, contiguous = pages("attentile", 16), _Method("contiguous", functools.partial(_contiguous, settings))
    for dtype in settings.dtypes:
        if device.type != "cuda":
            for length in settings.lengths or (8192, 16384, 32768):
                yield step("", _Case(dtype, (length,)), usual, _Method("sdpa", _sdpa_on_rows, ours=False), contiguous)
            continue
        for batch, length in [(16, x) for x in settings.lengths] or _GPU_SHAPES:
            yield step("", _Case(dtype, (length,) * batch), usual, _Method("cudnn", _cudnn, ours=False), contiguous)
        length = settings.lengths[0] if settings.lengths else 4096
        even = _Case(dtype, (length,) * 64)
        ragged = _Case(
            dtype, tuple(round(16 * length ** (n * 11 % 32 / 31)) for n in range(32))
        )  # evenly on a log scale
        for case in (even, ragged):
            yield step("page sizes", case, pages("pages of 1", 1), pages("pages of 16", 16))
        yield step("fp8 pages", even, pages("fp8", 16, fp8=True), pages(dtype, 16), memory_bound=False)
        yield step("prefill", _Case(dtype, (length,) * 4, queries=length), usual, contiguous, memory_bound=False)
        latent = _Case(dtype, (length,) * 128, heads=16, kv_heads=1, dim=576, value_dim=512, latent=True)
        yield step("latent pages", latent, pages("attentile", 64))
        wide = dataclasses.replace(latent, heads=128, queries=2)
        yield step("latent pages, many heads", wide, pages("attentile", 64), memory_bound=False)


def _measure(
    section: str, case: _Case, methods: Sequence[_Method], memory_bound: bool, settings: Settings, device: torch.device
) -> Iterator[contest.Cell]:
    batch = _draw(case, device)
    copies = min(-(-ROTATED_BYTES // min(case.bytes(x.fp8) for x in methods)), _MOST_COPIES)
    calls = max(copies, _GRAPH_CALLS) if device.type == "cuda" else copies
    runners = [
        contest.Runner(
            x.name,
            functools.partial(_rotation, batch, x, copies, calls),
            functools.partial(_check, batch, x.fp8),
            calls * case.flops(),
            calls * case.bytes(x.fp8),
            x.ours,
        )
        for x in methods
    ]
    entries = contest.race(runners, device, settings.rounds)
    for entry in entries:
        entry.seconds = entry.seconds and entry.seconds / calls
    backend = _backend(batch, settings.backend)
    yield contest.Cell(str(case), case.dtype, "forward", backend, entries, section, memory_bound)


def _draw(case: _Case, device: torch.device) -> _Batch:
    draw = functools.partial(
        torch.randn, generator=torch.Generator(device).manual_seed(0), dtype=DTYPES[case.dtype], device=device
    )
    k = draw(sum(case.lengths), case.kv_heads, case.dim)
    v = k[..., : case.value_dim] if case.latent else draw(len(k), case.kv_heads, case.value_dim)
    return _Batch(case, draw(len(case.lengths), case.queries, case.heads, case.dim), k, v)


def _compile(case: _Case, method: _Method, device: torch.device) -> None:
    method.lay_out(_draw(case, device))()


def _backend(batch: _Batch, name: str | None) -> str:
    _, q, k, v = batch
    table = q.new_zeros(len(q), 1, dtype=torch.int32)
    problem = batches.paged(q, k[:, None], v[:, None], table, table[:, 0], None, None, True, None, None, False)
    return dispatch.choose(problem.describe(), q.device, name)[0]


def _rotation(batch: _Batch, method: _Method, copies: int, calls: int) -> Callable[[], Tensor]:
    return in_turn([method.lay_out(batch) for _ in range(copies)], calls, batch.q.device)


def in_turn(readers: Sequence[Callable[[], Tensor]], calls: int, device: torch.device) -> Callable[[], Tensor]:
    """One call that stands for `calls` of them, and gives the last one's output."""

    def run() -> Tensor:
        for n in range(calls):
            out = readers[n % len(readers)]()
        return out

    if device.type != "cuda":
        return run
    readers[0]()  # cuDNN plans at its first call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run().contiguous()

    def replay(keep_alive: object = readers) -> Tensor:
        graph.replay()
        return out

    return replay


def _paged(size: int, fp8: bool, settings: Settings, batch: _Batch) -> Callable[[], Tensor]:
    case, q, k, v = batch
    lengths = torch.tensor(case.lengths, dtype=torch.int32, device=q.device)
    columns = torch.arange(max(case.lengths), device=q.device)
    used, pool = columns < lengths[:, None], sum(-(-x // size) for x in case.lengths)
    table = torch.zeros_like(used[:, ::size], dtype=torch.int32, memory_format=torch.contiguous_format)
    table[used[:, ::size]] = torch.randperm(pool, generator=torch.Generator().manual_seed(0)).to(table)
    slots = (table[:, columns // size].long() * size + columns % size)[used]

    def scatter(x: Tensor) -> Tensor:
        pages = x.new_full((pool * size, *x.shape[1:]), torch.nan).index_copy_(0, slots, x)
        return torch.unflatten(pages.to(FP8) if fp8 else pages, 0, (pool, size))

    k_pages = scatter(k)
    v_pages = k_pages[..., : case.value_dim] if case.latent else scatter(v)
    scale = torch.ones(case.kv_heads, device=q.device) if fp8 else None
    options = {"k_scale": scale, "v_scale": scale, "deterministic": settings.deterministic, "backend": settings.backend}
    return lambda: attentile.attention_paged(
        q, k_pages, v_pages, table, lengths, causal=True, return_lse=False, **options
    )


def _dense(batch: _Batch) -> tuple[Tensor, Tensor]:
    """Copies of k and v, `(B, L, Hk, dim)`."""
    k, v = (torch.unflatten(x, 0, (len(batch.q), -1)).clone() for x in (batch.k, batch.v))
    return k, v


def _contiguous(settings: Settings, batch: _Batch) -> Callable[[], Tensor]:
    k, v = _dense(batch)
    deterministic, backend = settings.deterministic, settings.backend
    return lambda: attentile.attention(batch.q, k, v, causal=True, deterministic=deterministic, backend=backend)


def _cudnn(batch: _Batch) -> Callable[[], Tensor]:
    q, k, v = (x.transpose(1, 2) for x in (batch.q, *_dense(batch)))

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

    return call


def _sdpa_on_rows(batch: _Batch) -> Callable[[], Tensor]:
    """SDPA's fastest form on a CPU: each head's keys are contiguous, and the heads of a group are rows of one query."""
    k, v = (x.transpose(1, 2).contiguous() for x in _dense(batch))
    rows = torch.unflatten(batch.q[:, 0], 1, (batch.case.kv_heads, -1))
    return lambda: scaled_dot_product_attention(rows, k, v).flatten(1, 2)[:, None]


def _check(batch: _Batch, fp8: bool, out: Tensor) -> float:
    """The largest relative error of any sequence, against float64 on the keys and values as they are stored."""
    case = batch.case
    rows = torch.linspace(case.queries - 1, 0, min(case.queries, _ROWS_CHECKED), device=out.device).round().long()
    errors = []
    for q, ours, *cache in zip(batch.q, out, *(torch.split(x, list(case.lengths)) for x in batch[2:]), strict=True):
        k, v = ((x.to(FP8) if fp8 else x).double() for x in cache)
        grouped = torch.unflatten(q[rows].double(), 1, (case.kv_heads, -1))
        scores = torch.einsum("ihgd,jhd->hgij", grouped, k) * case.dim**-0.5
        later = torch.arange(len(k), device=out.device) > rows[:, None] + len(k) - case.queries
        expected = torch.einsum("hgij,jhd->ihgd", scores.masked_fill(later, -torch.inf).softmax(3), v).flatten(1)
        errors.append(((ours[rows].flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)).max())
    out.fill_(torch.nan)  # the next contender may get this memory, and must not find the answer in it
    return reference.accept("out", torch.stack(errors).max().item(), case.dtype)
