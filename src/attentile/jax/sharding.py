"""Splits a forward or a backward over devices, by batch and by heads, so that XLA need not gather their arrays."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from attentile.core.array import Array
from attentile.core.layout import Spans
from attentile.jax import axes, dispatch
from attentile.jax.axes import BATCH, HEADS, KEY_HEADS, OTHER
from attentile.jax.local import lowered_later
from attentile.jax.problem import Arrays, Problem, Task
from attentile.variants import graph
from attentile.variants import operations as op
from attentile.variants.graph import INT64, Node, cast

MeshAxes = tuple[str, ...]
Results = tuple[jax.Array, jax.Array]


def in_any_mesh(function: Callable[[Arrays], Results], arrays: Arrays) -> Results:
    """Calls a function that gives an output and an LSE, with the types that the caller's mesh asks for."""
    arrays = varying(arrays)
    typed = [x for x in (jax.typeof(x).sharding for x in arrays.values()) if x.mesh.explicit_axes]
    if not typed:
        return function(arrays)
    mesh, (batch, rows, heads, _) = typed[0].mesh, jax.typeof(arrays["q"]).sharding.spec
    specs = PartitionSpec(batch, rows, heads, None), PartitionSpec(batch, heads, rows)
    shardings = tuple(NamedSharding(mesh, x) for x in specs)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(arrays)  # type: ignore[no-any-return]


def varying(arrays: Arrays, *more: str) -> Arrays:
    """Under `shard_map`, each array then varies over the axes that any does. JAX sums its gradient over those."""
    own = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    every = set(more).union(*own.values())
    return {
        name: jax.lax.pcast(x, tuple(sorted(every - own[name])), to="varying") if every - own[name] else x
        for name, x in arrays.items()
    }


def run(task: Task, arrays: Arrays) -> Arrays:
    if jax.sharding.get_abstract_mesh().manual_axes or task.backend == dispatch.INTERPRETER:
        return dispatch.run(task, arrays)
    return _partitioned(task)(arrays)


@functools.lru_cache(maxsize=1024)
def _partitioned(task: Task) -> Callable[[Arrays], Arrays]:
    letters = axes.letters(task)
    if task.call.dropout_p:  # its hash counts heads from 0. `_as_packed` gives it the sequences' true numbers.
        whole = HEADS + KEY_HEADS + BATCH * (task.call.page_table is not None or task.call.selection is not None)
        letters = {name: "".join(OTHER if x in whole else x for x in dims) for name, dims in letters.items()}
    function: Any = custom_partitioning(lambda arrays: dispatch.run(task, arrays))
    rule, sizes = _rule(task, letters)
    function.def_partition(
        functools.partial(_partition, task, letters), decode_shardings=False, sharding_rule=rule, **sizes
    )
    return function  # type: ignore[no-any-return]


def _rule(task: Task, letters: dict[str, str]) -> tuple[str, dict[str, Any]]:
    """Tells Shardy which dims go together. Each of the others has a factor of its own, which cannot be split."""
    group, kv_heads = task.call.group, task.call.k.shape[2]
    factors = {BATCH: "b", HEADS: "h" if 1 in (group, kv_heads) else "(k g)", KEY_HEADS: "h" if group == 1 else "k"}
    whole: list[str] = []

    def factor(letter: str) -> str:
        if letter in factors:
            return factors[letter]
        whole.append(f"n{len(whole)}")
        return whole[-1]

    sides = (sorted(task.call.arrays()), sorted(task.results))  # JAX orders a dict by its keys
    rule = " -> ".join(", ".join(" ".join(map(factor, letters[name])) for name in side) for side in sides)
    return rule, {"need_replication_factors": tuple(whole)} | ({"g": group} if "(k g)" in rule else {})


def _partition(task: Task, letters: dict[str, str], mesh: Any, given: tuple[dict[str, Any]], _: Any) -> tuple[Any, ...]:
    """Follows the sharding of q. Returns the mesh, one device's function, and the results' and operands' shardings."""
    call, sharding = task.call, given[0]["q"].sharding
    varies = _splitting_axes(mesh, sharding, call.q.shape)
    split = {BATCH: varies[0] if letters["q"][0] == BATCH else (), HEADS: varies[2] if letters["q"][2] == HEADS else ()}
    while call.batch % math.prod(mesh.shape[x] for x in split[BATCH]):
        split[BATCH] = split[BATCH][:-1]
    while not _divides_heads([mesh.shape[x] for x in split[HEADS]], call.q.shape[2], call.k.shape[2]):
        split[HEADS] = split[HEADS][:-1]
    # Devices without a mesh have no axes to sum over, so each of them does it all.
    named = Mesh(list(sharding.device_set), "all") if mesh.empty else mesh
    finer = _for_key_heads(named, split[HEADS], call.k.shape[2])

    def sharding_of(dims: str) -> NamedSharding:
        own, chosen = (finer, split | {KEY_HEADS: split[HEADS]}) if KEY_HEADS in dims else (named, split)
        return NamedSharding(own, PartitionSpec(*(chosen.get(x) or None for x in dims)))

    every = {name: sharding_of(dims) for name, dims in letters.items()}
    results = {name: Array.new(x.dtype, *every[name].shard_shape(x.shape)) for name, x in task.results.items()}
    # XLA calls this within the caller's mesh, whose explicit axes would put constraints on the shard's operations.
    part = functools.partial(lowered_later, lambda _, task, x: _shard(task, letters, split, x), task, results=results)
    return mesh, part, {name: every[name] for name in results}, ({name: every[name] for name in given[0]},)


def _divides_heads(sizes: list[int], heads: int, kv_heads: int) -> bool:
    """Whether axes of these sizes give each device whole key heads, or query heads of just one."""
    counts = itertools.accumulate(sizes, operator.mul)
    return heads % math.prod(sizes) == 0 and all(kv_heads % n == 0 or n % kv_heads == 0 for n in counts)


def _for_key_heads(mesh: Mesh, names: MeshAxes, kv_heads: int) -> Mesh:
    """Where these axes have more devices than there are key heads, neighbours share one.

    So this mesh cuts each axis in two. The first part keeps its name, and splits the key heads.
    """
    sizes, left = {name: {name: size} for name, size in mesh.shape.items()}, kv_heads
    for name in names:
        first = math.gcd(left, mesh.shape[name])
        sizes[name], left = {name: first, f"rest of {name}": mesh.shape[name] // first}, left // first
    shape = {name: size for parts in sizes.values() for name, size in parts.items()}
    return Mesh(mesh.devices.reshape(*shape.values()), tuple(shape))


def _splitting_axes(mesh: Any, sharding: Any, shape: tuple[int, ...]) -> list[MeshAxes]:
    """For each dim, the axes of the mesh that split it, coarsest first.

    JAX's own reading of a sharding raises if it uses only a part of an axis, as Shardy's may.
    """
    places, steps = sharding.devices_indices_map(shape), [dict[str, int]() for _ in shape]
    for axis, name in enumerate(mesh.axis_names):
        line = np.moveaxis(mesh.devices, axis, -1).reshape(-1, mesh.shape[name])[0]
        for dim, (first, last) in enumerate(zip(places[line[0]], places[line[-1]], strict=True)):
            if distance := abs((last.start or 0) - (first.start or 0)):
                steps[dim][name] = distance
                break
    return [tuple(sorted(x, key=x.__getitem__, reverse=True)) for x in steps]


def _shard(task: Task, letters: dict[str, str], split: dict[str, MeshAxes], arrays: Arrays) -> Arrays:
    """One device's part."""
    call, (batch, _, heads, _) = task.call, arrays["q"].shape
    first = {x: jax.lax.axis_index(split[x]) * count for x, count in ((BATCH, batch), (HEADS, heads)) if split[x]}
    problem, packs = task.problem(arrays), bool(call.dropout_p and split[BATCH])
    if problem.variant is not None and first:
        _renumber(task, problem, letters, first, packs)
    results = _as_packed(task, problem, first[BATCH]) if packs else dispatch.run(*task.of(problem))
    for name, x in results.items():
        shared = [axis for letter, names in split.items() if letter not in letters[name] for axis in names]
        if KEY_HEADS in letters[name]:  # dk and dv, of which the devices that share a key head each have a part
            if (count := call.group // heads) > 1:
                groups = np.arange(call.k.shape[2] * count).reshape(-1, count).tolist()
                results[name] = jax.lax.psum(x.astype(call.lse_type), split[HEADS], axis_index_groups=groups).astype(
                    x.dtype
                )
        elif shared:
            results[name] = jax.lax.psum(x, tuple(shared))
    return results


def _renumber(task: Task, problem: Problem, letters: dict[str, str], first: dict[str, jax.Array], packs: bool) -> None:
    """Gives the functions the whole call's `b` and `h`, except where they index an array that is split with them."""
    assert problem.variant is not None
    variant, in_shard, in_call = problem.variant, {}, {}
    for letter, start in first.items():
        leaf = graph.B if letter == BATCH else graph.H
        own = cast(leaf, INT64)
        origin = graph.make("load", INT64, graph.constant(0, INT64), detail=(len(variant.tensors), "int32"))
        variant = variant._replace(tensors=(*variant.tensors, start.astype(jnp.int32)[None]))
        moved = (op.sub if packs else op.add)(own, origin)
        in_shard[letter], in_call[leaf] = (moved, own) if packs else (own, moved)

    def change(node: Node, args: list[Node]) -> Node:
        if node.op == "load":
            args = [in_shard.get(x, y) for x, y in zip(letters[f"captured.{node.detail[0]}"], args, strict=True)]
        return graph.rebuild(node, args)

    problem.variant = axes.rewritten(task.call, variant, in_call, change)


def _as_packed(task: Task, problem: Problem, first: jax.Array) -> Arrays:
    """Runs a shard as a packed batch of all the call's sequences, in which those of other shards are empty.

    Dropout then draws what it would on one device. It must, since XLA may split a backward unlike its forward.
    """
    batch, total, shapes = problem.q.shape[0], task.call.batch, task.of(problem)[0].results

    def spans(own: Spans, rows: int) -> Spans:
        offsets = jnp.clip(jnp.arange(total + 1, dtype=jnp.int32) - first, 0, batch) * rows
        rest = (
            x if x is None else jax.lax.dynamic_update_slice(jnp.zeros(total, x.dtype), x, [first]) for x in own[1:]
        )
        return Spans(offsets, *rest)

    problem.queries, problem.keys = spans(problem.queries, problem.q.shape[1]), spans(problem.keys, problem.k.shape[1])
    for name in ("q", "k", "v", "out", "d_out", "stats", "d_lse", "q_scale", "k_scale", "v_scale"):
        if (x := getattr(problem, name)) is None:
            continue
        if name.endswith("scale"):
            x = jax.lax.dynamic_update_slice_in_dim(jnp.ones((total, x.shape[1]), x.dtype), x, first, 0)
        elif name in ("stats", "d_lse"):
            x = x.swapaxes(0, 1).reshape(1, x.shape[1], -1, *x.shape[3:])
        else:
            x = x.reshape(1, batch * x.shape[1], *x.shape[2:])
        setattr(problem, name, x)
    results = dispatch.run(*task.of(problem))
    for name in results.keys() & {"lse", "stats"}:
        results[name] = results[name].reshape(-1, batch, *shapes[name].shape[2:]).swapaxes(0, 1)
    return {name: x.reshape(shapes[name].shape) for name, x in results.items()}
