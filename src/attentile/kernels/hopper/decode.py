"""Plans the kernel for few queries, and the one that merges the sequences that it split."""

from attentile.core.array import Array
from attentile.core.plan import Size, Stretch, address
from attentile.kernels.cuda import source
from attentile.kernels.cuda.job import Grid, Value, ceil_div
from attentile.kernels.cuda.spec import HELPER_THREADS, MAX_ROWS
from attentile.kernels.hopper import specs
from attentile.kernels.hopper.job import Job


def add(job: Job, results: Value, few: int, fewest_keys: int, earlier: Value, tokens: Value = None) -> Stretch | None:
    """Fills in the results of the sequences with at most `few` queries.

    It also checks the index arrays, of all sequences, so it must follow the forward kernel. `earlier` is what
    `prefixes.add` gave, and `tokens` is the struct of that name.
    """
    call = job.call
    rows, kv_heads, split = call.q.shape[1], call.k.shape[2], not call.deterministic
    traits = call.k.itemsize == 1, job.hooks, call.dropout_p != 0, earlier is not None, tokens is not None
    spec = specs.decode_spec(job.bf16, job.d, job.dv, *traits)
    usual_rows = call.group * (rows if call.queries.offsets is None else 1)
    resident, shared_bytes = job.residency(spec)
    team, teams = specs.decode_teams(kv_heads * ceil_div(usual_rows, 64), call.batch, resident)
    blocks = team * teams

    # The scratch: a Cut for each block, two slots each of partial outputs and of their progress, and fault flags.
    packed_rows = min(rows * call.group, 64) if split else 0
    partial = source.declarations(spec)["Cut"].size * blocks
    progress = partial + 2 * blocks * packed_rows * job.dv * 4
    faulty = progress + 2 * blocks * packed_rows * 8
    scratch = job.buffer("scratch", "uint8", faulty + 4 * blocks)

    q, k = job.readable(job.q), job.strided(job.k)
    v = k if spec.latent else job.strided(job.v)
    stretch = job.stretch(range(fewest_keys, MAX_ROWS), k, v)
    division: Value = {
        "few": few,
        "team_bits": team.bit_length() - 1,
        "teams": teams,
        "key_heads": kv_heads,
        "split": split,
    }
    division["tokens"] = tokens
    arguments = job.pack(
        spec,
        {
            **job.common(stretch and Size(0, call.key_rows)),
            **{"q": job.strided(q), "k": k, "v": v, "dim": job.d},
            **{"table": job.page_table(), "table_lines": _lines(call.page_table), "query_lines": _lines(q.array)},
            **{"k_scales": job.scales("k_scale"), "v_scales": job.scales("v_scale"), "scale": call.scale},
            **{"division": division, "blocks": blocks, "results": results, "sinks": address("sinks", call.sinks)},
            "earlier": earlier,
            "partial": {
                "data": scratch.address(partial),
                "rows": packed_rows,
                "heads": 1,
                "dim": job.dv,
                "item_bytes": 4,
            },
            **{"cuts": scratch.address(), "progress": scratch.address(progress), "faulty": scratch.address(faulty)},
        },
    )
    threads = 384 if spec.latent or (spec.fp8 and spec.blocks == 1) else 256
    job.launch(spec, "decode", arguments, Grid(blocks, threads, shared_bytes, early=True))
    if split or call.indexed:
        warps = max(blocks * packed_rows * ceil_div(spec.dv, 128), 1)
        job.launch(spec, "merge", arguments, Grid(ceil_div(32 * warps, HELPER_THREADS), early=True))
    return stretch


def _lines(x: Array | None) -> int:
    """How many of its cache lines to prefetch."""
    return min(ceil_div(x.size * x.itemsize, 128), 1 << 20) if x is not None and x.contiguous else 0
