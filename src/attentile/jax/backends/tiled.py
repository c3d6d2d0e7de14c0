"""The algorithm in plain JAX, for any device and type. It is slow, but takes linear memory and skips blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from attentile.core.call import SELECTION, Call
from attentile.jax.backends import layout
from attentile.jax.backends.layout import Layout, padded, padded_values
from attentile.jax.backends.softmax import COLUMN, Block, State, Values, product
from attentile.jax.problem import Arrays, Task

_SCORES = 1 << 24  # in a block, over all entries and heads


def declines(call: Call) -> str | None:
    return call.unsupported(layout.SUPPORTS | SELECTION)


def unit(call: Call) -> float:
    return 1.0


def describe() -> str:
    return "plain JAX"


def run(task: Task, arrays: Arrays) -> Arrays:
    sweep = (_Sweep if task.call.selection is None else _ListedSweep)(task, Layout(task.problem(arrays)))
    return sweep.forward() if task.call.d_out is None else sweep.backward()


class _Sweep:
    """Visits each block of rows in turn, and within it each block of columns, for all entries and heads at once."""

    def __init__(self, task: Task, batch: Layout) -> None:
        self.call, self.batch, evaluate = task.call, batch, layout.evaluator(batch.problem)
        hooks = evaluate and evaluate.hooks
        self.block = Block(self.call, evaluate, *((hooks.mask, hooks.score, hooks.slope) if hooks else ()))
        q, k, v = batch.operands()
        d_out = None if self.call.d_out is None else batch.for_backward()
        self.rows, self.columns, size = q.shape[2], k.shape[2], 512
        while size > 64 and q.shape[0] * q.shape[1] * size * size > _SCORES:
            size //= 2
        self.height, self.width = self._height(size), min(size, self.columns)
        self.q, self.k, self.v = padded(q, self.height), padded(k, self.width), padded(v, self.width)
        self.d_out = d_out if d_out is None else padded(d_out, self.height)
        self.row_values = padded_values(batch.rows, self.rows, self.height)
        self.column_values = padded_values(batch.columns, self.columns, self.width)
        self.row_blocks = jnp.arange(self.q.shape[2] // self.height)
        self._find_work()

    def forward(self) -> Arrays:
        def of_rows(place: jax.Array) -> tuple[jax.Array, jax.Array]:
            q, rows = self._rows(place, self.q)

            def step(state: State, _: jax.Array, k: jax.Array, v: jax.Array, columns: Values) -> State:
                return self.block.forward(state, q, k, v, rows, columns, True)

            state = State.start(rows, (*q.shape[:3], self.v.shape[3]), self.call.lse_type)
            out, *stats = self._over_columns(place, step, state).finish()
            return out.astype(self.call.result_type), jnp.concatenate(stats, -1)

        return self.batch.forward_results(*map(self._joined, jax.lax.map(of_rows, self.row_blocks)))

    def backward(self) -> Arrays:
        call, evaluate, real = self.call, self.block.evaluate, self.call.lse_type
        reads = evaluate.hooks.gradients if evaluate else ()

        def of_rows(sums: Any, place: jax.Array) -> tuple[Any, jax.Array]:
            (q, rows), (d_out, _) = self._rows(place, self.q), self._rows(place, self.d_out)

            def step(state: Any, where: jax.Array, k: jax.Array, v: jax.Array, columns: Values) -> Any:
                dq, dk, dv, *buffers = state
                factors = [x.factor for x in reads]
                weights, d_products, *shares = self.block.backward(q, k, v, d_out, rows, columns, True, factors)
                for read, share in zip(reads, shares, strict=True):
                    assert evaluate is not None
                    buffers[read.buffer] = _scattered(
                        buffers[read.buffer], evaluate([read.offset], columns | rows)[0], share
                    )
                dk = self._added(dk, where, product("ij,id->jd", d_products, q))
                dv = self._added(dv, where, product("ij,id->jd", weights, d_out))
                return dq + product("ij,jd->id", d_products, k), dk, dv, *buffers

            dq, *sums = self._over_columns(place, step, (jnp.zeros(q.shape, real), *sums))
            return sums, dq.astype(call.result_type)

        zeros = [jnp.zeros(shape, real) for shape in (self.k.shape, self.v.shape, *call.gradient_shapes)]
        (dk, dv, *buffers), dq = jax.lax.scan(of_rows, zeros, self.row_blocks)
        gradients = self.batch.gradients(self._joined(dq), dk[:, :, : self.columns], dv[:, :, : self.columns])
        return gradients | {f"gradient.{place}": x for place, x in enumerate(buffers)}

    def _height(self, most: int) -> int:
        return min(most, self.rows)

    def _find_work(self) -> None:
        self.needed = self.batch.blocks(self.height, self.width, self.block.evaluate)[0].any((0, 1))

    def _rows(self, place: jax.Array, x: Any) -> tuple[jax.Array, Values]:
        values = {name: _part(y, place, self.height)[..., None] for name, y in self.row_values.items()}
        return _part(x, place, self.height), values

    def _over_columns(self, row_block: jax.Array, step: Callable[..., Any], state: Any) -> Any:
        def visit(place: jax.Array, state: Any) -> Any:
            k, v = (jnp.repeat(_part(x, place, self.width), self.call.group, 1) for x in (self.k, self.v))
            columns = {name: _part(x, place, self.width)[:, :, None] for name, x in self.column_values.items()}
            return step(state, place * self.width, k, v, columns)

        needed = self.needed[row_block]
        places = jnp.nonzero(needed, size=len(needed))[0]
        return jax.lax.fori_loop(0, needed.sum(), lambda n, state: visit(places[n], state), state)

    def _added(self, total: jax.Array, where: jax.Array, part: jax.Array) -> jax.Array:
        """`part` has a head for each of the queries'. `where` is its first column."""
        part = part.reshape(*total.shape[:2], self.call.group, *part.shape[2:]).sum(2)
        old = jax.lax.dynamic_slice_in_dim(total, where, self.width, 2)
        return jax.lax.dynamic_update_slice_in_dim(total, old + part, where, 2)

    def _joined(self, blocks: jax.Array) -> jax.Array:
        x = jnp.moveaxis(blocks, 0, 2)
        return x.reshape(*x.shape[:2], len(blocks) * self.height, x.shape[4])[:, :, : self.rows]


class _ListedSweep(_Sweep):
    """For a Selection. A block of rows lies within one list, and its blocks of columns are gathered from that."""

    def _height(self, most: int) -> int:
        size = self.call.query_block
        return min(most, self.rows) if size >= self.rows else max(x for x in range(1, most + 1) if size % x == 0)

    def _find_work(self) -> None:
        self.span = min(self.call.key_block, self.columns)  # slots to a listed block
        self.slots = self.span * self.batch.chosen[0].shape[3]
        self.width = min(self.width, self.slots)

    def _over_columns(self, row_block: jax.Array, step: Callable[..., Any], state: Any) -> Any:
        entries, heads = self._entries_and_heads()
        own = row_block * self.height // self.call.query_block
        first, stop = (jnp.repeat(x[:, :, own], heads.size // x.shape[1], 1) for x in self.batch.chosen)

        def visit(place: jax.Array, state: Any) -> Any:
            slots = place * self.width + jnp.arange(self.width)
            listed, within = jnp.divmod(slots, self.span)
            where = first[..., listed] + within  # (entries, H, width)
            kept = (where < stop[..., listed]) & (slots < self.slots)
            where = jnp.where(kept, where, self.k.shape[2])  # past the end, where reads give 0 and writes are dropped
            k, v = (x.at[entries, heads, where].get(mode="fill", fill_value=0) for x in (self.k, self.v))
            columns = {name: jnp.take_along_axis(x, where, 2, mode="clip") for name, x in self.column_values.items()}
            columns[COLUMN] = where
            return step(state, where, k, v, {name: x[:, :, None] for name, x in columns.items()})

        return jax.lax.fori_loop(0, -(-self.slots // self.width), visit, state) if self.slots else state

    def _added(self, total: jax.Array, where: jax.Array, part: jax.Array) -> jax.Array:
        return total.at[(*self._entries_and_heads(), where)].add(part, mode="drop")

    def _entries_and_heads(self) -> tuple[jax.Array, jax.Array]:
        """Of k, for each of the queries'."""
        return jnp.arange(len(self.q))[:, None, None], jnp.arange(self.q.shape[1])[:, None] // self.call.group


def _part(x: jax.Array, place: jax.Array, size: int) -> jax.Array:
    return x if x.shape[2] == 1 else jax.lax.dynamic_slice_in_dim(x, place * size, size, 2)


def _scattered(buffer: jax.Array, offsets: Any, share: jax.Array) -> jax.Array:
    """Sums first along the dims where the offsets do not vary."""
    with jax.enable_x64(offsets.dtype.itemsize == 8 or jax.config.jax_enable_x64):
        offsets = jnp.reshape(offsets, offsets.shape or (1,) * share.ndim)
        share = share.sum([axis for axis, size in enumerate(offsets.shape) if size == 1], keepdims=True)
        return buffer.reshape(-1).at[offsets].add(share).reshape(buffer.shape)
