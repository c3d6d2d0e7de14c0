"""Tiles and blocks for a Selection. Each list stands in for a batch entry, and its keys are gathered.

All sizes follow from shapes, so nothing here waits for the device.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attentile.front import lists
from attentile.front.backends.tiled import blocks
from attentile.front.backends.tiled.blocks import BLOCK, TILE, Block, Tile, load
from attentile.front.problem import Problem
from attentile.front.tracing.evaluator import Evaluator
from attentile.variants import Node, graph

# About how many numbers one block of one tile holds. A GPU needs large ones, or the host could not keep it busy.
CPU_NUMBERS, GPU_NUMBERS = 1 << 21, 1 << 26


@dataclass
class _Lists(Tile):
    """`rows` holds, for each entry, a whole number of lists, or a part of one."""

    height: int  # queries to a list
    at: lists.Places  # each (lists, 1, 1, 1, 1), as leaves are
    chosen: Tensor  # (lists, Hs, K), prepared
    width: int  # keys to a block

    @property
    def heads(self) -> int:
        """Stands in for Hk. Heads with lists of their own share no keys."""
        return max(self.problem.k.shape[2], self.chosen.shape[1])

    @functools.cached_property
    def row(self) -> Tensor:
        """In its sequence: (lists, 1, queries, 1, 1)."""
        entries, rows = self.rows
        numbers = torch.arange(rows.start, rows.stop, device=self.chosen.device).repeat(entries.stop - entries.start)
        return numbers.view(-1, 1, self.height, 1, 1) - self.at.query_start

    @functools.cached_property
    def live(self) -> Tensor:
        """Whether a sequence uses the row."""
        return (self.row >= 0) & (self.row < self.at.queries)

    def blocks(self) -> Iterator[Block]:
        slots = self.chosen.shape[2] * _keys_to_an_index(self.problem)
        for first in range(0, slots, self.width):
            yield _Gathered(
                self.problem, self.height, range(first, min(first + self.width, slots)), self.evaluate, self
            )

    def read(self, x: Tensor, fill: float = 0.0) -> Tensor:
        part = load(self.problem, torch.unflatten(x[self.rows], 1, (-1, self.height)).flatten(0, 1), self.heads)
        if self.problem.queries.whole:
            return part
        return torch.where(self.live, torch.unflatten(part, 2, (self.height, -1)), fill).flatten(2, 3)

    def add(self, target: Tensor, x: Tensor) -> None:
        part, by_query = target[self.rows], torch.unflatten(x, 2, (self.height, -1)).transpose(1, 2)
        part.add_(by_query.reshape(part.shape))

    def scaled(self, x: Tensor, scale: Tensor | None) -> Tensor:
        return x if scale is None else x * scale[self.at.sequence[..., 0], self.key_heads[..., None]]

    @functools.cached_property
    def key_heads(self) -> Tensor:
        """(heads, 1)"""
        return torch.arange(self.heads, device=self.chosen.device)[:, None] // (self.heads // self.problem.k.shape[2])


@dataclass
class _Gathered(Block):
    """`keys` counts slots: each index of a list has one for each key that it may stand for."""

    tile: _Lists

    @functools.cached_property
    def _slots(self) -> tuple[Tensor, Tensor]:
        """Each one's column, and whether it holds a key. Both are (lists, Hs, 1, 1, keys)."""
        at, size, width = self.tile.at, self.problem.key_block, _keys_to_an_index(self.problem)
        slots = torch.arange(self.keys.start, self.keys.stop, device=at.keys.device)
        index = self.tile.chosen.index_select(2, slots // width)[:, :, None, None].long()
        position = torch.maximum(index * size, at.begin) + slots % width
        held = (index >= 0) & (position < torch.minimum((index + 1) * size, at.end))
        return ((position - at.key_origin) * held).clamp_(0, self.problem.key_rows - 1), held

    @functools.cached_property
    def _where(self) -> tuple[Tensor, Tensor, Tensor]:
        """Indexes k and v, to give (lists, heads, keys, dim)."""
        entry, row = lists.locate(self.problem, self.tile.at, self._slots[0])
        return entry[:, :, 0, 0], row[:, :, 0, 0], self.tile.key_heads

    def _held(self, x: Tensor) -> Tensor:
        """An empty slot points at some key, which may hold anything."""
        return x.masked_fill(~self._slots[1][:, :, 0, 0, :, None], 0.0)

    def read(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return self.tile.scaled(self._held(x[self._where].to(self.problem.lse_dtype)), scale)

    def add(self, target: Tensor, x: Tensor) -> None:
        (entry, row, head), (_, rows, heads, _) = self._where, target.shape
        places, flat, x = ((entry * rows + row) * heads + head).flatten(), target.flatten(0, 2), self._held(x)
        if self.problem.deterministic and not target.is_cpu:
            flat.index_put_((places,), x.flatten(0, 2), accumulate=True)  # sorts, where index_add_ would use atomics
        else:
            flat.index_add_(0, places, x.flatten(0, 2))

    @functools.cached_property
    def leaves(self) -> dict[Node, Tensor]:
        tile, at, column = self.tile, self.tile.at, self._slots[0]
        row = tile.row * tile.live
        wide = {
            graph.B: at.sequence,
            graph.H: torch.arange(self.problem.q.shape[2], device=row.device).view(1, tile.heads, 1, -1, 1),
            graph.ROW: row.clamp(max=self.problem.q.shape[1] - 1),
            graph.COLUMN: column,
            graph.QUERY_POSITION: row + at.query_origin,
            graph.KEY_POSITION: column + at.key_origin,
        }
        return {leaf: x.int() for leaf, x in wide.items()}

    def in_band(self) -> Tensor:
        (column, held), at, (lower, upper) = self._slots, self.tile.at, self.problem.band
        if self.problem.query_block == 1:  # the list's band is its query's
            return held
        distance = (column + at.key_origin) - (self.tile.row + at.query_origin)
        return held & self.tile.live & (distance >= lower) & (distance <= upper)


def tiles(problem: Problem, derivatives: bool = False, skip: bool = True) -> Iterator[Tile]:
    """As `blocks.tiles`, for a problem with or without a Selection."""
    if problem.selection is None or not problem.key_rows or not problem.batch:
        return blocks.tiles(problem, derivatives, skip)
    return _tiles(problem, blocks.evaluator(problem, derivatives))


def _tiles(problem: Problem, evaluate: Evaluator | None) -> Iterator[Tile]:
    (entries, rows, heads, dim), size = problem.q.shape, problem.query_block
    at = lists.places(problem)
    chosen = lists.prepared(problem, at)
    _, list_heads, count, length = chosen.shape
    dims, height = dim + problem.v.shape[3], min(size, rows, TILE)
    budget = CPU_NUMBERS if problem.q.is_cpu else GPU_NUMBERS
    per_key = max(list_heads, problem.k.shape[2]) * dims + 4 * heads * height  # K and V, and a few copies of scores
    width = max(min(max(budget // (per_key * entries * count), BLOCK), length * _keys_to_an_index(problem)), 1)
    most = max(budget // (per_key * width + heads * height * dims), 1)  # lists to a tile
    together = max(most // count, 1)
    for entry, (own_rows, own_height) in itertools.product(range(0, entries, together), _cuts(rows, size, most)):
        some = slice(entry, min(entry + together, entries))
        numbers = slice(own_rows.start // size, -(-own_rows.stop // size))
        own_places = lists.Places(*(x[some, numbers].reshape(-1, 1, 1, 1, 1) for x in at))
        own_lists = chosen[some, :, numbers].transpose(1, 2).flatten(0, 1)
        yield _Lists(problem, (some, own_rows), evaluate, own_height, own_places, own_lists, width)


def _cuts(rows: int, size: int, most: int) -> Iterator[tuple[slice, int]]:
    """Runs of rows, each with its queries to a list. A run has up to `most` whole lists, or a part of one."""
    whole = rows - rows % size if size <= TILE else 0
    for first in range(0, whole, most * size):
        yield slice(first, min(first + most * size, whole)), size
    for start in range(whole, rows, size):
        end = min(start + size, rows)
        for first in range(start, end, TILE):
            yield slice(first, min(first + TILE, end)), min(TILE, end - first)


def _keys_to_an_index(problem: Problem) -> int:
    return min(problem.key_block, problem.key_rows)
