"""One launch: what is fixed at compile time (the Spec), and the grid of programs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl

from attentile.core.layout import Spans
from attentile.front.backends.triton import device, tiles, unit
from attentile.front.backends.triton.hooks import Hooks
from attentile.front.backends.triton.kernels.layout import Grid, hide
from attentile.front.problem import Problem

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_SECTION_BYTES = 16 << 20  # of the other side, for the lanes that run side by side

Result = TypeVar("Result")


@dataclass(frozen=True)
class Spec:
    tile: tl.constexpr  # wrapped, or Triton 3.6 cannot build a shape from them
    block: tl.constexpr
    transposed: bool  # programs own keys
    packed: bool  # a tile's rows run over the query heads of a group, then over queries
    hooks: Hooks
    streamed: bool
    dim: int
    dim_v: int
    parts: tuple[tuple[int, int], ...]  # of each
    dtype: Any  # of the operands of products
    precision: str
    scale_late: bool  # the scale is positive and no function needs scores, so it can wait for the exponent
    aligned: bool  # every tensor's rows can move 16 bytes at a time
    split: bool = False  # programs along axis 1 share out the keys
    page_size: int = 0
    latent: bool = False  # the values are the main part of the keys
    in_order: bool = False  # a row takes its blocks in one order and by one path, whichever rows share its tile
    sums_dk: bool = True
    sums_dv: bool = True

    def main(self, dim: int) -> int:
        return self.parts[dim != self.dim][0]

    def extra(self, dim: int) -> int:
        return self.parts[dim != self.dim][1]


class Plan:
    def __init__(
        self, problem: Problem, hooks: Hooks, tiling: tiles.Tiling, *, transposed: bool = False, packed: bool = False
    ) -> None:
        self.problem, self.hooks, self.tiling = problem, hooks, tiling
        self.transposed, self.packed = transposed, packed
        own, spans = (problem.k, problem.keys) if transposed else (problem.q, problem.queries)
        self.entries, rows, heads, _ = own.shape
        self.heads = problem.k.shape[2] if packed else heads  # lanes to an entry
        self.slots = slot_count(spans, rows * (heads // self.heads), tiling.tile, problem.batch)  # tiles to a lane
        self.programs = self.slots * self.entries * self.heads
        self.other_rows = problem.q.shape[1] if transposed else problem.key_rows

    def grid(self, entries: int, heads: int) -> Grid:
        q, v = self.problem.q, self.problem.v
        lane_bytes = self.other_rows * (q.shape[3] + v.shape[3]) * q.element_size()
        section = min(max(_SECTION_BYTES // lane_bytes, 1), entries * heads)
        return Grid(hide(self.slots), hide(entries * heads), hide(heads), hide(section))

    def spec(self, **fixed: Any) -> Spec:
        problem, tiling = self.problem, self.tiling
        dims = problem.q.shape[3], problem.v.shape[3]
        fields = {
            "dim": dims[0],
            "dim_v": dims[1],
            "parts": tuple(tiles.parts(dim, tiling.columns) for dim in dims),
            "dtype": _DTYPES[problem.q.dtype],
            "precision": device.precision(problem.q.dtype),
            "scale_late": unit(problem) == problem.scale and self.hooks.score is None and problem.k_scale is None,
        }
        sizes = tl.constexpr(tiling.tile), tl.constexpr(tiling.block)
        return Spec(*sizes, self.transposed, self.packed, self.hooks, tiling.columns > 0, **(fields | fixed))


def slot_count(spans: Spans, rows: int, size: int, batch: int) -> int:
    """Packed sequences, and the rows after them, get a tile more each: see `layout.first_slot`."""
    return -(-rows // size) if spans.offsets is None else rows // size + batch + 1


_tilings = functools.lru_cache(1024)(tiles.tilings)


def with_tiling(
    kernel: tiles.Kernel, card: tiles.Card, shape: tiles.Shape, run: Callable[[tiles.Tiling], Result]
) -> Result:
    """Runs with the best tiling whose compiled kernel fits. Triton refuses one that does not before it launches."""
    *larger, smallest = _tilings(kernel, card, shape)
    for tiling in larger:
        try:
            return run(tiling)
        except triton.OutOfResources:
            continue
    return run(smallest)
