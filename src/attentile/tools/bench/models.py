"""Races real models' calls beside the best peer for each. A CPU takes them scaled down, through the SDPA adapter."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import attentile
from attentile.tools import contest
from attentile.tools.bench import calls, entrants
from attentile.tools.bench.calls import Call
from attentile.tools.bench.entrants import Attend
from attentile.tools.bench.settings import Settings
from attentile.tools.bench.steps import Row, SuiteStep
from attentile.tools.reference import Reference, WrongResult
from attentile.tools.workload import RESULTS, Pass

BEST = "best peer"
_SMALL, _REPEATS = 1 << 23, 5  # a graph holds so many calls whose output has at most so many elements

_Results = Sequence[Tensor]


def steps(settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    return _steps(calls.MODELS if device.type == "cuda" else calls.MODELS | calls.TINY, settings, device)


def short(settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    return _steps(calls.SHORT, settings, device)


def _steps(found: Mapping[str, Call], settings: Settings, device: torch.device) -> Iterator[SuiteStep]:
    cells: list[contest.Cell] = []

    def measure(name: str, call: Call) -> list[contest.Cell]:
        cells.extend(new := _measure(name, call, settings, device))
        return new

    for name, given in found.items():
        dtypes = [x for x in settings.dtypes if x == "fp32" or given.workload.dtype != "fp32"]
        for call in [given] if device.type == "cuda" else map(given.scaled_down, dtypes):
            job = functools.partial(_compile, call, settings, device)
            yield SuiteStep(f"{name}, {call.drawn()}", functools.partial(measure, name, call), [job])
    yield SuiteStep("summary", functools.partial(_summary, cells))


def _summary(cells: Sequence[contest.Cell]) -> Iterator[Row]:
    """Over all types, which the report's own summary keeps apart."""
    for mode in dict.fromkeys(x.direction for x in cells):
        raced = [(x.ratio(x.entries[1].name), x.label) for x in cells if x.direction == mode]
        if timed := [(ratio, label) for ratio, label in raced if ratio]:
            (worst, label), mean = min(timed), statistics.geometric_mean(x for x, _ in timed)
            figures: dict[str, Any] = {
                "calls": f"{len(timed)} of {len(raced)}",
                "worst call": label,
                "worst": worst,
                "geomean": mean,
            }
            yield Row(mode, figures, f"over the {BEST}")


class _Race:
    """One call's tensors, its contenders, and its right results."""

    def __init__(self, call: Call, settings: Settings, device: torch.device) -> None:
        self.workload, self.rate = (x := call.drawn()), call.dropout
        self.inputs, self.bias = x.inputs(device), x.bias_tensor(device) if x.bias else None
        self.trains = call.trains and settings.passes != ("forward",)
        self.adapted = device.type == "cpu" and settings.backend is None and not settings.deterministic
        self.field: dict[str, Attend]
        if self.adapted:
            functions = attentile.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
            ours, theirs = (entrants.heads_first(function, x, device) for function in functions)
            self.field = {"attentile": ours, "sdpa": theirs}
        else:
            peers = dict.fromkeys((*settings.peers, *(("efficient", "sdpa") if device.type == "cuda" else ())))
            self.field = {"attentile": entrants.ours(x, settings, device)}
            self.field |= {name: entrants.peer(name, x, device) for name in peers}

    def prepare(self, attend: Attend, which: Pass, rate: float) -> Callable[[], _Results]:
        """A call that runs the pass. Its results are the output and the gradients, the bias's last."""
        tensors = [self._turned(x).detach() for x in self.inputs]
        (q, k, v, d_out), bias = tensors, None if self.bias is None else self.bias.detach()
        if which == "forward":
            return lambda: (attend(q, k, v, bias, rate),)
        leaves = [x.requires_grad_() for x in (q, k, v, bias) if x is not None]

        def both() -> _Results:
            out = attend(q, k, v, bias, rate)
            return out.detach(), *torch.autograd.grad(out, leaves, d_out)

        return both

    def check(self, reference: Reference, attend: Attend, which: Pass, results: _Results) -> float:
        """Each contender drops other elements, so with dropout it is held to float64 on the same call without."""
        if not all(x.isfinite().all() for x in results):
            raise WrongResult("wrong result: it is not finite")
        if self.rate:
            results = self.prepare(attend, which, 0.0)()
        return contest.check(reference, which, self.inputs, [*map(self._turned, results[: len(RESULTS[which])])])

    def _turned(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.adapted else x


def _measure(name: str, call: Call, settings: Settings, device: torch.device) -> list[contest.Cell]:
    gpu, cells = device.type == "cuda", []
    # Autograd runs a backward on the stream of its forward, and the default stream cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream(device)) if gpu else contextlib.nullcontext():  # type: ignore[no-untyped-call]
        race = _Race(call, settings, device)
        x, (q, k, v, d_out) = race.workload, race.inputs
        reference = Reference(x, race.inputs, gradients=race.trains)
        backend = attentile.which_backend(q, k, v, causal=x.causal, bias=race.bias, backend=settings.backend)
        modes: dict[str, Pass] = {"forward": "forward"}
        if race.trains:
            modes |= dict.fromkeys(("forward+backward", "eager")[: 1 + gpu], "forward+backward")
        for mode, which in modes.items():
            graphed = gpu and mode != "eager"
            repeats = _REPEATS if graphed and d_out.numel() <= _SMALL else 1
            runners = []
            for who, attend in race.field.items():
                prepare = functools.partial(race.prepare, attend, which, race.rate)
                prepare = functools.partial(_captured, prepare, repeats) if graphed else prepare
                check = functools.partial(race.check, reference, attend, which)
                work = repeats * x.flops(which), repeats * x.bytes(which)
                runners.append(contest.Runner(who, prepare, check, *work, ours=who == "attentile"))
            ours, *peers = contest.race(runners, device, settings.rounds)
            for entry in (ours, *peers):
                entry.seconds = entry.seconds and entry.seconds / repeats
            if len(peers) > 1:
                best = min(peers, key=lambda entry: entry.seconds or torch.inf)
                peers.insert(0, dataclasses.replace(best, name=BEST))
            label = f"{x}: {name}"
            cells.append(contest.Cell(label, x.dtype, mode, backend, [ours, *peers], workload=x))
    return cells


def _captured(prepare: Callable[[], Callable[[], _Results]], repeats: int) -> Callable[[], _Results]:
    call = prepare()
    call()  # it may compile or plan, and a peer that refuses must do so outside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(repeats):
            results = call()

    def replay(keep_alive: object = call) -> _Results:
        graph.replay()
        return results

    return replay


def _compile(call: Call, settings: Settings, device: torch.device) -> None:
    """Calls the backward itself, since autograd has a single thread for a GPU."""
    race = _Race(call, settings, device)
    attend, (q, k, v, d_out), bias = entrants.ours(race.workload, settings, device), race.inputs, race.bias
    attend(q, k, v, bias, race.rate)
    if race.trains:
        out = attend(q.requires_grad_(), k, v, None if bias is None else bias.requires_grad_(), race.rate)
        node: Any = out.grad_fn
        while not hasattr(node, "apply"):  # that of a view
            node = node.next_functions[0][0]
        with torch.no_grad():
            node.apply(d_out, None)
