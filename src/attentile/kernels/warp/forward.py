"""Plans the forward kernel, and the one that merges the keys that it divided."""

from attentile.core.plan import Plan, Size, address
from attentile.kernels.cuda import cuts as cut_scratch
from attentile.kernels.cuda import selection
from attentile.kernels.cuda.job import Grid, ceil_div, mean_lengths
from attentile.kernels.cuda.spec import HELPER_THREADS
from attentile.kernels.cuda.tile_map import TileMap
from attentile.kernels.warp import listed, tiles
from attentile.kernels.warp.job import Job, divisor
from attentile.kernels.warp.specs import ForwardSpec

_LEAST_CUT = 256  # keys, as in the kernel


def plan(job: Job) -> Plan:
    call = job.call
    (_, rows, heads, _), choice = call.q.shape, tiles.forward(job)
    spec = choice.spec
    if spec.listed:
        tiling = listed.tiling(job, choice.rows)
        fan, height, _ = tiling
    else:
        fan = max(x for x in range(1, choice.rows + 1) if call.group % x == 0) if spec.few else 1
        height = choice.rows // fan
    tile_heads = heads // fan
    resident = job.multiprocessors * tiles.resident_blocks(spec, job.card, choice.shared_bytes)
    cuts = _cuts(job, spec, call.batch * ceil_div(mean_lengths(call)[0] or 1, height) * tile_heads, resident)
    if spec.listed:
        numbering, blocks = listed.number(job, tiling, tile_heads * cuts)
    else:
        numbering, blocks = job.number(call.queries, rows, height, tile_heads * cuts, tiles.section(call, resident))
    merged, merged_rows = job.number(call.queries, rows, 1, heads)

    out, lse, stats = job.new_results()
    assert out is not None and lse is not None
    (q, scale), k, v = job.scaled_queries(), job.strided(job.k), job.strided(job.v)
    stretch = job.stretch(tiles.alike(call.key_rows), k, v) if spec.few and not spec.listed else None
    tile_map = TileMap(job, spec)
    arguments = job.pack(
        spec,
        {
            **job.common(stretch and Size(0, call.key_rows)),
            **{"q": job.strided(q), "k": k, "v": v, "scale": scale, "map": tile_map.value},
            **{"tiles": numbering, "sharers": divisor(call.group // fan)},
            **{"packing": {"fan": divisor(fan), "height": height}, "tile_heads": divisor(tile_heads)},
            **{"held_keys": choice.held_keys, "lists": listed.lists(job, tiling) if spec.listed else None},
            **{"cuts": cut_scratch.value(job, cuts), "rows": merged},
            **{"table": job.page_table(), "page_slots": divisor(call.k.shape[1]) if spec.paged else None},
            **{"k_scales": job.scales("k_scale"), "v_scales": job.scales("v_scale")},
            **{"results": job.results(out, lse, stats), "sinks": address("sinks", call.sinks)},
        },
    )
    tile_map.build(arguments)
    job.launch(spec, spec.kernel, arguments, Grid(blocks, 32 * choice.warps, choice.shared_bytes))
    if cuts > 1:
        job.launch(spec, "merge", arguments, Grid(ceil_div(32 * merged_rows * ceil_div(spec.dv, 32), HELPER_THREADS)))
    if spec.listed:
        selection.check(job, job.results(out, lse, stats))
    if call.indexed:
        job.check_indices(spec, arguments, early=False)
    return job.finish(job.cropped(out, job.given.v.shape[3]), lse, stretch=stretch, optional=(lse.name,))


def _cuts(job: Job, spec: ForwardSpec, count: int, resident: int) -> int:
    """Among how many blocks to divide the keys of each of `count` tiles, if the card holds `resident` at once."""
    call = job.call
    if not spec.few or call.deterministic:
        return 1
    # Lengths that only the device knows may differ widely, and then the longest sequence sets the time.
    wanted = resident // count if call.keys.whole else max(resident // count, 16 * resident // (count + resident))
    keys = min(tiles.alike(call.key_rows).stop, call.band.width + 1)
    if call.selection is not None:
        keys = min(keys, call.selection.shape[3] * call.key_block)
    return max(min(wanted, keys // _LEAST_CUT, cut_scratch.room(job)), 1)
