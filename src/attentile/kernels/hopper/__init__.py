"""The kernels for Hopper GPUs (H100, H200): bf16, fp16 and FP8, head dims to 512. See docs/hopper.md."""

from attentile.core.array import FP8, Array
from attentile.core.call import BASICS, SELECTION, Call
from attentile.core.plan import Operand, Plan
from attentile.kernels.cuda import selection
from attentile.kernels.cuda.job import too_large, unit
from attentile.kernels.hopper import (
    backward,
    decode,
    filling,
    forward,
    prefixes,
    quantize,
    specs,
    tokens,
    wide_backward,
)
from attentile.kernels.hopper.job import Gpu, Job, readable_in_place
from attentile.kernels.hopper.specs import ARCHITECTURE

__all__ = ["ARCHITECTURE", "SUPPORTS", "Gpu", "declines", "plan", "plan_rounding", "unit"]

SUPPORTS = BASICS | SELECTION | {"q_scale", "quantize", "quantum"}
_DECODE_KEYS = 256  # with fewer to a sequence, the forward kernel is as fast, but a growing cache keeps one kernel


def declines(call: Call) -> str | None:
    """Why the kernels cannot take these types, sizes or strides, or None."""
    q, k, v = call.q, call.k, call.v
    if q.dtype not in ("bfloat16", "float16", FP8):
        return f"it needs bfloat16, float16 or float8_e4m3fn, and got {q.dtype}"
    if call.selection is not None and (reason := _declines_selection(call, call.selection)):
        return reason
    d, dv = q.shape[3], v.shape[3]
    fp8 = call.quantize or FP8 in (q.dtype, k.dtype)
    widest, kind = (specs.NARROW_DIM, " in FP8") if fp8 else (specs.MAX_HEAD_DIM, "")
    if not (0 < d <= widest and 0 < dv <= widest) and not _is_latent(call):
        return f"it needs head dims from 1 to {widest}{kind}, or latent pages, and got {d} and {dv}"
    if call.page_table is not None:
        if not (readable_in_place(k) and readable_in_place(v)):
            return "it needs pages whose rows are contiguous, evenly spaced multiples of 16 bytes"
    elif k.dtype != q.dtype:
        return f"it needs keys of {k.dtype} to be paged"
    return too_large(call)


def plan(call: Call, gpu: Gpu) -> Plan:
    """Of a forward or, if the call has `d_out`, a backward. That of precision="fp8" starts with `plan_rounding`."""
    job = Job(call, gpu)
    totals = [x and Operand(f"totals.{place}", x) for place, x in enumerate(call.totals)] if _reaches(job) else []
    if call.selection is not None and not selection.fills_tiles(call):
        return tokens.plan(job) if call.d_out is None else tokens.plan_backward(job)
    if call.d_out is not None:
        return wide_backward.plan(job) if specs.is_wide(job.d, job.dv) else backward.plan(job, totals)
    few = _few(job)
    if few or job.fp8:
        totals = []
    out, lse, stats = totals or job.new_results()
    assert out is not None and lse is not None
    if call.q.shape[1] > few:
        forward.add(job, job.results(out, lse, stats), few, merges=bool(totals))
    if call.selection is not None:
        selection.check(job, job.results(out, lse, stats))
    stretch = None
    if few:
        earlier = prefixes.add(job, few)
        stretch = decode.add(job, job.results(out, lse, stats), few, _fewest_decoded_keys(call), earlier)
    return job.finish(job.cropped(out, call.v.shape[3]), lse, stretch=stretch, optional=(lse.name,))


def plan_rounding(call: Call, gpu: Gpu) -> Plan:
    """Gives the 16-bit q, k and v that the FP8 forward solved. With the original ones, weights would not fit its LSE.

    Their rows are filled up to multiples of 16 bytes.
    """
    job = Job(call, gpu)
    return job.finish(*quantize.rounded(job))


def _declines_selection(call: Call, lists: Array) -> str | None:
    """It takes blocks that are whole tiles, and single tokens of latent keys."""
    if call.q.dtype == FP8 or call.quantize:
        return "it takes a Selection only without FP8 queries"
    if selection.fills_tiles(call):
        return None
    if not (_is_latent(call) and specs.is_wide(call.k.shape[3], call.v.shape[3])):
        return (
            "it takes a Selection only of blocks that fill its tiles, or at head dims from 257 to 576 with values that "
            "are the keys' first columns"
        )
    if (lists.shape[1], call.query_block, call.key_block) != (1, 1, 1):
        return "it takes a Selection only of single keys, with one list for each query and all heads"
    if call.variant is not None or call.dropout_p:
        return "it takes a Selection only without functions and dropout, at these head dims"
    # A backward must take the same back end as its forward, wherever the saved tensors then lie.
    if call.stats is not None and not call.tied:
        return "it takes a Selection only without gradients at these head dims, unless v is given as its width"
    return None


def _is_latent(call: Call) -> bool:
    d, dv = call.k.shape[3], call.v.shape[3]
    fits = 0 < dv <= min(d, specs.LATENT_DIMS[1]) and d <= specs.LATENT_DIMS[0]
    return call.latent and fits and not call.quantize


def _reaches(job: Job) -> bool:
    """Whether the kernels can add to the totals. They count those rows in 32 bits."""
    totals = (x for x in job.call.totals if x is not None and len(x.shape) == 4)
    plain = not job.padded and not specs.is_wide(job.d, job.dv)
    return plain and all(x.shape[0] * x.strides[0] // x.shape[3] < 1 << 31 for x in totals)


def _few(job: Job) -> int:
    """Sequences with up to this many queries go to the decode kernel. Only the device may know which those are."""
    call = job.call
    entries, rows, _, _ = call.q.shape
    if specs.is_wide(job.d, job.dv):
        return rows if _is_latent(call) else 0
    # The forward is slow on small pages, and needs a new plan whenever a cache without pages grows.
    packs = call.page_table is not None and call.k.shape[1] % 16 == 0 and filling.fan(job) > 1
    few = specs.few_queries(call.group, packs)
    if job.fp8 or call.selection is not None:
        return 0
    if call.page_table is None:
        short = call.k.shape[0] * call.k.shape[1] < _fewest_decoded_keys(call) * call.batch
        return 0 if entries * rows > few * call.batch or short else few
    if call.k.dtype != call.q.dtype:
        return rows
    return 0 if call.queries.whole and rows > few else few


def _fewest_decoded_keys(call: Call) -> int:
    return 1 if call.keys.offsets is None and call.q.shape[1] == 1 else _DECODE_KEYS
