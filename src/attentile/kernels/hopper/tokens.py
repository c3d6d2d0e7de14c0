"""Plans a Selection of single tokens over latent keys, as in DeepSeek's sparse attention.

To the decode kernel each query is a sequence, and each key a page of one slot. So it gathers a query's keys once for
all its heads. A query loses its position on the way, which rules out functions and dropout.
"""

import dataclasses

from attentile.core.array import Array
from attentile.core.band import OPEN
from attentile.core.layout import WHOLE, Spans
from attentile.core.plan import Plan
from attentile.kernels.cuda import selection
from attentile.kernels.cuda.job import Value
from attentile.kernels.hopper import decode
from attentile.kernels.hopper.job import Job, ragged


class _Tokens(Job):
    """Its index arrays are our own, and it reads the queries where the call has them."""

    def common(self, key_rows: Value = None) -> dict[str, Value]:
        return super().common(key_rows) | {"report": None}


def plan(job: Job) -> Plan:
    call, (entries, rows, heads, dim) = job.call, job.call.q.shape
    out, lse, stats = job.new_results()
    assert out is not None and lse is not None
    results, (pitch, step) = job.results(out, lse, stats), ragged(call.k)
    chosen, counts, owners = selection.find_rows(job, pitch)

    slots = (call.k.shape[0] - 1) * pitch + call.k.shape[1]
    k = call.k._replace(shape=(slots, 1, *call.k.shape[2:]), strides=(step // call.k.itemsize, 0, *call.k.strides[2:]))
    v, q = k._replace(shape=(*k.shape[:3], call.v.shape[3])), job.readable(job.q)
    layout: dict[str, Value] = {"queries": WHOLE, "keys": Spans(lengths=counts.array), "page_table": chosen.array}
    paged = dataclasses.replace(
        call, q=Array.new(call.q.dtype, entries * rows, 1, heads, dim), k=k, v=v, band=OPEN, selection=None, **layout
    )
    tokens = _Tokens(paged, job.gpu)
    tokens.q = q
    decode.add(tokens, results, 1, 1, None, {"rows": rows, "owners": owners.address()})
    job.include(tokens, {"page_table": chosen.name, "keys.lengths": counts.name, "scratch": "scratch"})
    selection.check(job, results, layout_too=True)
    return job.finish(job.cropped(out, job.given.v.shape[3]), lse)
