"""Launches the backward: a kernel that prepares, the main one, and one that finishes dQ if that is needed."""

import functools

import torch
from torch import Tensor

from attentile.backends.hopper import hooks, parameters, source, specs, tile_map
from attentile.backends.hopper.parameters import ceil_div
from attentile.jit import driver
from attentile.problem import Gradients, Problem
from attentile.variants import graph


class _Kernels:
    """A backward's kernels, loaded on a device."""

    def __init__(self, spec: specs.BackwardSpec, device: driver.Device) -> None:
        module = driver.Module(source.binary(spec))
        self.prepare = module.function("prepare", source.HELPER_THREADS)
        self.main = module.function("backward", 384, source.SHARED_BYTES)
        self.finish = module.function("finish", source.HELPER_THREADS)
        self.map = tile_map.Kernels(module) if spec.hooks and spec.hooks.mask else None


_load = functools.cache(_Kernels)
_spec = functools.cache(specs.backward_spec)


def backward(problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    """Head dims must be multiples of 8."""
    q, k, v, batch = problem.q, problem.k, problem.v, problem.batch
    _, rows, heads, d = q.shape
    key_entries, key_rows, kv_heads, dv_dim = v.shape
    buffers = problem.new_buffers()
    bound = hooks.bind(problem, buffers)
    streamed, bias = hooks.dense_bias(problem, bound.hooks) if specs.streams_bias(d, dv_dim) else (None, None)
    keys = min(key_entries * key_rows // batch, problem.upper - problem.lower)  # to a query, roughly
    mask = None if bound.hooks is None else bound.hooks.mask
    cleared = not problem.deterministic and mask is None and specs.clears_dq(d, dv_dim, keys)
    extras = (bound.hooks, streamed, problem.dropout is not None, problem.totals is not None, cleared)
    spec = _spec(q.dtype == torch.bfloat16, d, dv_dim, *extras)
    dq_total, *key_totals = problem.totals or (None, None, None)
    lse = lse.float().contiguous()
    d_lse = None if d_lse is None else d_lse.float().contiguous()
    with driver.Current(q.get_device()) as (device, stream):
        kernels, multiprocessors = _load(spec, device), max(device.multiprocessors - problem.spare_multiprocessors, 2)
        key_tiles = max(ceil_div(key_entries * key_rows, spec.bn), batch)  # of a head; an estimate if lengths differ
        fan = specs.heads_per_tile(heads // kv_heads, key_tiles * kv_heads, multiprocessors)
        if mask is not None and mask.varies & graph.BY_HEAD:
            fan = 1  # a tile has one row of the map
        parts = heads // kv_heads // fan
        dq = q.new_empty(q.shape, dtype=problem.result_dtype) if dq_total is None else dq_total
        dk, dv = key_totals
        if dk is None or dv is None or parts > 1:
            dtype = dq.dtype if parts == 1 else lse.dtype
            dk, dv = (x.new_empty(key_entries, key_rows, kv_heads * parts, x.shape[3], dtype=dtype) for x in (k, v))

        strips = tile_map.slots(rows, problem.queries, batch, 16)
        octets = (d if spec.split_keys else spec.d) // 8  # wide heads add to the sum faster unclipped
        # In vectors of 16 bytes: a cache line for the tile counters, and then the cleared sum or the ledgers.
        vectors = heads * strips * 32 * octets if cleared else ceil_div(heads * strips, 2)
        scratch = lse.new_empty(8 + vectors, 4)
        dq_sum = scratch[8:] if cleared else lse.new_empty(heads, strips, 16, 8 * octets)
        delta = torch.empty_like(lse)
        tiles = kernels.map and tile_map.TileMap(problem, spec)

        _q, q_source = parameters.source(q, problem.queries, spec.bm)
        _k, k_source = parameters.source(k, problem.keys, spec.bn)
        _v, v_source = parameters.source(v, problem.keys, spec.bn)
        d_out, d_out_source = parameters.source(d_out.to(q.dtype), problem.queries, spec.bm)
        d_out, d_out_rows = parameters.strided(d_out)
        out, out_rows = parameters.strided(out.to(q.dtype))
        sections = specs.backward_sections(multiprocessors, fan, problem.deterministic)
        packed = parameters.BACKWARD.pack(
            *(q_source, k_source, v_source, d_out_source),
            b"" if bias is None else parameters.source(bias, problem.queries, spec.bm)[1],
            *parameters.layout(problem),
            *(scratch.data_ptr(), kv_heads * parts, *sections, 0),
            *(*parameters.target(dq), *parameters.target(dk), *parameters.target(dv)),
            *(dq_sum.data_ptr(), scratch.data_ptr() + 128, strips, octets, problem.deterministic),
            *(*out_rows, *d_out_rows),
            *(lse.data_ptr(), parameters.pointer(d_lse), delta.data_ptr()),
            *(
                scratch.data_ptr(),
                scratch.shape[0],
                lse.numel(),
                fan,
                problem.scale,
                dq is dq_total,
                dk is key_totals[0],
            ),
            parameters.dropout(problem),
            *(tiles.fields if tiles else tile_map.NO_MAP),
        )
        packed += bound.arguments
        kernels.prepare.launch(ceil_div(8 * lse.numel(), source.HELPER_THREADS), stream, packed)
        if tiles and kernels.map:
            tiles.build(kernels.map, stream, packed)
        kernels.main.launch(min((key_tiles + batch) * kv_heads * parts, multiprocessors), stream, packed)
        if cleared or (dq_total is None and (tiles or not _every_query_has_a_key(problem))):
            kernels.finish.launch(ceil_div(32 * heads * strips, source.HELPER_THREADS), stream, packed)
    if parts > 1:
        sums = (torch.unflatten(x, 2, (kv_heads, parts)).sum(3).to(dq.dtype) for x in (dk, dv))
        dk, dv = (x if total is None else total.add_(x) for x, total in zip(sums, key_totals, strict=True))
    return dq, dk, dv, *buffers


def _every_query_has_a_key(problem: Problem) -> bool:
    """In the band, as far as the host can tell."""
    if any(x is not None for x in (*problem.queries, *problem.keys)):
        return False
    return problem.lower <= 0 <= problem.upper + min(problem.k.shape[1] - problem.q.shape[1], 0)
