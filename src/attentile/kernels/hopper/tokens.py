"""Plans a Selection of single tokens over latent keys, as in DeepSeek's sparse attention.

To the decode kernel each query is a sequence, and each key a page of one slot. So it gathers a query's keys once for
all its heads. A query loses its position on the way, which rules out functions and dropout.
"""

import dataclasses

from attentile.core.array import Array
from attentile.core.band import OPEN
from attentile.core.layout import WHOLE, Spans
from attentile.core.plan import Plan
from attentile.kernels.cuda import gradients, selection
from attentile.kernels.cuda.job import Grid, Value, ceil_div, exponent_terms, target
from attentile.kernels.cuda.spec import HELPER_THREADS
from attentile.kernels.hopper import decode, specs
from attentile.kernels.hopper.job import Job, ragged, readable_in_place


class _Tokens(Job):
    """Its index arrays are our own, and it reads the queries where the call has them."""

    def common(self, key_rows: Value = None) -> dict[str, Value]:
        return super().common(key_rows) | {"report": None}


def plan(job: Job) -> Plan:
    call, (entries, rows, heads, dim) = job.call, job.call.q.shape
    out, lse, stats = job.new_results()
    assert out is not None and lse is not None
    keys = job.k if readable_in_place(call.k) else job.copy(job.k)
    results, (pitch, step) = job.results(out, lse, stats), ragged(keys.array)
    chosen, counts, owners = selection.find_rows(job, pitch)

    k = keys.array
    slots = (k.shape[0] - 1) * pitch + k.shape[1]
    k = k._replace(shape=(slots, 1, *k.shape[2:]), strides=(step // k.itemsize, 0, *k.strides[2:]))
    q, v = Array.new(call.q.dtype, entries * rows, 1, heads, dim), k._replace(shape=(*k.shape[:3], job.dv))
    layout: dict[str, Value] = {"queries": WHOLE, "keys": Spans(lengths=counts.array), "page_table": chosen.array}
    tokens = _Tokens(dataclasses.replace(call, q=q, k=k, v=v, band=OPEN, selection=None, **layout), job.gpu)
    tokens.q, tokens.k = job.readable(job.q), keys._replace(array=k)
    decode.add(tokens, results, 1, 1, None, {"rows": rows, "owners": owners.address()})
    job.include(tokens, {"page_table": chosen.name, "keys.lengths": counts.name, "scratch": "scratch"})
    selection.check(job, results, layout_too=True)
    return job.finish(job.cropped(out, job.given.v.shape[3]), lse)


def plan_backward(job: Job) -> Plan:
    """For values that are `tied` to the keys."""
    call, given = job.call, gradients.inputs(job)
    (entries, rows, heads, _), (key_entries, key_rows, kv_heads, _) = call.q.shape, call.k.shape
    spec, query_rows = specs.token_backward_spec(job.bf16, call.deterministic), entries * rows * heads
    k = job.k if call.k.contiguous and call.k.aligned else job.copy(job.k)
    chosen, counts, _ = selection.find_rows(job, key_rows)
    d_q, d_k = (job.buffer(f"d{name}", call.result_type, *getattr(call, name).shape) for name in "qk")
    d_v = job.buffer("dv", call.result_type, *call.v.shape, fill=0.0)
    sums = job.buffer("sums", gradients.sums_type(job), key_entries * key_rows * kv_heads, spec.d, fill=0.0)
    value = {
        **{"q": job.strided(job.q), "k": k.address(), "layout": job.common()["layout"]},
        **{"out_rows": job.strided(given.out), "d_out_rows": job.strided(given.d_out), **given.by_row},
        **{"chosen": chosen.address(), "counts": counts.address(), "room": chosen.array.shape[1]},
        **{"delta": job.buffer("delta", "float32", query_rows).address(), "query_rows": query_rows},
        **{"dq": target(d_q), "dk": target(d_k), "dv": target(d_v), "sums": sums.address()},
        **{"key_rows": sums.array.shape[0], "exactness": None, **exponent_terms(call)},
    }
    arguments, tiles = job.pack(spec, value), entries * rows * kv_heads * ceil_div(call.group, 64)
    job.launch(spec, "prepare", arguments, Grid(ceil_div(8 * query_rows, HELPER_THREADS)))  # 8 threads to a row
    gradients.add_by_atomics(job, spec, value, Grid(tiles, 256, spec.shared_bytes))
    job.launch(spec, "finish", arguments, Grid(ceil_div(sums.array.size // 4, HELPER_THREADS)))
    return gradients.finish(job, d_q, d_k, d_v, given)
