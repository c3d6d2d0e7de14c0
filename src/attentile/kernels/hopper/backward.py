"""Plans the backward: a kernel that prepares, the main one, and those that finish gradients where that is needed."""

import dataclasses
from typing import NamedTuple

from attentile.core.plan import Add, Operand, Plan
from attentile.kernels.cuda import gradients
from attentile.kernels.cuda.job import Grid, ceil_div, mean_lengths, target
from attentile.kernels.cuda.spec import HELPER_THREADS
from attentile.kernels.cuda.tile_map import TileMap
from attentile.kernels.hopper import specs
from attentile.kernels.hopper.job import Job
from attentile.kernels.hopper.specs import BackwardSpec


class Division(NamedTuple):
    """How the work is divided among tiles."""

    key_tiles: int
    fan: int  # query heads that a tile sums
    cuts: int  # tiles that divide the queries of the same keys and heads
    parts: int  # partial results to a key head
    crowd: int  # see DqSum


def plan(job: Job, totals: list[Operand | None]) -> Plan:
    """`totals` is empty, or has what to add dq, dk and dv to."""
    call, (streamed, bias) = job.call, job.dense_bias()
    assert not call.quantize
    (entries, rows, heads, d), (key_entries, key_rows, kv_heads, dv) = call.q.shape, call.v.shape
    spec = _choose(job, streamed, bool(totals))
    key_tiles, fan, cuts, parts, crowd = _divide(job, spec)
    warp_tiles = call.queries.slots(rows, call.batch, 16)
    fragments = (spec.d if spec.unclipped else d) // 8
    query_rows, part_rows = entries * rows * heads, key_entries * key_rows * kv_heads * parts * (parts > 1)
    words = 2, 2 * heads * warp_tiles, 128 * heads * warp_tiles * fragments, query_rows, part_rows * d, part_rows * dv
    counters, semaphores, sums, delta, dk_parts, dv_parts = job.scratch(*words)  # the first two must start at zero

    given = gradients.inputs(job)
    dq_total, dk_total, dv_total = totals or (None, None, None)
    offered = (dq_total, dk_total, dv_total) if parts == 1 else (dq_total, None, None)
    d_q, d_k, d_v = (
        total or job.buffer(f"d{name}", call.result_type, *getattr(call, name).shape)
        for name, total in zip("qkv", offered, strict=True)
    )
    of_keys = gradients.key_targets(d_k, d_v, parts, dk_parts, dv_parts)

    section, tail = specs.backward_sections(job.multiprocessors, fan, call.deterministic and not spec.mirrored)
    dq_sum = {"data": sums, "semaphores": semaphores, "warp_tiles": warp_tiles}
    tiles = TileMap(job, spec)
    arguments = job.pack(
        spec,
        {
            **job.common(),
            "q": job.source(job.q, call.queries, spec.bm),
            "k": job.source(job.k, call.keys, spec.bn),
            "v": job.source(job.v, call.keys, spec.bn),
            "d_out": job.source(given.d_out, call.queries, spec.bm),
            "bias": bias and job.source(bias, call.queries, spec.bm),
            "plan": {
                "counters": counters,
                "heads": kv_heads * parts,
                "section": section,
                "tail": tail,
                "few": 0,
            },
            **{"dq": target(d_q), **of_keys, "adds_dq": d_q is dq_total, "adds_dk": d_k is dk_total},
            "dq_sum": dq_sum | {"fragments": fragments, "ordered": call.deterministic, "crowd": crowd},
            **{"out_rows": job.strided(given.out), "d_out_rows": job.strided(given.d_out), **given.by_row},
            **{"scratch": counters, "scratch_vectors": (delta if spec.cleared else sums).offset // 16},
            **{"delta": delta, "query_rows": query_rows, "fan": fan, "cuts": cuts},
            **{"scale": call.scale, "map": tiles.value},
        },
    )
    tiles.build(arguments)
    job.launch(spec, "prepare", arguments, Grid(ceil_div(8 * query_rows, HELPER_THREADS)))  # 8 threads to a row
    resident, shared_bytes = job.residency(spec)
    grid = Grid(min((key_tiles + call.batch) * kv_heads * parts, resident), 128 + 2 * spec.bn, shared_bytes)
    for kernel in (spec,) if spec.with_dv else (specs.dv_spec(spec), spec):
        job.launch(kernel, "backward", arguments, grid)
    keyless_rows = tiles.value or not (call.dense and call.band.reaches_every_query(rows, key_rows))
    if spec.cleared or crowd or (dq_total is None and keyless_rows):
        job.launch(spec, "finish", arguments, Grid(ceil_div(32 * heads * warp_tiles, HELPER_THREADS)))
    if call.indexed:
        job.check_indices(spec, arguments, early=True)
    if parts > 1:
        gradients.sum_parts(job, spec, parts, of_keys, d_k, d_v)
        if dk_total and dv_total:
            job.after += Add(dk_total.name, d_k.name), Add(dv_total.name, d_v.name)
            d_k, d_v = dk_total, dv_total
    return gradients.finish(job, d_q, d_k, d_v, given)


def _choose(job: Job, streamed: int | None, adds: bool) -> BackwardSpec:
    """The kernel for a call. They differ in how shares of dQ are summed, and each would be right for any lengths."""
    call, traits = job.call, (job.bf16, job.d, job.dv, job.hooks, streamed, job.call.dropout_p != 0, adds)
    spec = specs.backward_spec(*traits)
    if call.selection is not None and (call.query_block % spec.bm or call.key_block % spec.bn):
        return specs.with_small_tiles(spec)
    if job.hooks and job.hooks.mask:
        return dataclasses.replace(spec, mapped=not job.needs_no_map())
    queries, keys = mean_lengths(call)
    seen = call.band.middle_keys(queries, keys)
    if not call.deterministic:
        return specs.backward_spec(*traits, cleared=specs.clears_dq(spec, seen))
    triangular = call.dense and call.band.upper == 0 and call.band.lower <= -keys and 4 * seen <= 3 * keys
    tiles = call.batch * call.q.shape[2] * ceil_div(keys, spec.bn)
    return specs.backward_spec(*traits, mirrored=specs.mirrors(triangular, call.group, tiles, job.multiprocessors))


def _divide(job: Job, spec: BackwardSpec) -> Division:
    call, crowd = job.call, specs.crowd(spec.bn)
    queries, keys = mean_lengths(call)
    key_tiles = max(ceil_div(call.k.shape[0] * call.k.shape[1], spec.bn), call.batch)
    # Under a causal band the longest tiles are twice the mean, so it takes twice as many to end together.
    uneven = 4 * call.band.middle_keys(queries, keys) <= 3 * min(keys, call.band.width)
    fan, cuts = gradients.divide(job, spec, key_tiles, job.multiprocessors, ceil_div(key_tiles, 1 + uneven))
    if call.deterministic or spec.cleared or min(keys, call.band.width) <= (crowd - 1) * spec.bn:
        crowd = 0
    return Division(key_tiles, fan, cuts, call.group // fan * cuts, crowd)
