# mypy: ignore-errors
"""The Triton kernel that moves rows: to pages, by slot or by table, and on the way it can rotate or round them.

`store_paged` and the flash-attn adapters share it. A program moves some heads of one row.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attentile.front import faults
from attentile.front.backends.triton import device
from attentile.front.problem import FP8

_ELEMENTS = 2048  # to a program
_MOST_SIGNATURES = 4096


class Tensors(NamedTuple):
    """The kernel's first arguments. Row `t` of entry `b` goes to `out[b, t]`, unless `slots` or `starts` place it."""

    x: Tensor  # (B, L, H, D); with `slots`, (B, H, D)
    out: Tensor  # if it is FP8 and x is not, x is rounded
    v: Tensor | None = None  # a second source and destination, which go to the same place without turning
    v_out: Tensor | None = None
    slots: Tensor | None = None  # these three as in `store_paged`
    x_scales: Tensor | None = None
    v_scales: Tensor | None = None
    # The row becomes key `starts[b] + t` of sequence `sequences[b]`, which is a row of `table`, or else a page.
    starts: Tensor | None = None
    sequences: Tensor | None = None
    table: Tensor | None = None
    ends: Tensor | None = None  # contiguous. It gets where each entry's rows end, or -1 if they do not fit.
    cos: Tensor | None = None  # (positions, pairs)
    sin: Tensor | None = None
    firsts: Tensor | None = None


class Turning(NamedTuple):
    """The row turns by row `first + firsts[b] + t * step` of `cos` and `sin`."""

    interleaved: bool = False
    first: int = 0
    step: int = 0
    sign: float = 1.0


_STILL = Turning()
_known: dict[Hashable, tuple[Callable[..., None], tuple[Any, ...]]] = {}  # a compiled launch, and its numbers


def launch(tensors: Tensors, code: int = 0, turning: Turning = _STILL) -> None:
    """`code` is that of the fault that a bad value of `slots` or `firsts` is."""
    x, out, v, v_out, *rest = tensors
    layouts = [y if y is None else (y.dtype, y.shape, y.stride(), y.data_ptr() & 15) for y in tensors]
    signature = x.device, out is x, code, turning, *layouts
    # A card without FP8 has no such pointers.
    out, v_out = (y.view(torch.uint8) if y is not None and y.dtype == FP8 else y for y in (out, v_out))
    pointers = x, out, v, v_out, *rest, faults.mailbox() if code else None
    with device.current(x.device):
        if known := _known.get(signature):  # Triton would look at each of the 70 arguments again
            known[0](*pointers, *known[1])
            return
        programs, numbers = _numbers(tensors, code, turning)
        if programs and (compiled := _transfer[(programs,)](*pointers, *numbers)):  # the interpreter gives None
            if len(_known) >= _MOST_SIGNATURES:
                _known.clear()
            _known[signature] = compiled[(programs, 1, 1)], numbers


def _numbers(tensors: Tensors, code: int, turning: Turning) -> tuple[int, tuple[Any, ...]]:
    """How many programs to launch, and the arguments that follow the pointers."""
    x, out, v, v_out, slots, x_scales, v_scales, starts, sequences, table, _, cos, sin, firsts = tensors
    (*_, heads, dim), rows = x.shape, x.shape[1] if slots is None else 1
    pairs = 0 if cos is None else cos.shape[1]
    rest = 0 if out is x else dim - 2 * pairs
    dim_v = 0 if v is None else v.shape[-1]
    block = min(_padded(heads), max(_ELEMENTS // _padded(max(dim, dim_v)), 1))
    numbers = (
        *(stride for y in (x, out, v, v_out) for stride in _strides(y, 4)),
        *(stride for y in (cos, sin, table) for stride in _strides(y, 2)),
        *(0 if y is None or y.numel() == 1 else y.stride(0) for y in (x_scales, v_scales)),
        *(0 if y is None else y.stride(0) for y in (slots, firsts, starts, sequences)),
        *(code, rows, heads, turning.first, turning.step, turning.sign, 0 if cos is None else len(cos)),
        *out.shape[:2],
        *((0, 1) if table is None else table.shape),
        *(block, pairs, _padded(pairs), rest, _padded(rest), dim_v, _padded(dim_v), turning.interleaved),
        *(out.dtype == FP8, v_out is not None and v_out.dtype == FP8),
    )
    return x.shape[0] * rows * -(-heads // block) if x.numel() else 0, numbers


def _padded(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _strides(x: Tensor | None, dims: int) -> tuple[int, ...]:
    """Rows that go by slot have no second dim."""
    if x is None:
        return (0,) * dims
    return x.stride() if x.dim() == dims else (x.stride(0), 0, *x.stride()[1:])


@triton.jit
def _fp8_bits(x):
    """Rounds float32 to the nearest e4m3, ties to even, and saturates. Not every card has an instruction for it."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    held = tl.minimum(magnitude, 0x43E00000)  # 448
    normal = ((held + 0x7FFFF + ((held >> 20) & 1)) >> 20) - (120 << 3)  # 3 bits of 23, and a bias of 7 for 127
    # Beside 2^14, a float32 counts in steps of 2^-9, as e4m3 does below 2^-6. So the sum does the rounding.
    small = (held.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    rounded = tl.where(magnitude > 0x7F800000, 0x7F, tl.where(held < (121 << 23), small, normal))
    return (rounded | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _copy(
    source, source_step, target, target_step, scales, scale_offsets, kept,
    count: tl.constexpr, padded: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    if count > 0:
        column = tl.arange(0, padded)[None, :].to(tl.int64)
        inside = kept & (column < count)
        x = tl.load(source + column * source_step, inside)
        if ROUNDS:
            wide = x.to(tl.float32)
            if scales is not None:
                wide = tl.div_rn(wide, tl.broadcast_to(tl.load(scales + scale_offsets, kept, 1.0), wide.shape))
            tl.store(target + column * target_step, _fp8_bits(wide), inside)
        else:
            tl.store(target + column * target_step, x, inside)


@triton.jit(
    do_not_specialize=["table_b", "rows", "heads", "first", "step", "positions", "pool", "size", "tables", "width"]
)
def _transfer(
    x, out, v, v_out, slots, x_scales, v_scales, starts, sequences, table, ends, cos, sin, firsts, mailbox,
    x_b, x_t, x_h, x_d, out_b, out_t, out_h, out_d, v_b, v_t, v_h, v_d, vo_b, vo_t, vo_h, vo_d,
    cos_t, cos_d, sin_t, sin_d, table_b, table_n, x_scales_h, v_scales_h, slots_b, firsts_b, starts_b, sequences_b,
    code, rows, heads, first, step, sign, positions, pool, size, tables, width,
    BLOCK: tl.constexpr, PAIRS: tl.constexpr, PAIRS_PADDED: tl.constexpr, REST: tl.constexpr,
    REST_PADDED: tl.constexpr, DIM_V: tl.constexpr, DIM_V_PADDED: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROUNDS: tl.constexpr, ROUNDS_V: tl.constexpr,
):  # fmt: skip
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(heads, BLOCK)
    b, t = program // groups // rows, program // groups % rows
    h = program % groups * BLOCK + tl.arange(0, BLOCK)[:, None]
    kept = h < heads

    page, slot = b, t
    if starts is not None:
        start = tl.load(starts + b * starts_b).to(tl.int64)
        key = start + t
        valid = (start >= 0) & (start <= size.to(tl.int64) * width - rows)
        if program % (groups * rows) == 0:
            tl.store(ends + b, tl.where(valid, start + rows, -1))
        slot = key % size
        if sequences is not None:
            page = tl.load(sequences + b * sequences_b).to(tl.int64)
        if table is not None:
            listed = valid & (page >= 0) & (page < tables)
            page = tl.load(table + page * table_b + key // size * table_n, listed, other=-1).to(tl.int64)
        kept = (h < heads) & (tl.where(valid & (page < pool), page, -1) + 0 * h >= 0)
    if slots is not None:
        wanted = tl.load(slots + b * slots_b).to(tl.int64)
        count = size.to(tl.int64) * pool
        if tl.minimum(tl.maximum(wanted, -1), count - 1) != wanted:
            tl.store(mailbox, code + b)
        page, slot = wanted // size, wanted % size
        kept = (h < heads) & (tl.where(wanted < count, wanted, -1) + 0 * h >= 0)
    source = x + b * x_b + t * x_t + h * x_h
    target = out + page * out_b + slot * out_t + h * out_h

    if PAIRS > 0:
        position = first + t * step
        if firsts is not None:
            position += tl.load(firsts + b * firsts_b)
        nearest = tl.minimum(tl.maximum(position, 0), positions - 1)
        if firsts is not None:  # noqa: SIM102 - this one is decided when compiling
            if nearest != position:
                tl.store(mailbox, code + b * rows + t)
        pair = tl.arange(0, PAIRS_PADDED)[None, :].to(tl.int64)
        c = tl.load(cos + nearest * cos_t + pair * cos_d, pair < PAIRS).to(tl.float32)
        c += tl.where(nearest == position, 0.0, float("nan"))
        s = tl.load(sin + nearest * sin_t + pair * sin_d, pair < PAIRS).to(tl.float32) * sign
        if INTERLEAVED:
            left, right = 2 * pair, 2 * pair + 1
        else:
            left, right = pair, pair + PAIRS
        inside = kept & (pair < PAIRS)
        one = tl.load(source + left * x_d, inside).to(tl.float32)
        other = tl.load(source + right * x_d, inside).to(tl.float32)
        tl.debug_barrier()  # in place, a small block has several threads read each element
        tl.store(target + left * out_d, one * c - other * s, inside)
        tl.store(target + right * out_d, other * c + one * s, inside)
    rest, rest_target = source + 2 * PAIRS * x_d, target + 2 * PAIRS * out_d
    _copy(rest, x_d, rest_target, out_d, x_scales, h * x_scales_h, kept, REST, REST_PADDED, ROUNDS)
    if v is not None:
        v_source, v_target = v + b * v_b + t * v_t + h * v_h, v_out + page * vo_b + slot * vo_t + h * vo_h
        _copy(v_source, v_d, v_target, vo_d, v_scales, h * v_scales_h, kept, DIM_V, DIM_V_PADDED, ROUNDS_V)
