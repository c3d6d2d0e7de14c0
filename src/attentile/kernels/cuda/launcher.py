"""Loads a plan's kernels, and launches them."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from attentile.core.binding import Template
from attentile.core.plan import Launch, Plan
from attentile.core.structs import Writer
from attentile.jit import driver
from attentile.kernels.cuda import source
from attentile.kernels.cuda.spec import STREAM_SLOTS, Spec

# A launch, its blocks, the address of a pointer to its arguments, and what keeps those alive.
_Bound = tuple[Callable[[int, int, int], None], int, int, object]


class _Module:
    """A Spec's binary, in one context."""

    def __init__(self, spec: Spec, architecture: str, context: driver.Context) -> None:
        module = driver.Module(source.binary(spec, architecture))
        self.function = functools.cache(module.function)
        self._counters = module.variable("stream_counters") if spec.counts_tiles else 0
        self._slots: dict[Hashable, int] = {}
        self._next_slot = itertools.count()

    def counters(self, stream: int, in_graphs: bool = True) -> int | None:
        identity = _, graph = driver.identity(stream)
        if graph is not None and not in_graphs:
            return None
        if identity not in self._slots:
            if (slot := next(self._next_slot)) >= STREAM_SLOTS:
                return None
            self._slots[identity] = slot
        return self._counters + 8 * self._slots[identity]


_module = functools.cache(_Module)


class Launcher:
    """A plan's launches. The context must be current whenever this is made or used.

    If the plan names "counters", `counters(stream)` gives the address of those that are kept for the stream, which
    saves clearing new ones. A graph that is being captured gets its own, since it may be replayed on any stream. It
    gives None if there are too many, or for a graph without `in_graphs`. The caller must then provide two int32 zeros.
    """

    def __init__(self, plan: Plan, architecture: str, context: driver.Context) -> None:
        def bound(launch: Launch) -> tuple[Callable[[int, int, int], None], int]:
            blocks, threads, shared_bytes, early = launch.geometry
            function = _module(launch.spec, architecture, context).function(launch.function, threads, shared_bytes)
            return function.launch_early if early else function.launch, blocks

        runs = itertools.groupby(plan.launches, lambda x: x.arguments)
        self._runs = [(Template(arguments, driver.tensor_map), [*map(bound, run)]) for arguments, run in runs]
        self.names = tuple(plan.names - {Writer.SELF})
        self._addresses_of = operator.itemgetter(*self.names)
        counting = [x.spec for x in plan.launches if x.spec.counts_tiles and "counters" in self.names]
        self.counters = _module(counting[0], architecture, context).counters if counting else None

    def __call__(self, addresses: Mapping[str, int], stream: int, sizes: Sequence[int] | None = None) -> None:
        if sizes is None:
            for launch, blocks, pointer, _ in _bound(self, self._addresses_of(addresses)):
                launch(blocks, stream, pointer)
            return
        for template, launches in self._runs:
            words = template.fill(addresses, sizes)
            for launch, blocks in launches:
                launch(blocks, stream, words[-1] + 8 * len(words) - 8)

    def bind(self, addresses: Mapping[str, int]) -> list[_Bound]:
        bound: list[_Bound] = []
        for template, launches in self._runs:
            words = template.fill(addresses)
            bound += [(launch, blocks, words[-1] + 8 * len(words) - 8, words) for launch, blocks in launches]
        return bound


@functools.lru_cache(maxsize=4096)  # allocators hand out the same addresses step after step
def _bound(launcher: Launcher, addresses: tuple[int, ...]) -> list[_Bound]:
    return launcher.bind(dict(zip(launcher.names, addresses, strict=True)))
