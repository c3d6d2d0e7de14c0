# mypy: ignore-errors
"""Which blocks a tile visits, and which of them need a mask: by the band, and by the tile map if there is one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attentile.front.backends.triton.kernels.layout import clamp, int64

_SCAN = tl.constexpr(128)  # words of the tile map read at once
_LEAST_SPLIT = tl.constexpr(256)  # keys


class TileMap(NamedTuple):
    """An int32 tensor (entries, heads, slots, words, 2). Bit n of a word's pair says that block 32 * word + n is
    [full, partial]. Only words within the band are filled in. A stride is 0 where the mask is the same along it."""

    data: Any
    entry: Any
    head: Any
    slot: Any


class Reach(NamedTuple):
    """Blocks `first` to `end` meet the band; `first_full` to `end_full` lie wholly inside it and the sequence."""

    first: Any
    first_full: Any
    end_full: Any
    end: Any


@triton.jit
def band_reach(tile, spec: tl.constexpr):
    length = tile.other.length
    start, stop = clamp(tile.first + tile.lower, 0, length), clamp(tile.end + tile.upper, 0, length)
    first = start // spec.block
    some = (tile.first < tile.end) & (tile.lower <= tile.upper) & (start < stop)
    end = tl.where(some, tl.cdiv(stop, spec.block), first)
    first_full = tl.cdiv(clamp(tile.end - 1 + tile.lower, 0, length), spec.block)
    end_full = clamp(tile.first + tile.upper + 1, 0, length) // spec.block
    return _within(Reach(first, first_full, end_full, end), first, end)


@triton.jit
def _within(reach, first, end):
    first = clamp(first, reach.first, reach.end)
    end = clamp(end, first, reach.end)
    first_full = clamp(reach.first_full, first, end)
    return Reach(first, first_full, clamp(reach.end_full, first_full, end), end)


@triton.jit
def words_of(tile_map, tile, h):
    offset = tile.own.entry * int64(tile_map.entry) + h * int64(tile_map.head) + tile.slot * int64(tile_map.slot)
    return tile_map.data + offset


@triton.jit
def _trimmed(reach, words):
    """Without the empty words at either end."""
    end_word = tl.where(reach.first < reach.end, tl.cdiv(reach.end, 32), 0)
    first, end = reach.end, reach.first
    for start in range(reach.first // 32, end_word, _SCAN):
        word = start + tl.arange(0, _SCAN)
        some = (tl.load(words + 2 * word, word < end_word, 0) | tl.load(words + 2 * word + 1, word < end_word, 0)) != 0
        first = tl.minimum(first, tl.min(tl.where(some, 32 * word, first)))
        end = tl.maximum(end, tl.max(tl.where(some, 32 * word + 32, end)))
    return _within(reach, first, end)


@triton.jit
def _share(reach, spec: tl.constexpr):
    """The blocks of this program, when those along axis 1 split the keys."""
    size = tl.maximum(tl.cdiv(reach.end - reach.first, tl.num_programs(1)), _LEAST_SPLIT // spec.block)
    first = reach.first + tl.program_id(1) * size
    return _within(reach, first, first + size)


@triton.jit
def _bits_below(n):
    return ((tl.full((), 1, tl.int64) << clamp(n, 0, 32).to(tl.int64)) - 1).to(tl.uint32)


@triton.jit
def _bit_count(x):
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F
    x += x >> 8
    return ((x + (x >> 16)) & 0x3F).to(tl.int32)


@triton.jit
def lowest_bit(bits):
    """The lowest bit that is set, and its place, which is its exponent as a float."""
    bit = bits ^ (bits & (bits - 1))
    return bit, (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def sweep(step: tl.constexpr, state, work, tile, h, tile_map, spec: tl.constexpr):
    """Runs `state = step(state, work, tile, block, MASKED, spec)` over the blocks that are not empty."""
    reach = band_reach(tile, spec)
    if tile_map is not None:
        words = words_of(tile_map, tile, h)
        reach = _trimmed(reach, words)
    if spec.split:
        reach = _share(reach, spec)

    if spec.in_order and tile_map is None:
        for block in range(reach.first, reach.end):
            state = step(state, work, tile, block, True, spec)
    elif tile_map is None:
        for block in range(reach.first_full, reach.end_full):
            state = step(state, work, tile, block, False, spec)
        full = reach.end_full - reach.first_full
        for i in range(reach.first, reach.end - full):
            state = step(state, work, tile, tl.where(i < reach.first_full, i, i + full), True, spec)
    else:
        end_word = tl.where(reach.first < reach.end, tl.cdiv(reach.end, 32), 0)
        for partial in tl.static_range(2):
            for word in range(reach.first // 32, end_word):
                bits = tl.load(words + 2 * word + partial).to(tl.uint32, bitcast=True)
                bits &= _bits_below(reach.end - 32 * word) ^ _bits_below(reach.first - 32 * word)
                for _ in range(_bit_count(bits)):  # a counted loop, which Triton can pipeline
                    bit, place = lowest_bit(bits)
                    state = step(state, work, tile, 32 * word + place, partial == 1, spec)
                    bits ^= bit
    return state
