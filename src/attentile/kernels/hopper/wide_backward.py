"""Plans the backward of head dims over 256: a kernel that prepares, one for dQ, and one for dK and dV."""

from attentile.core.plan import Arguments, Plan
from attentile.kernels.cuda import gradients
from attentile.kernels.cuda.job import Grid, ceil_div, exponent_terms, mean_lengths, target
from attentile.kernels.cuda.spec import HELPER_THREADS
from attentile.kernels.cuda.tile_map import TileMap
from attentile.kernels.hopper import specs
from attentile.kernels.hopper.job import Job


def plan(job: Job) -> Plan:
    call, given = job.call, gradients.inputs(job)
    (entries, rows, heads, d), (key_entries, key_rows, kv_heads, dv) = call.q.shape, call.v.shape
    of_queries, of_keys = specs.wide_backward_specs(job.bf16, job.hooks, call.dropout_p != 0)
    query_tiles, key_tiles = (call.batch * ceil_div(x or 1, of_keys.outer_rows) for x in mean_lengths(call))
    fan, cuts = gradients.divide(job, of_keys, 2 * key_tiles, job.multiprocessors)
    parts, query_rows = call.group // fan * cuts, entries * rows * heads
    part_rows = key_entries * key_rows * kv_heads * parts * (parts > 1)
    counters, delta, dk_parts, dv_parts = job.scratch(2, query_rows, part_rows * d, part_rows * dv)
    d_q, d_k, d_v = (job.buffer(f"d{name}", call.result_type, *getattr(call, name).shape) for name in "qkv")
    key_targets = gradients.key_targets(d_k, d_v, parts, dk_parts, dv_parts)

    def arguments_of(spec: specs.WideBackwardSpec, tile_heads: int, fan: int, cuts: int) -> Arguments:
        tiles, boxes = TileMap(job, spec), (spec.outer_rows, spec.inner_rows)
        query_box, key_box = boxes[::-1] if spec.keys_outer else boxes
        order = {"heads": tile_heads, "section": job.multiprocessors, "tail": 2 * job.multiprocessors, "few": 0}
        arguments = job.pack(
            spec,
            {
                **job.common(),
                "q": job.source(job.q, call.queries, query_box),
                "k": job.source(job.k, call.keys, key_box),
                "v": job.source(job.v, call.keys, key_box),
                "d_out": job.source(given.d_out, call.queries, query_box),
                **{"plan": {"counters": counters, **order}, "dq": target(d_q), **key_targets, "fan": fan, "cuts": cuts},
                **{"out_rows": job.strided(given.out), "d_out_rows": job.strided(given.d_out), **given.by_row},
                **{"delta": delta, "query_rows": query_rows, "map": tiles.value},
                **exponent_terms(call),
            },
        )
        tiles.build(arguments)
        return arguments

    def grid(tiles: int) -> Grid:
        return Grid(min(tiles, job.multiprocessors), 384, specs.SHARED_BYTES)

    first, second = arguments_of(of_queries, heads, 1, 1), arguments_of(of_keys, kv_heads * parts, fan, cuts)
    job.launch(of_queries, "prepare", first, Grid(ceil_div(8 * query_rows, HELPER_THREADS)))  # 8 threads to a row
    job.launch(of_queries, of_queries.kernel, first, grid(query_tiles * heads))
    job.launch(of_keys, of_keys.kernel, second, grid(2 * key_tiles * kv_heads * parts))
    if call.indexed:
        job.check_indices(of_keys, second, early=False)
    if parts > 1:
        gradients.sum_parts(job, of_keys, parts, key_targets, d_k, d_v)
    return gradients.finish(job, d_q, d_k, d_v, given)
