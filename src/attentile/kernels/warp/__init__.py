"""The kernels whose tiles belong to warps: for short sequences, float32, and NVIDIA cards from the T4 on.

See docs/warp.md.
"""

from attentile.core.band import OPEN, Band
from attentile.core.call import BASICS, SELECTION, Call
from attentile.core.plan import Plan
from attentile.kernels.cuda import selection
from attentile.kernels.cuda.job import byte_strides, mean_lengths, too_large, unit
from attentile.kernels.warp import backward, forward, listed, specs, tiles
from attentile.kernels.warp.cards import CAPABILITIES, Card
from attentile.kernels.warp.job import Job
from attentile.kernels.warp.tiles import is_short

__all__ = ["CAPABILITIES", "SUPPORTS", "Card", "declines", "leads", "plan", "stand_in", "unit"]

SUPPORTS = BASICS | SELECTION | {"quantum"}
# By the widest head, up to how many keys the short forward beats Hopper's own, whose tiles are 128 by 128.
_HOPPER_LEAD = {128: 160, 64: 224, 32: 256}
_HOPPER_TILES = (104, 128, 48), (144, 160, 32), (161, 192, 32)  # see `_fills_one_tile`


def declines(call: Call, card: Card) -> str | None:
    """Why the kernels cannot take these types, sizes or strides on this card, or None."""
    q, k, v = call.q, call.k, call.v
    if card.capability < (7, 5):
        return "it needs compute capability 7.5 or newer"
    types = ("float16",) if card.turing else ("bfloat16", "float16", "float32")
    if q.dtype not in types:
        return f"it needs {' or '.join(types)} on this card, and got {q.dtype}"
    if k.dtype != q.dtype and call.page_table is None:
        return f"it needs keys of {k.dtype} to be paged"
    if not (0 < q.shape[3] <= specs.MAX_HEAD_DIM and 0 < v.shape[3] <= specs.MAX_HEAD_DIM):
        return f"it needs head dims from 1 to {specs.MAX_HEAD_DIM}, and got {q.shape[3]} and {v.shape[3]}"
    if call.page_table is not None and any(x.shape[3] * x.itemsize % 16 or not byte_strides(x) for x in (k, v)):
        return "it needs pages whose rows are contiguous multiples of 16 bytes"
    return listed.declines(call) or too_large(call)


def leads(call: Call, card: Card) -> bool:
    """Whether to ask these kernels before any other back end. Only cards with newer products have faster ones."""
    if card.capability[0] not in (9, 10, 11) or call.q.dtype == "float32":
        return True
    if call.selection is not None:
        return not (card.warpgroups and selection.fills_tiles(call))
    queries, keys = mean_lengths(call)
    if call.page_table is not None or call.totals or not is_short(queries, keys, call.keys.offsets is not None):
        return False
    if card.warpgroups:
        if keys <= tiles.SHORT_BACKWARD_KEYS:
            return True
        # The two families give a score the same bits, so a backward is free to differ from its forward.
        if call.d_out is not None:
            return tiles.backward(Job(call, card, False)).sums
        width, plain = max(call.q.shape[3], call.v.shape[3]), call.variant is None and not call.dropout_p
        if width <= 64 and width > _fills_one_tile(queries, keys, call.band)[1]:
            return False
        return plain and any(width <= widest and keys <= most for widest, most in _HOPPER_LEAD.items())
    # Triton's statistics have another unit for other scales, and the parts of a ring must agree.
    return keys <= tiles.SHORT_BACKWARD_KEYS and 1e-30 < call.scale < 1e30


def _fills_one_tile(queries: int, keys: int, band: Band) -> tuple[int, int]:
    """The rows of the tile of Hopper's that a sequence nearly fills, and over what width that tile is then the faster,
    up to 64."""
    for least, rows, width in _HOPPER_TILES if band == OPEN else ():
        if least <= queries <= rows and least <= keys <= rows:
            return rows, width
    return 0, 64


def stand_in(queries: int, keys: int, band: Band, plain: bool) -> int:
    """One of a few lengths, at which `leads` says of a plain forward what it says of this one."""
    if plain and (rows := _fills_one_tile(queries, keys, band)[0]):
        return rows
    limits = (tiles.SHORT_BACKWARD_KEYS, *(_HOPPER_LEAD.values() if plain else ()))
    for limit in limits if is_short(queries, keys) else ():
        if keys <= limit:
            return limit
    return 2 * tiles.SHORT_KEYS


def plan(call: Call, card: Card, tf32: bool = False) -> Plan:
    """Of a forward or, if the call has `d_out`, a backward. With `tf32`, float32 products keep only 11 bits."""
    job = Job(call, card, tf32)
    if call.d_out is None:
        return forward.plan(job)
    return backward.plan(job) if call.selection is None else listed.plan_backward(job)
