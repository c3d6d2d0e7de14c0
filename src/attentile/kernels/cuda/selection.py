"""Plans the kernels that read a Selection's own values: they prepare its lists, and check them. See selection.cu."""

from typing import NamedTuple

from attentile.core.array import Array
from attentile.core.call import Call
from attentile.core.plan import Address, Arguments, Operand
from attentile.kernels.cuda.job import REPORT, Grid, Job, Value, ceil_div
from attentile.kernels.cuda.spec import HELPER_THREADS, Spec

_MOST_MAPPED_KEYS = 1 << 20  # a tile map then takes at most 128 bytes for each row of q


class _SelectionSpec(Spec):
    kernel = "selection"


SPEC = _SelectionSpec(bf16=False, d=64, dv=64, bn=64)  # one module serves all types and sizes


class Rows(NamedTuple):
    """For each query: the rows of k that it keeps, how many they are, and its sequence."""

    chosen: Operand
    counts: Operand
    owners: Operand


def fills_tiles(call: Call) -> bool:
    """Whether each of Hopper's tiles is kept or dropped whole, so that a tile map can stand for the Selection."""
    width = max(call.q.shape[3], call.v.shape[3])
    side = 64 if width <= 128 else 128
    whole = call.query_block % side == 0 and call.key_block % side == 0
    return whole and width <= 256 and call.dense and call.key_rows <= _MOST_MAPPED_KEYS


def sort(job: Job) -> Operand:
    """`(entries, Hs, lists, at most K)`: each list's blocks in rising order, once each, and then -1."""
    prepared = job.buffer("sorted lists", "int32", *_shape(job.call), _room(job.call))
    _launch(job, "sort_blocks", _arguments(job, prepared))
    return prepared


def mark(job: Job) -> Value:
    """The struct `Chosen`."""
    call, (_, heads, lists) = job.call, _shape(job.call)
    words = ceil_div(call.key_rows, 32 * call.key_block)
    bits = job.buffer("chosen blocks", "int32", *_shape(call), words)
    _launch(job, "mark_blocks", _arguments(job, bits))
    sizes = {"heads": heads, "lists": lists, "words": words}
    return {"bits": bits.address(), **sizes, "query_block": call.query_block, "key_block": call.key_block}


def find_rows(job: Job, pitch: int) -> Rows:
    """For one list of single keys to each query. Rows count through all entries or pages, `pitch` to each."""
    queries = job.call.q.shape[0] * job.call.q.shape[1]
    rows = job.buffer("chosen rows", "int32", queries, max(_room(job.call), 1))
    counts, owners = (job.buffer(f"chosen {name}", "int32", queries) for name in ("counts", "owners"))
    arguments = _arguments(job, rows, pitch=pitch, counts=counts.address(), owners=owners.address())
    job.launch(SPEC, "find_rows", arguments, Grid(queries))
    return Rows(rows, counts, owners)


def check(job: Job, results: Value, layout_too: bool = False) -> None:
    """After a forward, and before the layout's check: a bad length can make good lists look bad.

    `layout_too` is for a forward that knew nothing of the call's own layout.
    """
    arguments = _arguments(job, None, results=results)
    if layout_too and not job.call.queries.whole:
        job.launch(SPEC, "clear_unused", arguments, Grid(job.multiprocessors, 32))
    _launch(job, "check_lists", arguments)
    if layout_too and job.call.indexed:
        job.check_indices(SPEC, arguments, early=False)


def _indices(call: Call) -> Array:
    assert call.selection is not None
    return call.selection


def _shape(call: Call) -> tuple[int, int, int]:
    """Each entry of q has lists of its own, since its band and its lengths are."""
    return call.q.shape[0], _indices(call).shape[1], _indices(call).shape[2]


def _room(call: Call) -> int:
    """The most blocks that a list can keep."""
    return min(_indices(call).shape[3], ceil_div(call.key_rows, call.key_block) + (call.keys.positions is not None))


def _arguments(job: Job, prepared: Operand | None, **members: Value) -> Arguments:
    call, x, (entries, heads, lists) = job.call, _indices(job.call), _shape(job.call)
    *strides, stride = (step * x.itemsize * (size > 1) for size, step in zip(x.shape, x.strides, strict=True))
    value = {
        **{"layout": job.common()["layout"], "table": job.page_table(), "report": REPORT},
        **{"indices": {"data": Address("selection"), "stride": stride, "item_bytes": x.itemsize}, "strides": strides},
        **{"heads": heads, "lists": lists, "count": entries * heads * lists, "length": x.shape[3]},
        **{"query_block": call.query_block, "key_block": call.key_block},
        **{"prepared": prepared and prepared.address(), "room": prepared and prepared.array.shape[-1]},
    }
    return job.pack(SPEC, value | dict.fromkeys(("pitch", "counts", "owners", "results")) | members)


def _launch(job: Job, function: str, arguments: Arguments) -> None:
    """With a warp to each list."""
    entries, heads, lists = _shape(job.call)
    job.launch(SPEC, function, arguments, Grid(ceil_div(32 * entries * heads * lists, HELPER_THREADS)))
