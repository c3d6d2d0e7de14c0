"""Attention on DTensors. Each rank works on its own shard of the batch and of the heads, and a length goes by the ring.

The placements of q decide who does what. This module is loaded once PyTorch's DTensor has been.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attentile.core.layout import Spans
from attentile.distributed import heads, ring
from attentile.distributed.agreement import outside_graphs
from attentile.distributed.attention import around_ring, check_lengths, pack
from attentile.distributed.team import Team
from attentile.front import ops, private
from attentile.front.problem import FP8, Problem
from attentile.variants import Variant, shards

_BATCH, _LENGTH, _HEADS = 0, 1, 2  # dims of q, k, v and the output
_HANDLED = (
    *("q", "k", "v", "queries", "keys", "variant", "sinks", "seed", "page_table", "q_scale", "k_scale", "v_scale"),
    *("scale", "band", "deterministic", "fp32_results", "dropout_p", "quantize", "spare_multiprocessors", "names"),
    *("shared_prefixes", "tied"),
)
# A field that is not known here may hold indices or tensors of the whole call, so it must not reach a shard.
_OTHERS = tuple((x.name, x.default) for x in dataclasses.fields(Problem) if x.name not in _HANDLED)


class _Cut(NamedTuple):
    """A dim of `size` that these dims of the mesh cut, and this rank's part of it."""

    axes: tuple[int, ...]
    size: int
    first: int
    length: int


def _cut(mesh: DeviceMesh, axes: tuple[int, ...], size: int, coordinate: Any) -> _Cut:
    """As DTensor cuts it: by `torch.chunk`, along one axis after another."""
    first, length = 0, size
    for axis in axes:
        step = (length + mesh.size(axis) - 1) // mesh.size(axis)
        start = min(coordinate[axis] * step, length)
        first, length = first + start, min(step, length - start)
    return _Cut(axes, size, first, length)


class _Rank:
    """This rank's share of one problem."""

    def __init__(self, problem: Problem, q: DTensor) -> None:
        coordinate = q.device_mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"rank {dist.get_rank()} is not in the mesh of q")
        self.mesh, self.coordinate = q.device_mesh, coordinate
        batch, length, head = _axes(q, _BATCH), _axes(q, _LENGTH), _axes(q, _HEADS)
        if problem.queries.offsets is not None or problem.keys.offsets is not None:
            batch = ()  # its one entry holds all the sequences
        self.ring_axes = [axis for axis in length if self.mesh.size(axis) > 1]
        if len(self.ring_axes) > 1 or (self.ring_axes and not _suits_ring(problem)):
            length, self.ring_axes = (), []
        self.batch, self.heads = self.cut(batch, q.shape[_BATCH]), self.cut(head, q.shape[_HEADS])
        self.queries, self.keys = self.cut(length, q.shape[_LENGTH]), self.cut(length, problem.k.shape[_LENGTH])
        self.axes = (*batch, *length, *head)  # along any other, ranks repeat each other's work

    def cut(self, axes: tuple[int, ...], size: int) -> _Cut:
        return _cut(self.mesh, axes, size, self.coordinate)

    def part(self, x: Any, cuts: dict[int, _Cut]) -> Any:
        """This rank's part of `x` along these dims, and all of it along the others. A plain tensor is the whole."""
        if x is None:
            return None
        cuts = {dim: cut for dim, cut in cuts.items() if cut.axes}
        if not isinstance(x, DTensor) and x.requires_grad and torch.is_grad_enabled():
            x = DTensor.from_local(x, self.mesh, self._placements({}), run_check=False)  # which sums its gradient
        if isinstance(x, DTensor):
            if x.device_mesh != self.mesh:
                raise ValueError(f"DTensors must be on q's mesh, {self.mesh}; got one on {x.device_mesh}")
            in_place = {dim: cut for dim, cut in cuts.items() if _axes(x, dim) == cut.axes and x.shape[dim] == cut.size}
            cuts, wanted = {dim: cut for dim, cut in cuts.items() if dim not in in_place}, self._placements(in_place)
            shares = [Partial() if axis in self.axes and p.is_replicate() else p for axis, p in enumerate(wanted)]
            if any(p.is_partial() for p in x.placements):
                # Back through one step, torch 2.10 would take a partial gradient for the whole. A second step sums it.
                x = x.redistribute(self.mesh, wanted).redistribute(self.mesh, wanted)
            elif x.placements != wanted:
                x = x.redistribute(self.mesh, wanted)
            x = x.to_local(grad_placements=shares)
        for dim, cut in cuts.items():
            x = x.narrow(dim, cut.first, cut.length)
        return x

    def key_part(self, x: Any, cuts: dict[int, _Cut], dim: int) -> Any:
        """As `part`, and along `dim` the key heads that this rank's query heads read."""
        if x is None:
            return None
        axes, count, first, length = self.heads
        if x.shape[dim] == count or self._is_even(axes, x.shape[dim]):
            return self.part(x, {**cuts, dim: self.cut(axes, x.shape[dim])})
        group = count // x.shape[dim]
        low, high = first // group, (first + length + group - 1) // group
        x = self.part(x, cuts).narrow(dim, low, high - low)
        return x if high - low < 2 else x.repeat_interleave(group, dim).narrow(dim, first - low * group, length)

    def whole(self, x: Tensor, cuts: dict[int, _Cut]) -> Tensor:
        """The DTensor of which `x`, which is contiguous, is this rank's part."""
        shape = [cuts[dim].size if dim in cuts else size for dim, size in enumerate(x.shape)]
        if all(self._is_even(cut.axes, cut.size) for cut in cuts.values()):
            return DTensor.from_local(x, self.mesh, self._placements(cuts), run_check=False)
        strides = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
        placements = self._placements(cuts)
        return DTensor.from_local(x, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)

    def _is_even(self, axes: tuple[int, ...], size: int) -> bool:
        return size % math.prod([self.mesh.size(axis) for axis in axes]) == 0

    def _placements(self, cuts: dict[int, _Cut]) -> tuple[Placement, ...]:
        dims = {axis: dim for dim, cut in cuts.items() for axis in cut.axes}
        return tuple([Shard(dims[axis]) if axis in dims else Replicate() for axis in range(self.mesh.ndim)])


def attend(problem: Problem, backend: str | None) -> tuple[Tensor, Tensor]:
    """The output and the LSE, as DTensors."""
    if not (isinstance(problem.q, DTensor) and isinstance(problem.k, DTensor) and isinstance(problem.v, DTensor)):
        raise TypeError(
            "attention got a DTensor, so q, k and v must all be DTensors. Where they are local shards, pass the other "
            "tensors' to_local() or full_tensor()"
        )
    for name, default in _OTHERS:
        if getattr(problem, name) is not default:
            raise NotImplementedError(f"attention on DTensors has no support for {name}")
    rank = _Rank(problem, problem.q)
    return (_attend_outside_graphs if rank.ring_axes else _attend)(problem, rank, backend)


def _attend(problem: Problem, rank: _Rank, backend: str | None) -> tuple[Tensor, Tensor]:
    local = _local(problem, rank)
    out, lse = _around_ring(local, rank, backend) if rank.ring_axes else ops.attend(local, backend)
    return (
        rank.whole(out, {_BATCH: rank.batch, _LENGTH: rank.queries, _HEADS: rank.heads}),
        rank.whole(lse, {0: rank.batch, 1: rank.heads, 2: rank.queries}),
    )


_attend_outside_graphs = outside_graphs(_attend)  # the compiler cannot follow the ring


def _axes(x: DTensor, dim: int) -> tuple[int, ...]:
    """The dims of the mesh that cut this one into plain chunks. A subclass of Shard cuts it in another way."""
    placements: Any = x.placements  # by name, since in torch 2.10's compiler a computed tensor's have another class
    return tuple([axis for axis, p in enumerate(placements) if type(p).__name__ == "Shard" and p.dim == dim])


def _suits_ring(problem: Problem) -> bool:
    """The ring takes whole sequences, or packed documents that queries and keys share, and no FP8."""
    queries, keys = problem.queries, problem.keys
    if problem.quantize or problem.k.dtype == FP8 or not all(x is None for x in (*queries[1:], *keys[1:])):
        return False
    return queries.offsets is keys.offsets and (keys.offsets is None or problem.q.shape[1] == problem.k.shape[1])


def _local(problem: Problem, rank: _Rank) -> Problem:
    by_sequence = {0: rank.batch}
    keys = {} if problem.page_table is not None else {_BATCH: rank.batch, _LENGTH: rank.keys}
    query_spans = Spans(*[rank.part(x, by_sequence) for x in problem.queries])
    same_spans = problem.keys is problem.queries
    return dataclasses.replace(
        problem,
        q=rank.part(problem.q, {_BATCH: rank.batch, _LENGTH: rank.queries, _HEADS: rank.heads}),
        k=rank.key_part(problem.k, keys, _HEADS),
        v=rank.key_part(problem.v, keys, _HEADS),
        tied=False,  # k and v may have been moved apart
        queries=query_spans,
        keys=query_spans if same_spans else Spans(*[rank.part(x, by_sequence) for x in problem.keys]),
        variant=None if problem.variant is None else _local_variant(problem.variant, rank),
        sinks=rank.part(problem.sinks, {0: rank.heads}),
        seed=None if problem.seed is None else _local_seed(problem.seed, rank),
        page_table=rank.part(problem.page_table, by_sequence),
        q_scale=rank.key_part(problem.q_scale, by_sequence, 1),
        k_scale=rank.key_part(problem.k_scale, by_sequence, 1),
        v_scale=rank.key_part(problem.v_scale, by_sequence, 1),
    )


def _local_variant(variant: Variant, rank: _Rank) -> Variant:
    """Functions get the indices of the whole call. A tensor that they index by `b` or `h` alone may stay sharded."""
    cuts: list[dict[int, _Cut]] = [{} for _ in variant.tensors]
    own = []
    for leaf, cut in (("b", rank.batch), ("h", rank.heads)):
        for slot, dim in _indexed_by(variant.text, leaf) if cut.axes else ():
            size = variant.tensors[slot].shape[dim]
            if size == cut.size and not any(x.axes == cut.axes for x in cuts[slot].values()):
                cuts[slot][dim] = cut
            if size == 1 or dim in cuts[slot]:
                own.append((slot, dim))
    kinds = bool(rank.batch.axes), bool(rank.ring_axes), bool(rank.heads.axes)
    text = _rewritten(variant.text, len(variant.integers), kinds, tuple(own))
    origins = rank.batch.first, rank.heads.first, rank.keys.size - rank.queries.size
    tensors = tuple([rank.part(x, cut) for x, cut in zip(variant.tensors, cuts, strict=True)])
    return Variant(text, (*variant.integers, *origins), variant.floats, tensors)


@private.compile_time
def _indexed_by(text: str, leaf: str) -> tuple[shards.Place, ...]:
    return shards.indexed_by(text, leaf)


@private.compile_time
def _rewritten(*arguments: Any) -> str:
    return shards.rewritten(*arguments)


def _local_seed(seed: Tensor, rank: _Rank) -> Tensor:
    """Ranks that repeat each other's work must drop alike, however they were seeded. The others must not."""
    seed = heads.own_seed(seed, rank.batch.first * rank.heads.size + rank.heads.first)
    for axis in range(rank.mesh.ndim):
        if axis not in rank.axes and rank.mesh.size(axis) > 1:
            dist.all_reduce(seed, dist.ReduceOp.MAX, rank.mesh.get_group(axis))
    return seed


def _around_ring(problem: Problem, rank: _Rank, backend: str | None) -> tuple[Tensor, Tensor]:
    """Each rank holds one run of the rows. DTensors know their whole shapes, so ranks have nothing to compare first."""
    mesh, (axis,) = rank.mesh, rank.ring_axes
    team, place = Team(mesh.get_group(axis)), rank.coordinate
    team.check_device("q", problem.q, point_to_point=True)
    # The group may number its ranks in another order than the mesh does.
    line = mesh.mesh.movedim(axis, -1)[(*place[:axis], *place[axis + 1 :])].tolist()
    places = [(*place[:axis], line.index(x), *place[axis + 1 :]) for x in dist.get_process_group_ranks(team.ring)]

    def runs(side: _Cut, origin: int) -> tuple[tuple[range, ...], ...]:
        cuts = (_cut(mesh, side.axes, side.size, x) for x in places)
        return tuple((range(origin + x.first, origin + x.first + x.length),) * (x.length > 0) for x in cuts)

    offsets = problem.queries.offsets
    documents = None if offsets is None else pack(problem, offsets)
    check_lengths([[rank.queries.size, rank.keys.size]], documents)
    sides = runs(rank.queries, rank.keys.size - rank.queries.size), runs(rank.keys, 0)
    return around_ring(team, problem, ring.geometry_of_runs(problem, *sides, documents), backend)


ops.attend_sharded = attend
