"""A variant as a kernel sees it: lowered programs, which are compiled in, and numbers, which are passed."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from attentile.variants import graph
from attentile.variants.bounds import Bounds, bounds
from attentile.variants.derivative import ZERO, derivative
from attentile.variants.graph import FLOAT, INT32, INT64, Node
from attentile.variants.lowering import Lowering, Source, exact_nodes, plain
from attentile.variants.narrowing import LIMIT, Narrowing, magic
from attentile.variants.variant import Programs, Variant, compose

_Layout = tuple[str, tuple[int, ...], tuple[int, ...]]  # a tensor's dtype, sizes and strides


class Load(NamedTuple):
    """One read of a captured tensor."""

    node: Node
    slot: int
    index: tuple[Node, ...]  # type: ignore[assignment]  # before wrapping and clamping


class Gradient(NamedTuple):
    """One read of a tensor that wants a gradient: `buffer[offset] += dS * factor`."""

    buffer: int  # counts within `Variant.wanted`
    offset: Node  # into a contiguous tensor of the captured one's shape
    factor: Node  # the derivative of the score by what was read
    load: Load


@dataclass(frozen=True)
class Hooks:
    """Structure only, so it may be part of a kernel's Spec. It pickles, and its repr is the same in every process."""

    mask: Node | None
    score: Node | None
    slope: Node | None  # the derivative of `score` by the leaf SCORE; only with `derivatives`
    gradients: tuple[Gradient, ...]  # likewise
    numbers: tuple[Node, ...]  # the leaf for each value that `bind` returns
    dtypes: tuple[str, ...]  # of each tensor
    loads: tuple[Load, ...]
    exact: tuple[Node, ...]  # floats that must round as PyTorch's do
    quantised: bool = False  # the gradients are summed in float64, as multiples of the call's `quantum`
    selected: bool = False  # a Selection also decides which tiles are kept,
    selected_by_head: bool = False  # and not the same ones for every head

    def __hash__(self) -> int:
        return hash((self.mask, self.score, self.slope))

    @property
    def masks_by_head(self) -> bool:
        return self.selected_by_head or bool(self.mask is not None and self.mask.varies & graph.BY_HEAD)

    @property
    def bounds(self) -> Bounds:
        assert self.mask is not None
        return bounds(self.mask)


class Bound(NamedTuple):
    hooks: Hooks
    numbers: tuple[float, ...]  # ints and floats, as `hooks.numbers` says


def bind(
    variant: Variant,
    layouts: tuple[_Layout, ...],
    longest: int,
    farthest: int,
    derivatives: bool = False,
    double: bool = False,
    probe: Programs | None = None,
) -> Bound:
    """Hooks for a call in which no index exceeds `longest`, and no position `farthest` in magnitude.

    `layouts` are those of the variant's tensors. With `double`, floats are float64.
    A `probe` takes the place of the variant's programs.
    """
    wanted = variant.wanted if derivatives else None
    # To the cache, 0.0 and -0.0 are one number.
    cached = _bind.__wrapped__ if 0.0 in variant.floats and "-0.0" in map(repr, variant.floats) else _bind
    return cached(variant[:3], layouts, wanted, longest.bit_length(), farthest.bit_length(), double, probe)


@functools.lru_cache(maxsize=1024)
def _bind(
    recipe: tuple[str, tuple[int, ...], tuple[float, ...]],
    layouts: tuple[_Layout, ...],
    wanted: tuple[int, ...] | None,
    index_bits: int,
    position_bits: int,
    double: bool,
    probe: Programs | None,
) -> Bound:
    programs = probe or compose(recipe[0])
    narrow = all(map(_addressable, layouts)) and _fits(programs, recipe[1], index_bits, position_bits)
    hooks, sources = _lower(programs, tuple(x[0] for x in layouts), wanted, narrow)
    arguments = _Arguments(recipe[1], recipe[2], layouts)
    numbers = [_READERS[kind](arguments, slot, dim) for kind, slot, dim in sources]
    return Bound(hooks, tuple(numbers if double else map(_single, numbers)))


def _addressable(layout: _Layout) -> bool:
    """Whether 32 bits reach every element of the tensor, and of its gradient."""
    _, sizes, strides = layout
    return max(math.prod(sizes), sum(size * stride for size, stride in zip(sizes, strides, strict=True))) < LIMIT


@functools.lru_cache(maxsize=1024)
def _fits(programs: Programs, integers: tuple[int, ...], index_bits: int, position_bits: int) -> bool:
    return _narrowing(programs).fits(integers, 1 << index_bits, 1 << position_bits)


@functools.cache
def _narrowing(programs: Programs) -> Narrowing:
    return Narrowing(x for x in programs if x)


@functools.cache
def _lower(
    programs: Programs, dtypes: tuple[str, ...], wanted: tuple[int, ...] | None, narrow: bool
) -> tuple[Hooks, tuple[Source, ...]]:
    mask, score = programs
    outputs = [x for x in programs if x]
    reads = [x for x in graph.ordered(outputs) if x.op == "load"]
    for slot, traced in (x.detail for x in reads):  # a saved program may be given other tensors than it was traced on
        if traced != dtypes[slot] and not ("float" in traced and "float" in dtypes[slot]):
            raise TypeError(f"a mask or score function was traced on a tensor of {traced}, and now gets {dtypes[slot]}")
    slope, factors = None, {}
    if score and wanted is not None:
        slope = derivative(score, graph.SCORE)
        factors = {x: derivative(score, x) for x in reads if x.detail[0] in wanted and x.type == FLOAT}
    exact = exact_nodes(outputs)
    lowering = Lowering(_narrowing(programs).candidates if narrow else (), exact, INT32 if narrow else INT64)
    new = graph.rewrite([*outputs, *([slope] if slope else []), *factors.values()], lowering.rule)
    loads = {x: Load(new[x], x.detail[0], tuple(plain(new[i]) for i in x.args)) for x in reads}
    gradients = tuple(
        Gradient(
            (wanted or ()).index(x.detail[0]),
            lowering.offset(x.detail[0], [new[i] for i in x.args], "packed stride"),
            new[factor],
            loads[x],
        )
        for x, factor in factors.items()
        if factor is not ZERO
    )
    hooks = Hooks(
        mask and new[mask],
        score and new[score],
        slope and new[slope],
        gradients,
        tuple(lowering.numbers.values()),
        dtypes,
        tuple(loads.values()),
        tuple(new[x] for x in new if x in exact),
    )
    return hooks, tuple(source for source, _ in lowering.numbers)


class _Arguments(NamedTuple):
    integers: tuple[int, ...]
    floats: tuple[float, ...]
    layouts: tuple[_Layout, ...]


def _single(x: float) -> float:
    """`x`, or the infinity that float32 rounds it to. Packing such a number as a float would raise."""
    return x if not abs(x) >= 2.0**128 - 2.0**103 else math.copysign(math.inf, x)


def _reciprocal(x: float) -> float:
    return 1 / x if x else math.copysign(math.inf, x)


_READERS: dict[str, Callable[[_Arguments, int, int], float]] = {
    "integer": lambda given, slot, dim: given.integers[slot],
    "float": lambda given, slot, dim: given.floats[slot],
    "integer as float": lambda given, slot, dim: float(given.integers[slot]),
    "reciprocal of float": lambda given, slot, dim: _reciprocal(given.floats[slot]),
    "reciprocal of integer as float": lambda given, slot, dim: _reciprocal(given.integers[slot]),
    "magic": lambda given, slot, dim: magic(given.integers[slot])[0],
    "shift": lambda given, slot, dim: magic(given.integers[slot])[1],
    "last": lambda given, slot, dim: given.layouts[slot][1][dim] - 1,
    "stride": lambda given, slot, dim: given.layouts[slot][2][dim],
    "packed stride": lambda given, slot, dim: math.prod(given.layouts[slot][1][dim + 1 :]),
}
