"""Dense, packed and paged batches as one layout, in which each query keeps one range of its entry's rows of keys.

`tiled` and the TPU kernels work on this. They take heads first, `(entries, heads, rows, dim)`, and beside those, values
for each row and each column, `(entries or 1, heads or 1, rows)`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from attentile.core.array import FP8
from attentile.core.call import BASICS
from attentile.core.layout import MAX_POSITION, Spans
from attentile.jax.backends.evaluator import Evaluator
from attentile.jax.backends.softmax import COLUMN, DELTA, DROPOUT, FIRST, LOG_SUM, SINK, STOP, TOP, Values, dropout_keys
from attentile.jax.problem import Arrays, Problem
from attentile.variants import graph

SUPPORTS = BASICS - {"queries.skips", "keys.skips", "fp32_results", "totals", "probe"} | {"q_scale"}
_FAR = 1 << 30  # beyond any difference of positions, yet safe to add one to


class _Side(NamedTuple):
    start: jax.Array  # of each sequence, in its entry. Like the next two, it is (B,), or (1,) if they are all alike.
    length: jax.Array
    bad: jax.Array  # whether an index array has a bad value for it
    sequence: jax.Array  # of each row: (entries, 1), or if packed (1, rows)
    row: jax.Array  # within its sequence: (1, rows)

    def each(self, x: jax.Array) -> jax.Array:
        """From a value for each sequence, one for each row."""
        return x[None] if len(x) == 1 else x[self.sequence]

    @property
    def used(self) -> jax.Array:
        return (self.row >= 0) & (self.row < self.each(self.length))


class Layout:
    def __init__(self, problem: Problem) -> None:
        self.problem, keys = problem, problem.keys
        if problem.page_table is not None and problem.queries.offsets is not None:
            keys = keys._replace(offsets=jnp.arange(problem.batch + 1) * problem.key_rows)
        key_rows = problem.key_rows * (1 if keys is problem.keys else problem.batch)
        self._queries = queries = _locate(problem.queries, problem.q.shape[1], problem.batch)
        self._keys = own = _locate(keys, key_rows, problem.batch)
        self._bad = queries.bad | own.bad | _bad_pages(problem)

        self._bad_lists: jax.Array | None = None  # (entries, rows, H)

        key_origin = jnp.zeros(1, jnp.int32) if keys.positions is None else keys.positions.astype(jnp.int32)
        origin = problem.queries.positions
        origin = key_origin + own.length - queries.length if origin is None else origin.astype(jnp.int32)
        position = queries.row + queries.each(origin)
        lower, upper = (min(max(x, -_FAR), _FAR) for x in problem.band)
        nearest, start, length = position - queries.each(key_origin), queries.each(own.start), queries.each(own.length)
        first, stop = (start + jnp.clip(nearest + x, 0, length) for x in (lower, upper + 1))
        rows = {FIRST: first, STOP: jnp.where(queries.used, stop, 0), graph.B: queries.sequence}
        rows |= {graph.ROW: queries.row, graph.QUERY_POSITION: position}
        columns = {COLUMN: jnp.arange(key_rows, dtype=jnp.int32)[None], graph.B: own.sequence}
        columns |= {graph.COLUMN: own.row, graph.KEY_POSITION: own.row + own.each(key_origin)}
        heads = {graph.H: jnp.arange(problem.q.shape[2], dtype=jnp.int32)[None, :, None]}
        self.rows: Values = {name: x[:, None] for name, x in rows.items()} | heads
        self.columns: Values = {name: x[:, None] for name, x in columns.items()} | heads
        if problem.selection is not None:
            self.chosen = self._chosen(problem.selection, start, length, queries.each(key_origin))
        if problem.seed is not None:
            self.rows[DROPOUT], self.columns[DROPOUT] = dropout_keys(problem.seed, self.rows, self.columns)
        if problem.sinks is not None and problem.d_out is None:
            self.rows[SINK] = jnp.where(queries.used[:, None], problem.sinks[:, None], -jnp.inf)

    def operands(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """q, k and v, out of their pages, and of a type that can be multiplied."""
        problem, found = self.problem, []
        for name, side in (("q", self._queries), ("k", self._keys), ("v", self._keys)):
            x, scale = getattr(problem, name), getattr(problem, f"{name}_scale")
            if name != "q" and problem.page_table is not None:
                x = x.at[problem.page_table].get(mode="clip").reshape(problem.q.shape[0], -1, *x.shape[2:])
            if str(problem.k.dtype) == FP8:
                x = x.astype(problem.lse_type)
            if scale is not None:
                x = x * jnp.repeat(scale, x.shape[2] // scale.shape[1], 1)[side.sequence][..., None]
            found.append(self._cleaned(x, side).swapaxes(1, 2))
        return found[0], found[1], found[2]

    def for_backward(self) -> jax.Array:
        """Adds what a backward needs to `rows`, and returns d_out. Rows without keys send nothing back."""
        problem = self.problem
        assert problem.stats is not None and problem.out is not None and problem.d_out is not None
        top, log_sum = problem.stats[..., 0], problem.stats[..., 1]
        empty = log_sum == -jnp.inf
        d_out = jnp.where(empty.mT[..., None], 0, problem.d_out)
        delta = (problem.out.astype(top.dtype) * d_out).sum(3).mT - (0 if problem.d_lse is None else problem.d_lse)
        values = jnp.where(empty[..., None], 0, jnp.stack([top, log_sum, delta], -1)).swapaxes(1, 2)
        top, log_sum, delta = jnp.unstack(self._cleaned(values, self._queries).swapaxes(1, 2), axis=-1)
        self.rows |= {TOP: top, LOG_SUM: jnp.where(empty, jnp.inf, log_sum), DELTA: delta}
        return self._cleaned(d_out, self._queries).swapaxes(1, 2)

    def forward_results(self, out: jax.Array, stats: jax.Array) -> Arrays:
        """From `(entries, H, rows, Dv)` and `(entries, H, rows, 2)`."""
        out, stats = (self._spoiled(x.swapaxes(1, 2), self._queries) for x in (out, stats))
        if self._bad_lists is not None:
            out, stats = (jnp.where(self._bad_lists[..., None], jnp.nan, x) for x in (out, stats))
        stats = stats.swapaxes(1, 2)
        return {"out": out.astype(self.problem.result_type), "lse": stats.sum(-1), "stats": stats}

    def gradients(self, *found: jax.Array) -> Arrays:
        """From dq, dk and dv with their heads first."""
        sides = zip(("dq", "dk", "dv"), found, (self._queries, self._keys, self._keys), strict=True)
        return {name: self._spoiled(x.swapaxes(1, 2), side).astype(self.problem.result_type) for name, x, side in sides}

    def blocks(self, height: int, width: int, evaluate: Evaluator | None) -> tuple[jax.Array, jax.Array]:
        """Whether each block of scores may keep one, and whether it may drop one: `(entries or 1, H or 1, ., .)`."""
        rows, columns = self.problem.q.shape[1], self.columns[COLUMN].shape[2]
        cut_rows, cut_columns = functools.partial(_cut, rows, height, 3), functools.partial(_cut, columns, width, 2)
        first, stop = cut_rows(self.rows[FIRST]), cut_rows(self.rows[STOP])
        starts, live = jnp.arange(0, columns, width), first < stop
        keeps = (jnp.where(live, first, columns).min(-1) < starts + width) & (jnp.where(live, stop, 0).max(-1) > starts)
        drops = (first.max(-1) > starts) | (stop.min(-1) < starts + width)
        if rows % height:
            drops = drops.at[:, :, -1].set(True)
        if evaluate is None or evaluate.hooks.mask is None:
            return keeps, drops
        bounds, sequences = evaluate.hooks.bounds, cut_rows(self.rows[graph.B])
        given = {graph.B: sequences[..., 0], graph.H: self.rows[graph.H][..., None]}
        with jax.enable_x64(True):
            for ranges, values, cut in (
                (bounds.rows, self.rows, cut_rows),
                (bounds.columns, self.columns, cut_columns),
            ):
                for (_, low, high), x in zip(ranges, evaluate([x.term for x in ranges], values), strict=True):
                    given[low], given[high] = cut(x).min(-1), cut(x).max(-1)
            may_keep, may_drop = evaluate([bounds.may_keep, bounds.may_drop], given)
        if self.problem.queries.offsets is not None and graph.B in graph.ordered([bounds.may_keep, bounds.may_drop]):
            several = sequences[..., 0] != sequences[..., -1]  # the bounds are those of the block's first sequence
            may_keep, may_drop = may_keep | several, may_drop | several
        return tuple(jnp.broadcast_arrays(keeps & may_keep, drops | may_drop))

    def _chosen(self, indices: jax.Array, *of_keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first column of each listed block, and the one after its last: `(entries, Hs, lists, K)`.

        A repeat, a -1 and a bad value have no columns. `of_keys` are each list's start, length and first position.
        """
        (entries, rows, heads, _), size = self.problem.q.shape, self.problem.key_block
        start, length, origin = (x[:, None, :, None] for x in of_keys)
        blocks = jnp.sort(jnp.broadcast_to(indices, (entries, *indices.shape[1:])))
        bad = (blocks < -1) | (blocks >= -(-(origin + length) // size))
        of_rows = (bad & (length > 0)).any(3)[:, :, jnp.arange(rows) // self.problem.query_block]
        self._bad_lists = jnp.repeat(of_rows, heads // blocks.shape[1], 1).mT & self._queries.used[..., None]
        void = bad | jnp.zeros_like(bad).at[..., 1:].set(blocks[..., 1:] == blocks[..., :-1])
        first = jnp.where(void, -1, blocks).astype(jnp.int32) * size - origin
        return start + jnp.clip(first, 0, length), start + jnp.clip(first + size, 0, length)

    def _cleaned(self, x: jax.Array, side: _Side) -> jax.Array:
        """A weight of 0 would not hide a NaN. So unused rows become 0, and so does NaN where sequences share a block.

        The sequence that had it is then spoiled as a whole.
        """
        if not self.problem.indexed:
            return x
        x = jnp.where(side.used[..., None, None], x, 0)
        if self.problem.queries.offsets is None or self.problem.selection is not None:
            return x
        sequences, finite = jnp.broadcast_to(side.sequence, x.shape[:2])[0], jnp.isfinite(x)
        self._bad |= jnp.zeros(self.problem.batch, bool).at[sequences].max(~finite[0].all((1, 2)))
        return jnp.where(finite, x, 0)

    def _spoiled(self, x: jax.Array, side: _Side) -> jax.Array:
        if not self.problem.indexed:
            return x
        rows = side.each(self._bad) & (side.used | side.each(self._queries.bad | self._keys.bad))
        return jnp.where(rows[..., None, None], jnp.nan, x)


def evaluator(problem: Problem, *, narrow: bool = False) -> Evaluator | None:
    if problem.variant is None:
        return None
    return Evaluator(problem.hooks(derivatives=True), problem.captured, problem.lse_type, narrow=narrow)


def padded(x: jax.Array, multiple: int, axis: int = 2, value: Any = 0) -> jax.Array:
    widths = [(0, -size % multiple if dim == axis else 0) for dim, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def padded_values(values: Values, length: int, multiple: int) -> Values:
    """The new rows keep no key, and no row keeps the new columns. A value that all rows share stays as it is."""
    fills = {COLUMN: _FAR, LOG_SUM: jnp.inf}
    whole = {name: jnp.broadcast_to(values[name], (*values[name].shape[:2], length)) for name in values.keys() & {STOP}}
    return {
        name: padded(x, multiple, 2, fills.get(name, 0)) if x.shape[2] == length else x
        for name, x in (values | whole).items()
    }


def _locate(spans: Spans, rows: int, batch: int) -> _Side:
    row = jnp.arange(rows, dtype=jnp.int32)[None]
    if spans.offsets is None:
        start, owned, bad = jnp.zeros(1, jnp.int32), jnp.full(1, rows, jnp.int32), jnp.zeros(1, bool)
        sequence = jnp.arange(batch, dtype=jnp.int32)[:, None]
    else:
        offsets = spans.offsets
        bad = ((offsets[0] != 0) | (offsets[1:] < offsets[:-1]).any() | (offsets[-1] > rows))[None]
        offsets = jnp.where(bad, 0, offsets).astype(jnp.int32)
        start, owned = offsets[:-1], jnp.diff(offsets)
        sequence = jnp.searchsorted(start[1:], row, "right").astype(jnp.int32) if batch > 1 else jnp.zeros_like(row)
        row = row - start[sequence]
    if spans.lengths is not None:
        bad = bad | (spans.lengths < 0) | (spans.lengths > owned)
        owned = jnp.clip(spans.lengths, 0, owned).astype(jnp.int32)
    return _Side(start, owned, bad, sequence, row)


def _bad_pages(problem: Problem) -> jax.Array:
    """For each sequence, whether a page in use lies outside the pool, or its first position is out of range."""
    table, (pool, size, _, _), keys = problem.page_table, problem.k.shape, problem.keys
    if table is None:
        return jnp.zeros(1, bool)
    used = jnp.arange(table.shape[1]) * size < keys.lengths[:, None]
    bad = (used & ((table < 0) | (table >= pool))).any(1)
    return (
        bad if keys.positions is None else bad | (keys.positions < 0) | (keys.positions > MAX_POSITION - keys.lengths)
    )


def _cut(length: int, size: int, new_axis: int, x: jax.Array) -> jax.Array:
    """`(., ., length)` as `(., ., blocks, 1, size)` or `(., ., 1, blocks, size)`, with the last repeated."""
    x = jnp.pad(jnp.broadcast_to(x, (*x.shape[:2], length)), [(0, 0), (0, 0), (0, -length % size)], "edge")
    return jnp.expand_dims(x.reshape(*x.shape[:2], -1, size), new_axis)
