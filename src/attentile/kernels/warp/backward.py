"""Plans the backward: one kernel where each sequence's keys are one tile, and otherwise one before it and one after."""

from attentile.core.plan import Plan
from attentile.kernels.cuda import gradients
from attentile.kernels.cuda.job import Grid, ceil_div, exponent_terms, mean_lengths, target
from attentile.kernels.cuda.spec import HELPER_THREADS
from attentile.kernels.cuda.tile_map import TileMap
from attentile.kernels.warp import tiles
from attentile.kernels.warp.job import Job, divisor, numbering

_COPIES_BYTES = 256 << 20  # up to which an ordered sum of dQ may have more than the few copies that it always may


def plan(job: Job) -> Plan:
    call, spec, given = job.call, tiles.backward(job), gradients.inputs(job)
    (entries, rows, heads, _), (key_entries, key_rows, kv_heads, _) = call.q.shape, call.k.shape
    shared_bytes = spec.shared_bytes + spec.sums_bytes(rows)
    resident = job.multiprocessors * tiles.resident_blocks(spec, job.card, shared_bytes)
    key_tiles = call.batch * ceil_div(mean_lengths(call)[1] or 1, spec.bn)
    blocks = call.batch if spec.ordered else key_tiles
    fan, cuts = (1, 1) if spec.sums else gradients.divide(job, spec, key_tiles, resident, blocks)
    parts, warp_tiles = call.group // fan * cuts, call.queries.slots(rows, call.batch, 16)

    copies = repeats = 1
    if spec.ordered:
        most = max(_COPIES_BYTES // (64 * heads * warp_tiles * spec.d), 4)
        copies = min(ceil_div(2 * resident, call.batch * kv_heads * parts), ceil_div(key_rows, spec.bn), most)
        order, blocks = numbering(call.batch, kv_heads * parts, copies, 1)
    elif spec.sums:
        repeats = ceil_div(key_tiles * heads, resident)
        order, blocks = numbering(ceil_div(call.batch, repeats), heads, ceil_div(key_rows, spec.bn), heads)
    else:
        section = tiles.section(call, max(resident // fan, 1))
        order, blocks = job.number(call.keys, key_rows, spec.bn, kv_heads * parts, section)
    helpers, helper_warps = job.number(call.queries, rows, 16, heads)

    d_q, d_k, d_v = (job.buffer(f"d{name}", call.result_type, *getattr(call, name).shape) for name in "qkv")
    part_rows = key_entries * key_rows * kv_heads * parts * (parts > 1)
    sums = () if spec.whole else (copies * heads * warp_tiles * 16 * spec.d, 4 * entries * heads * rows)
    dk_parts, dv_parts, *rest = job.scratch(part_rows * job.d, part_rows * job.dv, *sums)
    dq_sum, terms = rest or (None, None)
    of_keys, tile_map = gradients.key_targets(d_k, d_v, parts, dk_parts, dv_parts), TileMap(job, spec)
    inputs = {"q": job.q, "k": job.k, "v": job.v, "out": given.out, "d_out": given.d_out}
    arguments = job.pack(
        spec,
        {
            **job.common(),
            **{name: job.strided(x) for name, x in inputs.items()},
            **{"tiles": order, "warp_tiles": helpers, "dq": target(d_q), **of_keys},
            **{"fan": fan, "cuts": cuts, "sharers": divisor(call.group // fan), "repeats": repeats},
            **{"dq_sum": {"data": dq_sum, "warp_tiles": warp_tiles, "copies": copies}, "terms": terms, **given.by_row},
            **exponent_terms(call),
            "map": tile_map.value,
        },
    )
    helper_grid = Grid(ceil_div(32 * helper_warps, HELPER_THREADS))
    tile_map.build(arguments)
    if not spec.whole:
        job.launch(spec, "prepare", arguments, helper_grid)
    job.launch(spec, "backward", arguments, Grid(blocks, spec.threads, shared_bytes))
    if not spec.whole:
        job.launch(spec, "finish", arguments, helper_grid)
    if call.indexed:
        job.check_indices(spec, arguments, early=False)
    if parts > 1:
        gradients.sum_parts(job, spec, parts, of_keys, d_k, d_v)
    return gradients.finish(job, d_q, d_k, d_v, given)
