"""What the planners of a backward share: its inputs, and how tiles divide the work on the same keys."""

from typing import NamedTuple

from attentile.core.array import Array
from attentile.core.plan import Address, Operand, Plan
from attentile.kernels.cuda.job import Grid, Job, Value, ceil_div, mean_lengths, target
from attentile.kernels.cuda.spec import HELPER_THREADS, Spec

_PARTS_BYTES = 256 << 20  # that partial results of dK and dV may always take


class Inputs(NamedTuple):
    out: Operand  # in v's type and width
    d_out: Operand
    by_row: dict[str, Value]  # the members "stats" and "d_lse"
    buffers: list[Operand]  # zeros, to which the gradients of captured arrays are added


def inputs(job: Job) -> Inputs:
    call = job.call
    assert call.out and call.d_out and call.stats
    dtype = "float64" if call.quantum else "float32"
    buffers = [job.buffer(f"gradient.{i}", dtype, *x, fill=0.0) for i, x in enumerate(call.gradient_shapes)]
    arrays = {"stats": call.stats, "d_lse": call.d_lse}
    by_row = {name: x and job.contiguous(Operand(name, x), "float32").address() for name, x in arrays.items()}
    return Inputs(_like_values(job, "out", call.out), _like_values(job, "d_out", call.d_out), by_row, buffers)


def finish(job: Job, d_q: Operand, d_k: Operand, d_v: Operand, given: Inputs) -> Plan:
    widths = (x.shape[3] for x in (job.given.q, job.given.k, job.given.v))
    sums = (job.converted(x, "float32") for x in given.buffers)
    return job.finish(*map(job.cropped, (d_q, d_k, d_v), widths), *sums)


def key_targets(d_k: Operand, d_v: Operand, parts: int, dk_parts: Address, dv_parts: Address) -> dict[str, Value]:
    """Where the main kernel writes. With several `parts` to a key head, that is fp32 scratch at these addresses."""
    targets = {"dk": target(d_k), "dv": target(d_v)}
    if parts > 1:
        for x, start in zip(targets.values(), (dk_parts, dv_parts), strict=True):
            x.update(data=start, heads=x["heads"] * parts, item_bytes=4)
    return targets


def sum_parts(job: Job, spec: Spec, parts: int, targets: dict[str, Value], d_k: Operand, d_v: Operand) -> None:
    value: dict[str, Value] = {"item_bytes": d_k.array.itemsize}
    for name, total in (("dk", d_k), ("dv", d_v)):
        sizes = {"vectors": total.array.size // 4, "count": parts, "width": total.array.shape[3] // 4}
        value[name] = {"data": targets[name]["data"], "total": total.address(), **sizes}
    blocks = 2 * ceil_div(max(d_k.array.size, d_v.array.size) // 4, HELPER_THREADS)
    job.launch(spec, "sum_parts", job.pack(spec, value, "BothParts"), Grid(blocks))


def sums_type(job: Job) -> str:
    """Of the sums of dK and dV that tiles of queries add to by atomics."""
    return "float64" if job.call.deterministic else "float32"


def add_by_atomics(job: Job, spec: Spec, value: Value, grid: Grid) -> None:
    """Launches such a kernel; twice if it is deterministic, as exact_sums.cuh says. It sets "exactness"."""
    runs: list[Value] = [None]
    if job.call.deterministic:
        largest, shares = job.buffer("largest shares", "int32", 2, fill=0), job.call.q.shape[1] * job.call.group
        runs = [{"largest": largest.address(), "measures": x, "share_bits": shares.bit_length()} for x in (1, 0)]
    for run in runs:
        job.launch(spec, spec.kernel, job.pack(spec, value | {"exactness": run}), grid)


def divide(job: Job, spec: Spec, key_tiles: int, resident: int, blocks: int | None = None) -> tuple[int, int]:
    """How many query heads a tile sums, and how many tiles divide the queries of the same keys and heads.

    The card holds `resident` thread blocks at once. A key head counts for `blocks` of them, by default one a key tile.
    """
    call, mask = job.call, spec.hooks.mask if spec.hooks and spec.mapped else None
    queries, fan, cuts = mean_lengths(call)[0], 1, 1
    # A tile has one row of a mask's map, which it walks from end to end. A window leaves it too little to cut.
    if not (mask and spec.hooks and spec.hooks.masks_by_head):
        fan = max(heads_per_tile(call.group, (blocks or key_tiles) * call.k.shape[2], resident), least_fan(job))
    if not mask and call.band.width >= queries:
        cuts = query_cuts(key_tiles * call.q.shape[2] // fan, ceil_div(queries, spec.inner_rows), resident)
    return fan, cuts


def least_fan(job: Job) -> int:
    """The fewest heads that a tile must sum, for the partial results to be small, or at most four times an fp32 dQ.

    It is 1 unless there are many more keys than queries.
    """
    call = job.call
    most = max(_PARTS_BYTES, 16 * call.q.size) // (4 * (call.k.size + call.v.size))
    return next(fan for fan in range(1, call.group + 1) if call.group % fan == 0 and call.group // fan <= max(most, 1))


def heads_per_tile(group: int, key_tiles: int, multiprocessors: int) -> int:
    """How many of the `group` query heads that share a key head one backward tile sums.

    All of them is cheapest: dK and dV never leave the registers. Fewer make more tiles, to fill the card, at the
    price of fp32 partial results.
    """
    divisors = (fan for fan in range(group, 1, -1) if group % fan == 0)
    return next((fan for fan in divisors if key_tiles * (group // fan) >= 3 * multiprocessors), 1)


def query_cuts(tiles: int, blocks: int, multiprocessors: int) -> int:
    """Among how many backward tiles to divide the `blocks` of queries that each of `tiles` would stream.

    Few keys make too few tiles to fill the card. The cost is in steps, and counts the sum of the partial results.
    """

    def cost(cuts: int) -> int:
        return -(-tiles * cuts // multiprocessors) * (-(-blocks // cuts) + 2) + 6 * (cuts > 1)

    return min(range(1, max(min(3 * multiprocessors // tiles, blocks // 4), 1) + 1), key=cost)


def _like_values(job: Job, name: str, x: Array) -> Operand:
    given, dtype = Operand(name, x), job.call.v.dtype
    return given if x.dtype == dtype and x.shape[3] == job.dv else job.copy(given, dtype, job.dv)
