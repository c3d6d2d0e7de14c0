"""Plans the forward kernel, and the one that merges the keys that it divided."""

import dataclasses
import math

from attentile.core.layout import WHOLE
from attentile.core.plan import Address, address
from attentile.kernels.cuda import cuts
from attentile.kernels.cuda.job import Grid, Value, ceil_div, mean_lengths
from attentile.kernels.cuda.spec import HELPER_THREADS
from attentile.kernels.cuda.tile_map import TileMap
from attentile.kernels.hopper import filling, quantize, specs
from attentile.kernels.hopper.filling import Filling
from attentile.kernels.hopper.job import Job


def add(job: Job, results: Value, few: int, merges: bool = False, any_work: Address | None = None) -> None:
    """Fills in the results of the sequences with more than `few` queries. With `merges`, it joins those that are there.

    Unless `few` leaves that to the decode kernels, it also checks the index arrays. `any_work` is a flag for a pass
    that often has none. Its thread blocks take tiles in a fixed order, which spares a graph the clearing of a counter.
    """
    call, k, v = job.call, job.k, job.v
    entries, rows, heads, _ = call.q.shape
    if job.fp8:
        fill, bias = filling.cost(job, specs.fp8_spec(job.bf16, job.d, job.dv, job.hooks, call.dropout_p != 0), 1), None
        q, k, v, scales = quantize.operands(job)
        scale = call.scale * (1 if call.changes_scores else math.log2(math.e))
    else:
        streamed, bias = job.dense_bias()
        fill = _choose(job, streamed, merges)
        (q, scale), scales = job.scaled_queries(), quantize.NO_SCALES
    spec, most = fill.spec, filling.room_for_cuts(job, fill)
    piece = math.gcd(k.array.shape[1], spec.bn) if spec.paged else spec.bn
    queries_per_key = entries * rows * heads // math.prod(k.array.shape[:3])
    section = specs.forward_section(job.multiprocessors, queries_per_key, rows > spec.outer_rows or call.group > 1)
    row_tiles = entries * ceil_div(rows, spec.outer_rows) + (call.batch - 1) * (call.queries.offsets is not None)
    work = row_tiles * heads // spec.fan * spec.slices * most  # at most
    resident, shared_bytes = job.residency(spec)
    order = {"heads": heads // spec.fan, "section": section, "tail": 2 * job.multiprocessors, "few": few}
    cutting, tiles = _cutting(job, fill, any_work) if most > 1 else None, TileMap(job, spec)
    arguments = job.pack(
        spec,
        {
            **job.common(),
            "q": job.source(q, call.queries, 64 // spec.fan, spec.fan),
            "k": job.source(k, call.keys, piece),
            "v": job.source(v, WHOLE, spec.dv) if job.fp8 else job.source(v, call.keys, piece),
            "bias": bias and job.source(bias, call.queries, spec.outer_rows),
            "plan": {"counters": Address("counters") if work > resident and not any_work else None, **order},
            **{"cutting": cutting, "cuts": cuts.value(job, most), "results": results},
            **{"sinks": address("sinks", call.sinks), "scale": scale, "map": tiles.value},
            **{"piece": piece, "table": job.page_table(), **scales},
        },
    )
    tiles.build(arguments)
    grid = Grid(min(work, resident), 128 * (spec.groups + 1), shared_bytes, early=True)
    job.launch(spec, spec.kernel, arguments, grid)
    if few == 0 and call.indexed:
        job.check_indices(spec, arguments, early=True)
    if cutting:
        warps = call.queries.slots(rows, call.batch, 1) * cutting["warps"]
        job.launch(spec, "merge", arguments, Grid(ceil_div(32 * warps, HELPER_THREADS), early=True))


def _choose(job: Job, streamed: int | None, merges: bool) -> Filling:
    call, (queries, keys) = job.call, mean_lengths(job.call)
    traits = job.hooks, streamed, call.dropout_p != 0, call.page_table is not None, merges
    short, long = (specs.forward_spec(job.bf16, job.d, job.dv, x, *traits) for x in (False, True))
    if job.needs_no_map():
        short = dataclasses.replace(short, mapped=False)
    if call.selection is not None:  # a cut could end in a block that nobody chose, and would read it
        return filling.cost(job, specs.for_selection(short, call.query_block, call.key_block), 1)
    if specs.is_long(queries, call.indexed):
        if long.groups == 4 and call.dense and not merges:
            three = specs.with_three_groups(short, keys <= 160 and call.band.upper >= queries)
            long = min(long, three, key=lambda x: filling.cost(job, x, 1).steps)
        return filling.choose(job, long, short)
    pairs = long.groups == 4 and call.dense and keys <= 128 and not merges
    return filling.choose(job, specs.paired(short) if pairs else short, short)


def _cutting(job: Job, fill: Filling, any_work: Address | None) -> Value:
    call, spec, pieces = job.call, fill.spec, fill.tiles * fill.cuts
    if call.page_table is not None:  # whose table may be far wider than its sequences are long
        pieces = max(pieces if fill.cuts > 1 else min(pieces, 2 * job.multiprocessors), job.multiprocessors)
    heads, queries = call.q.shape[2], call.queries.slots(call.q.shape[1], call.batch, 1)
    return {
        "counts": job.buffer("counts", "int32", call.batch).address(),
        "any": any_work,
        "quota": pieces / (heads // spec.fan * spec.slices),
        **{"reach": filling.reach(job, spec), "least": filling.least_blocks(spec)},
        "warps": min(ceil_div(32 * job.multiprocessors, queries), heads * ceil_div(job.dv, 128)),  # to fill the card
    }
