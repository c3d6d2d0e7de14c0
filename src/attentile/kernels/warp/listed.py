"""Plans what is special to a Selection: tiles whose rows share a list, and the backward over them. See lists.cuh."""

import math
from typing import Any, NamedTuple

from attentile.core.call import Call
from attentile.core.plan import Plan
from attentile.kernels.cuda import gradients, selection
from attentile.kernels.cuda.job import Grid, Value, ceil_div, exponent_terms, target
from attentile.kernels.warp.job import Job, divisor, numbering
from attentile.kernels.warp.specs import ChoosersSpec, ListedBackwardSpec
from attentile.variants import graph


class Tiling(NamedTuple):
    fan: int  # heads to a tile
    height: int  # and queries of each
    per_list: int  # tiles to a list, of those heads


def declines(call: Call) -> str | None:
    """A tile steps through all of a chosen block, even past the last key."""
    if call.selection is not None and call.key_block > 2 * call.key_rows + 4096:
        return f"it needs a key_block not far over the keys' length, and got {call.key_block}"
    return None


def warps(job: Job) -> list[int]:
    """To a thread block, from as many as the rows that share a list would fill."""
    rows = _sharing_heads(job) * _sharing_queries(job.call)
    return [x for x in (4, 2, 1) if x == 1 or rows > 8 * x]


def tiling(job: Job, rows: int) -> Tiling:
    """For tiles of this many rows."""
    heads, queries = _sharing_heads(job), _sharing_queries(job.call)
    fan = max(x for x in range(1, rows + 1) if heads % x == 0)
    height = min(rows // fan, queries)
    return Tiling(fan, height, ceil_div(queries, height))


def number(job: Job, tiles: Tiling, heads: int) -> tuple[Value, int]:
    """As `Job.number`. One head at a time is kindest to L2."""
    call = job.call
    assert call.selection is not None
    if call.queries.offsets is not None:
        return job.number(call.queries, call.q.shape[1], 1, heads)
    return numbering(call.batch, heads, call.selection.shape[2] * tiles.per_list, 1)


def lists(job: Job, tiles: Tiling) -> Value:
    """Sorts them, and gives the struct `Lists`."""
    call, prepared = job.call, selection.sort(job)
    _, heads, count, length = prepared.array.shape
    return {
        **{"data": prepared.address(), "heads": heads, "lists": count, "length": length},
        **{"sharers": divisor(call.q.shape[2] // heads), "query_block": _sharing_queries(call)},
        **{"tiles": divisor(tiles.per_list), "key_block": divisor(call.key_block)},
    }


def plan_backward(job: Job) -> Plan:
    call, given, choosers = job.call, gradients.inputs(job), _choosers(job)
    traits: dict[str, Any] = job.traits | {"exact": call.deterministic, "keys_apart": choosers is not None}
    sizes = [(x, bn) for x in warps(job) for bn in ((64, 32, 16) if x > 1 and job.width <= 64 else (32, 16))]
    specs = [ListedBackwardSpec(**traits, warps=x, bn=bn) for x, bn in sizes]
    spec = max(specs, key=lambda x: min(job.card.blocks_that_fit(x.shared_bytes), 2))
    tiles = tiling(job, spec.outer_rows)
    order, blocks = number(job, tiles, call.q.shape[2] // tiles.fan)
    d_q = job.buffer("dq", call.result_type, *call.q.shape)
    d_k, d_v = (job.buffer(f"d{name}", gradients.sums_type(job), *getattr(call, name).shape, fill=0.0) for name in "kv")
    inputs = {"q": job.q, "k": job.k, "v": job.v, "out": given.out, "d_out": given.d_out}
    value = {
        **job.common(),
        **{name: job.strided(x) for name, x in inputs.items()},
        **{"tiles": order, "sharers": divisor(call.group // tiles.fan), "lists": lists(job, tiles)},
        **{"packing": {"fan": divisor(tiles.fan), "height": tiles.height}, **given.by_row, **exponent_terms(call)},
        **{"dq": target(d_q), "dk": target(d_k), "dv": target(d_v), "choosers": choosers, "exactness": None},
    }
    gradients.add_by_atomics(job, spec, value, Grid(blocks, spec.threads, spec.shared_bytes))
    if choosers:
        _add_keys_apart(job, value)
    if call.indexed:
        job.check_indices(spec, job.pack(spec, value), early=False)
    d_k, d_v = (job.converted(x, call.result_type) for x in (d_k, d_v))
    return gradients.finish(job, d_q, d_k, d_v, given)


def _choosers(job: Job) -> Value:
    """The struct `Choosers`, or None unless dK and dV are to have a kernel that gathers queries.

    That adds to their sums far less often. Its bits must take no more memory than q does.
    """
    call = job.call
    assert call.selection is not None
    (entries, rows, heads, _), blocks = call.q.shape, ceil_div(call.key_rows, call.key_block)
    shape = entries, call.selection.shape[1], blocks, ceil_div(rows, 32)
    suits = job.plain and not job.fp32 and job.width <= 128 and not job.card.turing and not call.deterministic
    suits &= call.query_block == 1 and call.key_block % 64 == 0 and call.keys.positions is None
    if not suits or 2 * math.prod(shape) > call.q.size:
        return None
    bits, records = (
        job.buffer("choosers", "int32", *shape, fill=0),
        job.buffer("rows", "float32", entries, rows, heads, 4),
    )
    return {"bits": bits.address(), "rows": records.address(), "blocks": blocks, "words": shape[3]}


def _add_keys_apart(job: Job, first: Value) -> None:
    """`first` is the value of the arguments of the kernel for dQ."""
    call, warpgroups = job.call, job.card.warpgroups
    spec = ChoosersSpec(**job.traits, warpgroups=warpgroups, bm=64 if warpgroups else 32)
    fan = math.gcd(_sharing_heads(job), spec.bm)
    order, count = job.number(call.keys, call.key_rows, spec.bn, call.q.shape[2] // fan)
    names = "q", "k", "v", "d_out", "layout", "lists", "choosers", "dk", "dv", *exponent_terms(call)
    own = {"tiles": order, "tile_count": divisor(count), "fan": divisor(fan), "sharers": divisor(call.group // fan)}
    grid = Grid(count * ceil_div(call.q.shape[1], spec.stretch), spec.threads, spec.shared_bytes)
    job.launch(spec, spec.kernel, job.pack(spec, {name: first[name] for name in names} | own), grid)


def _sharing_heads(job: Job) -> int:
    """How many heads have the same list and the same keys, and may be in one tile."""
    call = job.call
    assert call.selection is not None
    # A warp sums what a whole step adds to one element of a captured array's gradient.
    offsets = [x.offset.varies for x in job.hooks.gradients] if job.hooks else []
    if any(x & graph.BY_HEAD and not x & graph.BY_ELEMENT for x in offsets):
        return 1
    return min(call.group, call.q.shape[2] // call.selection.shape[1])


def _sharing_queries(call: Call) -> int:
    return min(call.query_block, call.q.shape[1])
