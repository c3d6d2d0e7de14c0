"""How a backward is divided among tiles, and where its scratch lies. It needs no GPU, and is cached."""

import functools
import itertools
from typing import NamedTuple

from attentile.backends.hopper import source, specs
from attentile.backends.hopper.parameters import ceil_div
from attentile.variants import graph

_LINE = 128  # bytes


class Sizes(NamedTuple):
    queries: tuple[int, ...]  # the shape of q
    values: tuple[int, ...]  # and of v
    batch: int
    strips: int  # of 16 queries, to a head
    band: int  # its width
    ordered: bool
    multiprocessors: int


class Workspace(NamedTuple):
    """Where each part starts, in bytes. The tile counters come first; they and the ledgers must start at zero."""

    ledgers: int
    dq_sum: int
    delta: int
    dk_parts: int
    dv_parts: int
    end: int


class Plan(NamedTuple):
    fan: int  # query heads that a tile sums
    cuts: int  # tiles that divide the queries of the same keys and heads
    parts: int  # partial results to a key head
    sections: tuple[int, int]
    octets: int  # of a row of the sum of dQ
    crowd: int  # see DqSum
    blocks: int  # of the main kernel
    row_blocks: int  # of `prepare`, which has eight threads to a row
    strip_blocks: int  # of `finish`, which has a warp to a strip
    workspace: Workspace


@functools.lru_cache(maxsize=1024)
def plan(spec: specs.BackwardSpec, sizes: Sizes) -> Plan:
    (entries, rows, heads, d), (key_entries, key_rows, kv_heads, dv), batch, strips, band, ordered, units = sizes
    # Lengths are means: only the device knows each one.
    length, key_length = entries * rows // batch, key_entries * key_rows // batch
    key_tiles = max(ceil_div(key_entries * key_rows, spec.bn), batch)
    mask = spec.hooks and spec.hooks.mask
    # A tile has one row of a mask's map, which it walks from end to end. A window leaves it too little to cut.
    by_head = mask and mask.varies & graph.BY_HEAD
    fan = 1 if by_head else specs.heads_per_tile(heads // kv_heads, key_tiles * kv_heads, units)
    cuts = 1 if mask or band < length else specs.query_cuts(key_tiles * heads // fan, ceil_div(length, spec.bm), units)
    parts = heads // kv_heads // fan * cuts

    octets = (d if spec.split_keys else spec.d) // 8  # wide heads add to the sum faster unclipped
    crowd = specs.crowd(spec.bn)
    if ordered or spec.cleared or min(key_length, band) <= (crowd - 1) * spec.bn:
        crowd = 0
    part_rows = key_entries * key_rows * kv_heads * parts * (parts > 1)
    words = 2, 2 * heads * strips, 128 * heads * strips * octets, entries * rows * heads, part_rows * d, part_rows * dv
    workspace = Workspace(*itertools.accumulate(ceil_div(4 * x, _LINE) * _LINE for x in words))
    return Plan(
        fan,
        cuts,
        parts,
        specs.backward_sections(units, fan, ordered and not spec.mirrored),
        octets,
        crowd,
        min((key_tiles + batch) * kv_heads * parts, units),
        ceil_div(8 * entries * rows * heads, source.HELPER_THREADS),
        ceil_div(32 * heads * strips, source.HELPER_THREADS),
        workspace,
    )
