"""Runs contenders on the same inputs: checks each against float64, then races those that are right."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attentile
from attentile.tools import timing
from attentile.tools.contenders import Contender
from attentile.tools.errors import one_line
from attentile.tools.reference import Reference
from attentile.tools.workload import DTYPES, RESULTS, Pass, Workload


class Runner(NamedTuple):
    """Anything that can be raced."""

    name: str
    prepare: Callable[[], timing.Call]  # not timed; gives the call that is
    check: Callable[[Any], float]  # the error of what the call returned; raises if it is too large
    flops: float  # of one call
    bytes: float  # the least that one call must read and write
    ours: bool = False  # whether its failure fails the run


@dataclass
class Entry:
    """How one contender did. It has either a failure or the figures."""

    name: str
    ours: bool
    error: float | None = None
    seconds: float | None = None
    tflops: float | None = None
    gbps: float | None = None
    failure: str | None = None


@dataclass
class Cell:
    """One race. Cells of a suite that share a `section` share a table and a mean."""

    label: str
    dtype: str
    direction: str
    backend: str
    entries: list[Entry] = field(default_factory=list)  # the first is the subject, the rest its rivals
    section: str = ""
    memory_bound: bool = False  # whether its table shows bytes a second rather than operations
    workload: Workload | None = None

    @property
    def name(self) -> str:
        """The label, with the type before it unless it starts with one."""
        return self.label if self.label.partition(" ")[0] in (*DTYPES, self.dtype) else f"{self.dtype} {self.label}"

    def entry(self, name: str) -> Entry | None:
        return next((x for x in self.entries if x.name == name), None)

    def rate(self, name: str) -> float | None:
        entry = self.entry(name)
        return None if entry is None else entry.gbps if self.memory_bound else entry.tflops

    def ratio(self, rival: str) -> float | None:
        """The subject's rate over a rival's; None unless both were timed."""
        ours, theirs = self.rate(self.entries[0].name), self.rate(rival)
        return ours / theirs if ours and theirs else None

    def failures(self) -> list[str]:
        """A peer that refuses a shape is no failure of the run."""
        return [f"{self.name}, {self.direction}: {x.name}: {x.failure}" for x in self.entries if x.failure and x.ours]


def race(runners: Sequence[Runner], device: torch.device, rounds: int) -> list[Entry]:
    """Checks each runner, then times those that are right."""
    entries, calls = [Entry(x.name, x.ours) for x in runners], {}
    for runner, entry in zip(runners, entries, strict=True):
        with warnings.catch_warnings():
            if not runner.ours:  # SDPA warns about every back end that it passes over
                warnings.simplefilter("ignore")
            try:
                call = runner.prepare()
                entry.error = runner.check(call())
                calls[entry.name] = call
            except Exception as error:
                entry.failure = one_line(error)
    times = timing.race(calls, device, rounds)
    for runner, entry in zip(runners, entries, strict=True):
        if entry.failure is None:
            entry.seconds = times[entry.name]
            entry.tflops, entry.gbps = runner.flops / entry.seconds / 1e12, runner.bytes / entry.seconds / 1e9
    return entries


def run(
    contenders: Sequence[Contender],
    passes: Sequence[Pass],
    device: torch.device,
    rounds: int,
    backend: str | None,
    *,
    section: str = "",
    yardsticks: Sequence[Runner] = (),
) -> Iterator[Cell]:
    """One cell a pass. The contenders' workloads may differ in their masks alone."""
    workload = contenders[0].workload
    inputs = workload.inputs(device)
    chosen = attentile.which_backend(*inputs[:3], causal=workload.causal, backend=backend)
    gradients = any(which != "forward" for which in passes)
    references = {x: Reference(x, inputs, gradients=gradients) for x in {each.workload for each in contenders}}
    for which in passes:
        runners = [
            Runner(
                x.name,
                functools.partial(x.prepare, which, inputs),
                functools.partial(check, references[x.workload], which, inputs),
                x.workload.flops(which),
                x.workload.bytes(which),
                x.ours,
            )
            for x in contenders
        ]
        entries = race([*runners, *yardsticks], device, rounds)
        yield Cell(str(workload), workload.dtype, which, chosen, entries, section, workload=workload)


def check(reference: Reference, which: Pass, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> float:
    """The error of a pass's results, which it then spoils."""
    error = reference.check(dict(zip(RESULTS[which], results, strict=True)))
    given = {x.untyped_storage().data_ptr() for x in inputs}
    for result in results:  # the next contender may get this memory, and must not find the answer in it
        if result.untyped_storage().data_ptr() not in given:
            result.detach().fill_(torch.nan)
    return error
