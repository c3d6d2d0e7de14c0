"""Plans a Selection of single tokens over latent keys, as in DeepSeek's sparse attention.

A query's keys are gathered once for 64 of its heads, and lose their positions on the way, which rules out functions and
dropout.
"""

import dataclasses

from attentile.core.array import FP8, Array
from attentile.core.band import OPEN
from attentile.core.call import Call
from attentile.core.layout import WHOLE, Spans
from attentile.core.plan import Operand, Plan, address
from attentile.kernels.cuda import gradients, selection
from attentile.kernels.cuda.job import Grid, Value, ceil_div, exponent_terms, folded, target, unit
from attentile.kernels.cuda.spec import HELPER_THREADS
from attentile.kernels.hopper import decode, specs
from attentile.kernels.hopper.job import Job, ragged, readable_in_place


class _Tokens(Job):
    """Its index arrays are our own, and it reads the queries where the call has them."""

    def common(self, key_rows: Value = None) -> dict[str, Value]:
        return super().common(key_rows) | {"report": None}


def plan(job: Job) -> Plan:
    out, lse, stats = job.new_results()
    assert out is not None and lse is not None
    keys = job.k if readable_in_place(job.call.k) else job.copy(job.k)
    k, results, (pitch, step) = keys.array, job.results(out, lse, stats), ragged(keys.array)
    lists = selection.find_rows(job, pitch)
    slots = (k.shape[0] - 1) * pitch + k.shape[1]
    k = k._replace(shape=(slots, 1, *k.shape[2:]), strides=(step // k.itemsize, 0, *k.strides[2:]))
    cut = specs.cuts_tokens(_tiles(job.call), lists.chosen.array.shape[1], job.multiprocessors)
    add = _add_decode if k.dtype == FP8 or (cut and not job.call.deterministic) else _add_forward
    add(job, keys._replace(array=k), lists, results)
    selection.check(job, results, layout_too=True)
    return job.finish(job.cropped(out, job.given.v.shape[3]), lse)


def _add_forward(job: Job, keys: Operand, lists: selection.Rows, results: Value) -> None:
    """`keys` has an entry for each row."""
    call, spec = job.call, specs.token_forward_spec(job.bf16)
    value = {
        **{"q": job.strided(job.q), "k": job.strided(keys), "layout": job.common()["layout"], "lists": _struct(lists)},
        **{"results": results, "sinks": address("sinks", call.sinks), "unit": unit(call), "folded": folded(call)},
        **{"tiles": _tiles(call), "key_heads": call.k.shape[2], "dim": job.d},
    }
    grid = Grid(min(_tiles(call), job.multiprocessors), 512, spec.shared_bytes)
    job.launch(spec, "token_forward", job.pack(spec, value), grid)


def _add_decode(job: Job, keys: Operand, lists: selection.Rows, results: Value) -> None:
    """To the decode kernel each query is a sequence, and each key a page of one slot."""
    call, k, (entries, rows, heads, dim) = job.call, keys.array, job.call.q.shape
    q, v = Array.new(call.q.dtype, entries * rows, 1, heads, dim), k._replace(shape=(*k.shape[:3], job.dv))
    counts, chosen = Spans(lengths=lists.counts.array), lists.chosen.array
    layout: dict[str, Value] = {"queries": WHOLE, "keys": counts, "page_table": chosen}
    tokens = _Tokens(dataclasses.replace(call, q=q, k=k, v=v, band=OPEN, selection=None, **layout), job.gpu)
    tokens.q, tokens.k = job.readable(job.q), keys
    decode.add(tokens, results, 1, 1, None, {"rows": rows, "owners": lists.owners.address()})
    job.include(tokens, {"page_table": lists.chosen.name, "keys.lengths": lists.counts.name, "scratch": "scratch"})


def plan_backward(job: Job) -> Plan:
    """For values that are `tied` to the keys."""
    call, given = job.call, gradients.inputs(job)
    (entries, rows, heads, _), (key_entries, key_rows, kv_heads, _) = call.q.shape, call.k.shape
    spec, query_rows = specs.token_backward_spec(job.bf16, call.deterministic), entries * rows * heads
    k = job.k if call.k.contiguous and call.k.aligned else job.copy(job.k)
    lists = selection.find_rows(job, key_rows)
    d_q, d_k = (job.buffer(f"d{name}", call.result_type, *getattr(call, name).shape) for name in "qk")
    d_v = job.buffer("dv", call.result_type, *call.v.shape, fill=0.0)
    sums = job.buffer("sums", gradients.sums_type(job), key_entries * key_rows * kv_heads, spec.d, fill=0.0)
    value = {
        **{"q": job.strided(job.q), "k": k.address(), "layout": job.common()["layout"]},
        **{"out_rows": job.strided(given.out), "d_out_rows": job.strided(given.d_out), **given.by_row},
        **{"delta": job.buffer("delta", "float32", query_rows).address(), "query_rows": query_rows},
        **{"dq": target(d_q), "dk": target(d_k), "dv": target(d_v), "sums": sums.address()},
        **{"lists": _struct(lists), "key_rows": sums.array.shape[0], "exactness": None, **exponent_terms(call)},
    }
    arguments = job.pack(spec, value)
    job.launch(spec, "prepare", arguments, Grid(ceil_div(8 * query_rows, HELPER_THREADS)))  # 8 threads to a row
    gradients.add_by_atomics(job, spec, value, Grid(_tiles(call), 256, spec.shared_bytes))
    job.launch(spec, "finish", arguments, Grid(ceil_div(sums.array.size // 4, HELPER_THREADS)))
    return gradients.finish(job, d_q, d_k, d_v, given)


def _tiles(call: Call) -> int:
    return call.q.shape[0] * call.q.shape[1] * call.k.shape[2] * ceil_div(call.group, 64)


def _struct(lists: selection.Rows) -> Value:
    return {"chosen": lists.chosen.address(), "counts": lists.counts.address(), "room": lists.chosen.array.shape[1]}
