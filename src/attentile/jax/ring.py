"""Attention over a sequence that is split across devices. Keys and values go round a ring, and the queries stay."""

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal

from attentile.core.layout import Spans
from attentile.jax import arguments, batches, derivatives, dispatch, options, sharding
from attentile.jax.functional import merge
from attentile.jax.problem import Arrays, Task
from attentile.jax.selection import Selection

if TYPE_CHECKING:
    from typing import Unpack


def ring_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    axis_name: Hashable,
    return_lse: bool = False,
    backend: str | None = None,
    **keywords: "Unpack[options.Options]",
) -> Any:
    """What `attention` gives over the whole sequence, for this device's queries. Call it within `jax.shard_map`.

    Args:
        q, k, v: this device's consecutive rows, as `PartitionSpec(None, axis_name)` gives them.
        axis_name: the mesh's axis, or a tuple of them, that the length is split over.
        keywords: those of `attention`, but for FP8, `bias`, and an array or a Selection as `mask`. Functions get
            positions in the whole sequence. Every device must pass the same `dropout_key`.
    """
    mask = keywords.get("mask")
    if keywords.get("bias") is not None or arguments.is_array(mask) or isinstance(mask, Selection):
        raise TypeError("ring_attention takes no bias, and no array or Selection as mask: write functions of positions")
    problem = options.apply(batches.dense(q, k, v), keywords, absolute=True)
    if problem.quantize or not problem.differentiable:
        raise TypeError("ring_attention takes neither inputs of float8_e4m3fn nor precision='fp8'")
    sinks, problem.sinks = problem.sinks, None
    size, rows, columns = jax.lax.axis_size(axis_name), q.shape[1], k.shape[1]
    lower, upper = problem.band
    # With a causal mask, late rows have the most work. Under a narrow window all have about as much.
    zigzag = size > 1 and rows == columns and rows % 2 == 0 and upper == 0 and lower < -rows
    ring = _Ring(Task(problem.describe(), dispatch.checked(backend)), axis_name, size, zigzag)
    if ring.task.call.empty:
        out, lse = derivatives.attend(problem, backend)
    else:
        arrays = sharding.varying(problem.arrays(), *(axis_name if isinstance(axis_name, tuple) else [axis_name]))
        out, lse = _attend(ring, arrays | {name: ring.deal(arrays[name], 1) for name in "qkv"})
        out, lse = ring.collect(out, 1), ring.collect(lse, 2)
    if sinks is not None:  # a sink is one more part, which has no values
        out, lse = merge([out, jnp.zeros_like(out)], [lse, jnp.broadcast_to(sinks[:, None], lse.shape)])
    return (out, lse) if arguments.flag("return_lse", return_lse) else out


class _Ring(NamedTuple):
    task: Task  # of a device's own arrays
    axis: Hashable
    size: int
    zigzag: bool  # whether a device works on an early and a late half of a shard, in place of its own two

    def deal(self, x: jax.Array, axis: int) -> jax.Array:
        """Of the `2 * size` halves, device `n` then has the `n`th from the front and the `n`th from the back."""
        if not self.zigzag:
            return x
        halves = [jax.lax.ppermute(y, self.axis, self._moves(n)) for n, y in enumerate(jnp.split(x, 2, axis))]
        return jnp.concatenate(self._swapped(*halves), axis)

    def collect(self, x: jax.Array, axis: int) -> jax.Array:
        """Undoes `deal`."""
        if not self.zigzag:
            return x
        halves = enumerate(self._swapped(*jnp.split(x, 2, axis)))
        return jnp.concatenate(
            [jax.lax.ppermute(y, self.axis, [z[::-1] for z in self._moves(n)]) for n, y in halves], axis
        )

    def _moves(self, half: int) -> list[tuple[int, int]]:
        return [(n, min(2 * n + half, 2 * (self.size - n) - 1 - half)) for n in range(self.size)]

    def _swapped(self, x: jax.Array, y: jax.Array) -> list[jax.Array]:
        """An odd device's early half is a shard's second."""
        odd = jax.lax.axis_index(self.axis) % 2 == 1
        return [jnp.where(odd, y, x), jnp.where(odd, x, y)]

    def passed_on(self, x: Any, distance: int = 1) -> Any:
        return jax.lax.ppermute(x, self.axis, [(n, (n + distance) % self.size) for n in range(self.size)])

    @property
    def steps(self) -> int:
        """A causal window reaches only so many shards back."""
        call = self.task.call
        rows, (lower, upper) = call.q.shape[1], call.band
        reaches_all = self.zigzag or rows != call.k.shape[1] or upper > 0
        return self.size if reaches_all else min(self.size, 1 + -(lower // rows))

    def blocks(self, step: jax.Array, arrays: Arrays) -> Iterator[tuple[slice, slice, Task, Arrays]]:
        """The calls of one step, in which this device has the keys of the one `step` before it, and their rows."""
        call, own = self.task.call, jax.lax.axis_index(self.axis)
        rows, columns = call.q.shape[1], call.k.shape[1]
        queries, keys = (
            self._runs(own, rows, self.size * (columns - rows)),
            self._runs((own - step) % self.size, columns, 0),
        )
        pairs = [(0, 0), (1, 0), (1, 1)] if self.zigzag else [(0, 0)]  # an early query keeps no late key
        for (rows_of, position), (columns_of, key_position) in ((queries[x], keys[y]) for x, y in pairs):
            problem = self.task.problem(arrays)
            problem.q, problem.k, problem.v = problem.q[:, rows_of], problem.k[:, columns_of], problem.v[:, columns_of]
            origins = (jnp.full(call.batch, x, jnp.int32) for x in (position, key_position))
            problem.queries, problem.keys = (Spans(positions=x) for x in origins)
            task, operands = self.task.of(problem)
            yield rows_of, columns_of, task._replace(stats=True), sharding.varying(operands)

    def _runs(self, device: jax.Array, rows: int, first: int) -> list[tuple[slice, jax.Array]]:
        """A device's runs of consecutive positions, and where each starts."""
        if not self.zigzag:
            return [(slice(0, rows), first + device * rows)]
        half = rows // 2
        return [(slice(0, half), device * half), (slice(half, rows), (2 * self.size - 1 - device) * half)]

    def circulate(self, visit: Callable[[jax.Array, Arrays, Any], Any], arrays: Arrays, state: Any) -> Any:
        """`visit(step, arrays, state)` gives the next state. The next keys travel meanwhile."""

        def advance(step: jax.Array, carried: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
            keys, state = carried
            return self.passed_on(keys), visit(step, arrays | keys, state)

        return jax.lax.fori_loop(0, self.steps, advance, ({name: arrays[name] for name in "kv"}, state))[1]


def _forward(ring: _Ring, arrays: Arrays) -> Arrays:
    call = ring.task.call

    def visit(step: jax.Array, arrays: Arrays, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, stats = state
        for rows, _, task, operands in ring.blocks(step, arrays):
            part = derivatives.forward(task, operands)
            joined, share = _join(stats[:, :, rows], part["stats"], dispatch.unit(task))
            share = share.mT[..., None]
            out = out.at[:, rows].set(out[:, rows] * (1 - share) + part["out"] * share)
            stats = stats.at[:, :, rows].set(joined)
        return out, stats

    nothing = jnp.broadcast_to(jnp.array([0, -jnp.inf], call.lse_type), (*call.lse_shape, 2))
    start = sharding.varying({"out": jnp.zeros(call.out_shape, call.lse_type), "stats": nothing, "q": arrays["q"]})
    out, stats = ring.circulate(visit, arrays, (start["out"], start["stats"]))
    unit = dispatch.unit(next(ring.blocks(jnp.int32(0), arrays))[2])
    return {"out": out.astype(call.result_type), "lse": stats[..., 0] * unit + stats[..., 1], "stats": stats}


def _join(total: jax.Array, part: jax.Array, unit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The statistics of the same rows over two sets of keys, and the part's share of each row."""
    lead = (part[..., 0] - total[..., 0]) * unit + (part[..., 1] - total[..., 1])
    lead = jnp.where((part[..., 1] == -jnp.inf) & (total[..., 1] == -jnp.inf), -jnp.inf, lead)
    joined = jnp.where(lead[..., None] > 0, part, total)
    return joined.at[..., 1].add(jnp.log1p(jnp.exp(-abs(lead)))), jax.nn.sigmoid(lead)


def _outputs(ring: _Ring, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    results = _forward(ring, arrays)
    return results["out"], results["lse"]


def _saving(ring: _Ring, primals: dict[str, CustomVJPPrimal]) -> tuple[Any, Any]:
    task, arrays = derivatives.with_gradients(ring.task, primals)
    results = _forward(ring._replace(task=task), arrays)
    return (results["out"], results["lse"]), (derivatives.Saved(task), arrays, results)


def _backward(ring: _Ring, saved: tuple[derivatives.Saved, Arrays, Arrays], given: tuple[Any, Any]) -> Any:
    """The keys go round again, each with its gradient behind it."""
    kept, arrays, results = saved
    ring, (d_out, d_lse) = ring._replace(task=kept.task), derivatives.cotangents(results["out"], *given)
    call = ring.task.call

    def visit(step: jax.Array, arrays: Arrays, sums: Arrays) -> Arrays:
        sums = dict(sums)
        for rows, columns, task, operands in ring.blocks(step, arrays):
            own = {"out": results["out"][:, rows], "stats": results["stats"][:, :, rows]}
            parts = derivatives.backward(
                task, operands, own, d_out[:, rows], d_lse if d_lse is None else d_lse[..., rows]
            )
            for name, x in parts.items():
                part, place = x.astype(call.lse_type), {"q": rows, "k": columns, "v": columns}.get(name)
                sums[name] = sums[name] + part if place is None else _added(sums[name], part, place.start)
        return {**sums, **ring.passed_on({name: sums[name] for name in "kv"})}

    names = [*"qkv", *(f"captured.{slot}" for slot in (call.variant.wanted if call.variant else ()))]
    sums: Arrays = ring.circulate(visit, arrays, {name: jnp.zeros_like(arrays[name], call.lse_type) for name in names})
    if ring.steps < ring.size:
        sums |= ring.passed_on({name: sums[name] for name in "kv"}, -ring.steps)
    return derivatives.like(arrays, sums)


def _added(total: jax.Array, part: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(total, total[:, start : start + part.shape[1]] + part, start, 1)


_differentiable = jax.custom_vjp(_outputs, nondiff_argnums=(0,))
_differentiable.defvjp(_saving, _backward, symbolic_zeros=True)
_attend = jax.jit(_differentiable, static_argnums=0)
