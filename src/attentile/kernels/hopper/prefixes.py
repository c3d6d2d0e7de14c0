"""Plans the pass over the prefixes that sequences share, to which the decode kernel adds the rest. See prefixes.cu."""

import dataclasses

from attentile.core.array import Array
from attentile.core.band import OPEN
from attentile.core.layout import Spans
from attentile.core.plan import Arguments
from attentile.kernels.cuda.job import Grid, Value, byte_strides, ceil_div, target
from attentile.kernels.cuda.spec import HELPER_THREADS, Spec
from attentile.kernels.hopper import forward, specs
from attentile.kernels.hopper.job import Job


class _Prefixes(Job):
    """Its index arrays are our own, and nothing reads the rows that it leaves unused."""

    def common(self, key_rows: Value = None) -> dict[str, Value]:
        return super().common(key_rows) | {"report": None}

    def check_indices(self, spec: Spec, arguments: Arguments, early: bool) -> None:
        pass


def add(job: Job, few: int) -> Value:
    """The decode kernel's `Earlier`, or None where the call has no pass over prefixes."""
    call, q = job.call, _queries_in_a_row(job)
    if q is None or not _can_share(job):
        return None
    names = "common", "offsets", "query_lengths", "key_lengths", "skipped", "any"
    arrays = {x: job.buffer(f"prefix {x}", "int32", call.batch + (x in names[:2])) for x in names}
    spec = specs.PREFIXES
    given = {"layout": job.common()["layout"], "table": job.page_table(), "few": few}
    arguments = job.pack(spec, given | {name: x.address() for name, x in arrays.items()})
    job.launch(spec, "compare", arguments, Grid(ceil_div(32 * (call.batch + 1), HELPER_THREADS), early=True))
    job.launch(spec, "group", arguments, Grid(1, 32, early=True))

    layout = {
        "queries": Spans(arrays["offsets"].array, None, arrays["query_lengths"].array),
        "keys": Spans(lengths=arrays["key_lengths"].array),
    }
    groups = _Prefixes(dataclasses.replace(call, q=q, band=OPEN, sinks=None, **layout), job.gpu)  # type: ignore[arg-type]
    out = job.buffer("prefix out", "float32", *groups.call.out_shape)
    stats = job.buffer("prefix stats", "float32", *groups.call.lse_shape, 2)
    results = {"out": target(out), "lse": None, "stats": stats.address()}
    forward.add(groups, results, 0, any_work=arrays["any"].address())
    indices = {"queries.offsets": "offsets", "queries.lengths": "query_lengths", "keys.lengths": "key_lengths"}
    job.include(groups, {old: f"prefix {new}" for old, new in (indices | {x: x for x in groups.before}).items()})
    return {"skipped": arrays["skipped"].address(), "results": results}


def _can_share(job: Job) -> bool:
    """Whether a prefix is the same work for every query, and the forward kernel is fast on these pages."""
    call = job.call
    if not call.shared_prefixes or call.page_table is None or call.batch == 1 or call.deterministic:
        return False
    alike = job.hooks is None and not call.dropout_p and call.band.lower <= -call.key_rows
    alike &= call.queries[1:] == (None,) * 3 and 1e-30 < call.scale < 1e30
    return alike and call.k.dtype == call.q.dtype and call.k.shape[1] % 16 == 0 and not specs.is_wide(job.d, job.dv)


def _queries_in_a_row(job: Job) -> Array | None:
    """Those of all sequences as one entry, if they lie so that the forward can read them in place."""
    q = job.call.q
    entries, rows, heads, dim = q.shape
    step = q.strides[1] if rows > 1 else q.strides[0]
    if job.padded or not byte_strides(q) or not 0 < step < 1 << 32 or (entries > 1 and q.strides[0] != rows * step):
        return None
    return q._replace(shape=(1, entries * rows, heads, dim), strides=(entries * rows * step, step, *q.strides[2:]))
