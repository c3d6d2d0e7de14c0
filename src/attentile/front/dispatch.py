"""Chooses a back end for a Problem, and runs it. The choice, and all that it prepares, are kept by Call."""

import dataclasses
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from attentile.core.call import Call
from attentile.front import faults, lists, ordered_sums, private, softmax_stats, streams
from attentile.front.backends import cpu, hopper, tiled, triton, warp
from attentile.front.backends.tiled import derivatives
from attentile.front.backends.tiled.checks import describe_bad_read
from attentile.front.backends.tiled.derivatives import Order
from attentile.front.problem import Gradients, Problem
from attentile.kernels import warp as warp_kernels
from attentile.variants import graph
from attentile.variants.reads import Probe

_P = ParamSpec("_P")
_T = TypeVar("_T")
Run = Callable[[Problem], Sequence[Tensor]]


class Backend(Protocol):
    """A module. It is never given a call without queries, keys or heads."""

    @property
    def SUPPORTS(self) -> frozenset[str]:
        """The features of a Call that it honours. It is not offered a call with any other."""

    def declines(self, call: Call, device: torch.device) -> str | None:
        """Why it cannot take these types or sizes on this device, or None if it can."""

    def unit(self, call: Call) -> float:
        """What multiplies the tops in its statistics: see softmax_stats.py."""

    def prepare(self, call: Call, device: torch.device) -> Run:
        """The function that runs each problem that `call` describes.

        A forward returns the output and the LSE, and fills `stats` if there are any. A back end that does not read the
        index tensors on the host checks them on the device: see faults.py.

        A backward returns dq, dk, dv and the gradients of the variant's wanted tensors. A module that sums the last in
        an order that repeats sets `ORDERED_GRADIENTS = True`. Otherwise a deterministic call gets a `quantum`, or else
        `tiled` does that sum.
        """


class Route(NamedTuple):
    call: Call
    name: str  # of the back end
    run: Run | None  # None if no query meets a key
    fallback: str | None  # why the tuned back ends declined, if they all did

    @property
    def direction(self) -> str:
        return "forward" if self.call.d_out is None else "backward"

    def profiled(self) -> torch.profiler.record_function:
        """Names the work inside a `with` block, for PyTorch's profiler."""
        return torch.profiler.record_function(f"attentile {self.direction} on {self.name}")


class Seen(NamedTuple):
    """A forward or a backward that has run."""

    way: Route
    problem: Problem
    inputs: dict[str, Tensor]
    results: Sequence[Tensor]
    # If autograd recorded it: takes the caller's tensors and results, and gives the node for a repeat. See eager.py.
    differentiate: Callable[[list[Tensor], list[Tensor]], Callable[..., Sequence[Tensor]] | None] | None = None


class _Watch(threading.local):
    """While `seen` is a list, this thread adds its calls to it. See shortcut.py."""

    seen: list[Seen] | None = None


BACKENDS: dict[str, Backend] = {"hopper": hopper, "warp": warp, "triton": triton, "cpu": cpu, "tiled": tiled}
_ON_GPU = ("hopper", "triton", "warp")
watch = _Watch()
listeners: list[Callable[[Problem, Route], None]] = []  # each is told of every call, before it runs
_warned: set[str] = set()


def check_name(name: str | None) -> None:
    if name is not None and (not isinstance(name, str) or name not in BACKENDS):
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, got {name!r}")


def declines(name: str, call: Call, device: torch.device) -> str | None:
    return BACKENDS[name].declines(call, device) or call.unsupported(BACKENDS[name].SUPPORTS)


def tuned(call: Call, device: torch.device) -> tuple[str, ...]:
    """The back ends that come before `tiled`, fastest first."""
    if device.type == "cpu":
        return ("cpu",)
    return ("warp", "hopper", "triton") if not call.empty and warp.leads(call, device) else _ON_GPU


def stand_ins(problem: Problem) -> list[Sequence[int]]:
    """Shapes for q, k and v at which `choose` says the same, with a batch and lengths that few calls differ in.

    Back ends limit lengths only in huge tensors, and otherwise a GPU asks only how short they are.
    """
    tensors = problem.q, problem.k, problem.v
    if any(x.numel() >= 1 << 29 for x in tensors):
        return [x.shape for x in tensors]
    plain = problem.variant is None and not problem.dropout_p
    queries, keys = problem.q.shape[1], problem.k.shape[1]
    length = warp_kernels.stand_in(queries, keys, problem.band, plain) if problem.q.is_cuda else 1
    return [(1, length, *x.shape[2:]) for x in tensors]


def choose(call: Call, device: torch.device, name: str | None) -> tuple[str, str | None]:
    """The back end to use and, if that is the fallback, why the tuned ones for the device declined."""
    reasons = []
    for candidate in (name,) if name else tuned(call, device):
        reason = declines(candidate, call, device)
        if reason is None:
            return candidate, None
        if name is not None:
            raise ValueError(f"backend={name!r} cannot run this call: {reason}")
        reasons.append(f"the {candidate!r} back end declined: {reason}")
    if (reason := declines("tiled", call, device)) is not None:
        raise ValueError(f"no back end can run this call: {'; '.join(reasons)}; and 'tiled' declined: {reason}")
    return "tiled", "; and ".join(reasons)


@functools.lru_cache(maxsize=2048)
def route(call: Call, device: torch.device, name: str | None) -> Route:
    name, fallback = choose(call, device, name)
    return Route(call, name, None if call.empty else BACKENDS[name].prepare(call, device), fallback)


def _on_own_stream(function: Callable[Concatenate[Problem, _P], _T]) -> Callable[Concatenate[Problem, _P], _T]:
    def run(problem: Problem, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if problem.q.is_cuda and streams.is_per_thread(problem.q.get_device()):
            with streams.own_stream(problem.q.get_device()):
                return function(problem, *args, **kwargs)
        return function(problem, *args, **kwargs)

    return run


@_on_own_stream
def forward(problem: Problem, name: str | None) -> Sequence[Tensor]:
    """The output and the LSE."""
    way = _admit(problem, name)
    if way.run is None:
        return _forward_without_scores(problem)
    spoils = problem.selection is not None and _check_selection(problem, way.name)
    results = _in_sight(way, problem)
    if watch.seen is not None:
        watch.seen.append(Seen(way, problem, problem.arrays(), results))
    if spoils:
        _report_selection(problem, *results)
    for probe in way.call.probes:
        _check_reads(way.name, problem, probe, *results)
    return results


@_on_own_stream
def backward(
    problem: Problem, name: str | None, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    """Completes the problem. `lse` is used only if that has no `stats`, and may then cover more keys than it holds."""
    if not problem.differentiable:
        raise ValueError("attention over pages, or on float8_e4m3fn inputs, has no gradients")
    own_stats = problem.stats is not None
    if not own_stats or problem.quantize:
        problem.stats = softmax_stats.from_lse(problem, _resolved(lse))
    given = out, d_out, d_lse, problem.stats, problem.sinks
    resolved = [x if x is None else _resolved(x) for x in given]
    problem.out, problem.d_out, problem.d_lse, problem.stats, problem.sinks = resolved
    way, variant = _admit(problem, name), problem.variant
    if way.run is None:
        return *(x.zero_() for x in problem.new_gradients()), *problem.new_buffers()
    if not own_stats and not problem.quantize:  # those are refined once the operands are rounded
        assert problem.stats is not None
        run = functools.partial(_run, way.name)
        problem.stats = softmax_stats.refined(run, problem, problem.stats, same_keys=False).contiguous()
    ordered = getattr(BACKENDS[way.name], "ORDERED_GRADIENTS", False)
    if not (problem.deterministic and variant and not ordered and ordered_sums.collide(way.call)):
        results = tuple(_in_sight(way, problem))
        if watch.seen is not None:
            watch.seen.append(Seen(way, problem, problem.arrays() | {"lse": lse}, results))
        return results
    if problem.quantize:  # `tiled` would not see the scores that the LSE is of
        raise NotImplementedError(
            "precision='fp8' has no deterministic gradients for alibi_slopes, a broadcast bias or captured tensors"
        )
    if "quantum" in BACKENDS[way.name].SUPPORTS and (quantum := ordered_sums.quantum(problem, way.call)) is not None:
        problem = dataclasses.replace(problem, quantum=quantum)
        return tuple(_in_sight(route(problem.describe(), out.device, way.name), problem))
    others = dataclasses.replace(problem, variant=variant._replace(wanted=()))
    gradients = _in_sight(route(others.describe(), out.device, way.name), others)
    if own_stats and not problem.totals:  # `tiled` rounds a huge score its own way
        problem.stats = softmax_stats.recomputed(tiled.forward, problem)[1]
    return *gradients, *_in_sight(Route(way.call, "tiled", tiled.backward, None), problem)[3:]


@_on_own_stream
def jvp(
    problem: Problem, name: str | None, out: Tensor, lse: Tensor, tangents: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The tangents of the output and the LSE, from those of q, k, v and the wanted tensors."""
    way = _admit(problem, name)
    if way.run and way.name in _ON_GPU and declines("triton", way.call, out.device) is None:
        dense = [x.to(problem.q.dtype) for x in tangents[:3]] + [x.float().contiguous() for x in tangents[3:]]
        return triton.jvp(problem, out, tuple(map(_resolved, dense)))
    by = (0, 1, 2, *(4 + slot for slot in (problem.variant.wanted if problem.variant else ())))
    d_out, d_lse = differentiate(problem, [Order(False, by)], [out, lse, *tangents])
    return d_out, d_lse


def differentiate(problem: Problem, orders: Sequence[Order], given: Sequence[Tensor]) -> list[Tensor]:
    """Derivatives of any order, in plain PyTorch: see backends/tiled/derivatives.py."""
    with torch.no_grad():
        stats = softmax_stats.recomputed(tiled.forward, problem)[1] if 0 not in problem.q.shape[:3] else given[1]
    return derivatives.differentiate(problem, stats, orders, given)


def unit(problem: Problem, name: str | None) -> float:
    call = problem.describe()
    return BACKENDS[route(call, problem.q.device, name).name].unit(call)


def warn(message: str) -> None:
    """The warning points at the nearest code outside attentile and PyTorch."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("attentile", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _admit(problem: Problem, name: str | None) -> Route:
    faults.raise_reported()
    q = problem.q
    problem.deterministic = problem.deterministic or torch.are_deterministic_algorithms_enabled()
    if q.is_neg() or problem.k.is_neg() or problem.v.is_neg():
        problem.q, problem.k, problem.v = map(_resolved, (q, problem.k, problem.v))
    if problem.variant is not None and any(x.is_neg() for x in problem.variant.tensors):
        problem.variant = problem.variant._replace(tensors=tuple(map(_resolved, problem.variant.tensors)))
    way = route(problem.describe(), q.device, name)
    if way.fallback is not None and way.fallback not in _warned and q.dtype != torch.float64:
        _warned.add(way.fallback)
        warn(f"attentile is using its slow 'tiled' back end, because {way.fallback}")
    # Back ends that run on the host read the layout themselves, which checks it.
    if problem.indexed and ((way.run is None and q.is_cpu) or faults.checking(q)):
        problem.sequences()
    return way


def _in_sight(way: Route, problem: Problem) -> Sequence[Tensor]:
    """Runs it where `explain` and the profiler can see."""
    assert way.run is not None
    for listener in listeners[:]:
        listener(problem, way)
    if not private.is_profiled():
        return way.run(problem)
    with way.profiled():
        return way.run(problem)


def _run(name: str, problem: Problem) -> Sequence[Tensor]:
    """For a problem that derives from an admitted one."""
    run = route(problem.describe(), problem.q.device, name).run
    assert run is not None
    return run(problem)


def _forward_without_scores(problem: Problem) -> tuple[Tensor, Tensor]:
    if problem.sinks is not None and 0 not in problem.q.shape[:3]:
        out, lse = tiled.forward(problem)
    else:
        out, lse = problem.new_outputs()
        out.zero_(), lse.fill_(-torch.inf)
    if problem.stats is not None:
        problem.stats.copy_(softmax_stats.from_lse(problem, lse))
    # The index tensors may claim keys that are not there. `tiled` has read them already.
    if problem.indexed and problem.sinks is None and out.is_cuda and lse.numel() and problem.batch:
        triton.check_layout(problem, out, lse) if triton.runs_on(out.device) else problem.sequences()
    return out, lse


def _check_selection(problem: Problem, name: str) -> bool:
    """Raises if the layout or a list has a bad value, unless the back end or the GPU can be left to find it.

    Gives whether `_report_selection` must follow.
    """
    if name == "cpu" or (name in _ON_GPU and not faults.checking(problem.q)):
        return False
    if _reports_later(problem.q):
        return True
    problem.sequences()
    lists.check(problem)
    return False


def _report_selection(problem: Problem, out: Tensor, lse: Tensor) -> None:
    triton.spoil_rows(lists.marks(problem), faults.code(faults.BAD_LIST), out, lse, problem.stats)
    if problem.indexed:  # last, since a bad length can make good lists look bad
        triton.check_layout(problem, out, lse)


def _reports_later(x: Tensor) -> bool:
    return x.is_cuda and triton.runs_on(x.device) and not faults.checking(x)


def _check_reads(name: str, problem: Problem, probe: Probe, out: Tensor, lse: Tensor) -> None:
    """Raises if a function's index is out of range, or its divisor is 0, for some row. Or it has the GPU report it."""
    marks = _run(name, _probing(problem, probe))[1].expand(lse.shape)
    text = probe.message([x.shape for x in problem.captured], " for row {} of the queries")
    on_device = name in _ON_GPU or (problem.selection is not None and _reports_later(out))
    on_device |= out.is_cuda and torch.cuda.is_current_stream_capturing()  # where even `tiled` cannot wait
    if not on_device or faults.checking(out):
        for entry, _, row in (marks > -torch.inf).nonzero()[:1].tolist():
            raise probe.error(describe_bad_read(problem, probe, entry, row) or text.format(row))
        return
    stats = problem.totals[2] if problem.totals and out is problem.totals[0] else problem.stats
    code = faults.code(faults.Fault(probe.error, text))
    backend: Any = BACKENDS[name if name in _ON_GPU else "triton"]
    backend.spoil_rows(marks, code, out, lse, stats)


def _probing(problem: Problem, probe: Probe) -> Problem:
    """The least problem whose LSE is finite in just the rows that the probe finds. Only scores need all of q and k."""
    q, k, programs = problem.q, problem.k, probe.programs
    plain: dict[str, Any] = dict.fromkeys(("sinks", "seed", "stats", "v_scale", "into"))
    plain |= {"dropout_p": 0.0, "totals": ()}
    if programs.score is None:
        leaves = graph.ordered([programs.mask or graph.TRUE]) if problem.selection is None else [graph.B, graph.H]
        q, k = (
            q[:, :, : None if graph.H in leaves else 1, :16],
            k[:, :, : 1 if problem.selection is None else None, :16],
        )
        if problem.dense and graph.B not in leaves:
            q, k = q[:1], k[:1]
        plain |= {"q_scale": None, "k_scale": None, "scale": 1.0, "quantize": False}
    return dataclasses.replace(problem, q=q, k=k, v=k[..., :16], probe=programs, **plain)


def _resolved(x: Tensor) -> Tensor:
    """Kernels read memory. A lazily negated view has the wrong sign there, and autograd's lazy zeros have none."""
    if private.is_lazy_zeros(x):
        return x.clone()
    return x.resolve_neg() if x.is_neg() else x
