"""Chooses the kernel for a call on a card, and its tiles. Pure functions: none needs a GPU.

Each list holds tiles from the fastest, as timed on a Hopper card, to the smallest. A card takes the first that it has
the shared memory for.
"""

import dataclasses
from typing import Any, NamedTuple

from attentile.core.call import Call
from attentile.kernels.cuda.gradients import least_fan
from attentile.kernels.cuda.job import ceil_div, mean_lengths
from attentile.kernels.warp import listed
from attentile.kernels.warp.cards import Card
from attentile.kernels.warp.job import Job
from attentile.kernels.warp.specs import BackwardSpec, ForwardSpec, ShortSpec, Spec
from attentile.variants import graph

SHORT_KEYS = 256  # up to which a forward holds all of a sequence's keys at once
SHORT_BACKWARD_KEYS = 64  # up to which a backward's tile is cut to them
_REGISTERS = 1 << 16  # of a multiprocessor
_BUSY_WARPS = 8  # that a multiprocessor needs, for one's softmax to run under another's products


class Forward(NamedTuple):
    spec: ForwardSpec
    warps: int
    held_keys: int

    @property
    def rows(self) -> int:
        return 16 * self.spec.stack * self.warps

    @property
    def shared_bytes(self) -> int:
        return self.spec.bytes_for(self.rows, self.held_keys)


def is_short(queries: int, keys: int, packed: bool = False) -> bool:
    """Whether sequences of these mean lengths suit the forward that holds all of their keys at once.

    Packed lengths vary, and most of the work lies in the sequences that are far longer than the mean.
    """
    return keys * (4 if packed else 1) <= SHORT_KEYS and not _is_decoding(queries, keys)


def _is_decoding(queries: int, keys: int) -> bool:
    return 4 * queries <= keys and queries <= 16


def forward(job: Job) -> Forward:
    call, card = job.call, job.card
    queries, keys = mean_lengths(call)
    few = call.selection is not None or _has_few_tiles(job)
    if not few and is_short(queries, keys, call.keys.offsets is not None) and (short := _short_forward(job)):
        return short
    tiles = _forward_tiles(job)
    # With `deterministic`, a paged sequence must get the same tiles in any batch.
    if call.selection is not None:
        tiles = [(x, 1, 64 if x > 1 and job.width <= 128 and not job.fp32 else 32) for x in listed.warps(job)[:1]]
    elif few and queries * call.group <= 16 and call.queries.offsets is None and not call.deterministic:
        tiles = [(1, 1, 16 if job.fp32 or job.width > 128 else 32)]
    elif (few and (queries * call.group < 256 or call.deterministic)) or (not few and keys <= SHORT_KEYS):
        tiles = [x for x in tiles if x[:2] == (4, 1)]
    paging: dict[str, Any] = {"paged": call.page_table is not None, "fp8": call.k.itemsize == 1}
    paging["listed"] = call.selection is not None

    def spec_of(warps: int, stack: int, bn: int) -> ForwardSpec:
        grain = 16 if job.fp32 or (keys <= SHORT_KEYS and not few) else min(bn, 64)
        return ForwardSpec(
            **job.traits, **paging, few=few, mapped=not few, warps=warps, stack=stack, bn=bn, grain=grain
        )

    def busy(spec: ForwardSpec) -> int:
        return min(card.blocks_that_fit(spec.shared_bytes) * spec.warps, _BUSY_WARPS)

    best = max((spec_of(*x) for x in tiles), key=busy)
    spec = next(x for x in (best, spec_of(4, 1, 32), spec_of(4, 1, 16), spec_of(2, 1, 16)) if busy(x))
    return Forward(spec, spec.warps, spec.bn)


def _has_few_tiles(job: Job) -> bool:
    """Whether a tile should hold several heads, and tiles may have to divide the keys."""
    call, (queries, keys) = job.call, mean_lengths(job.call)
    if call.page_table is not None or _is_decoding(queries, keys):
        return True
    if keys <= SHORT_KEYS or (job.hooks and job.hooks.mask and queries > 64):  # such tiles have no map
        return False
    tiles = call.batch * call.q.shape[2] * ceil_div(queries, 128)
    return queries < 64 or (tiles <= job.multiprocessors and keys >= 4 * queries)


def _forward_tiles(job: Job) -> list[tuple[int, int, int]]:
    """Warps, their stack, and the keys to a block."""
    if job.fp32:
        return [(4, 1, 32)]
    if job.width > 128:
        return [(4, 1, 64), (8, 1, 64)] if job.plain else [(4, 1, 32)]
    tall = [(4, 2, 128), (4, 2, 64)] if job.width <= 64 else [(4, 2, 64), (4, 2, 32)]
    return [*(tall if _takes_all_registers(job) else []), (4, 1, 64), (4, 1, 32)]


def _takes_all_registers(job: Job) -> bool:
    """Whether the largest tiles serve. From Hopper on they would spill, and there long sequences go to other kernels,
    or products are too slow to gain from them."""
    return job.plain and job.card.capability < (9, 0)


def _short_forward(job: Job) -> Forward | None:
    """None if its blocks would be too large."""
    call, (queries, keys) = job.call, mean_lengths(job.call)
    queries = max(queries, 1) * (2 if call.queries.offsets else 1)  # so that most packed sequences are one tile
    # A warpgroup takes 64 queries. While few and narrow ones would leave the last half empty, single warps are faster.
    filled = queries > 48 and ((queries - 1) % 64 >= 32 or queries > 160 or job.width > 64)
    warpgroups = job.card.warpgroups and not job.fp32 and job.width <= 128 and filled
    bn, registers, most_warps = _short_forward_tile(job, warpgroups)
    limit = _REGISTERS // (128 * registers) * 4  # the kernel is told how many warps must fit, which sets its registers
    spec = ShortSpec(**job.traits, warpgroups=warpgroups, warps=limit, stack=1, bn=bn, grain=16)
    together = 4 if warpgroups else 1
    slabs = ceil_div(queries, 16 * together)
    warps = together * ceil_div(slabs, ceil_div(slabs, most_warps // together))  # a sequence's tiles are equally tall
    # Only the device knows if a packed sequence has more keys than a block holds. It then takes several rounds.
    held = ceil_div(keys or 1, bn) * bn if call.keys.offsets else ceil_div(keys, 16) * 16
    choice = Forward(spec, warps, held)
    return choice if job.card.blocks_that_fit(choice.shared_bytes) >= (4 if job.fp32 else 2) else None


def _short_forward_tile(job: Job, warpgroups: bool) -> tuple[int, int, int]:
    """The keys to a step, a thread's registers, and the most warps to a block.

    What counts is how many warps wait for memory at once, so the steps are short and the registers few.
    """
    if job.fp32 or job.width > 128:
        return 32, 128 if job.width <= 32 else 256, 8
    if job.width > 64:
        return 64, 256 if not job.plain else 128 if warpgroups else 168, 8
    if not (job.plain and job.call.dense):
        return 32, 80 if warpgroups and job.width <= 32 and job.call.dense and not job.call.dropout_p else 128, 8
    if warpgroups:
        return (32, 64, 16) if job.width <= 32 else (32, 80, 8)
    return 32, 80 if job.width <= 32 else 96, 8


def backward(job: Job) -> BackwardSpec:
    call, card = job.call, job.card

    def spec_of(warps: int, stack: int, bm: int, stages: int, registers: int = 256) -> BackwardSpec:
        bn, blocks = 16 * warps * stack, _REGISTERS // (64 * warps * registers)
        whole = call.key_rows <= bn
        sizes: dict[str, Any] = {"warps": warps, "stack": stack, "bn": bn, "bm": bm, "stages": stages, "blocks": blocks}
        sizes["held"] = stages == 1 and not whole and registers == 256 and _holds_a_block(job, warps, bm)
        return BackwardSpec(
            **job.traits, **sizes, whole=whole, mapped=not whole, ordered=call.deterministic and not whole
        )

    def fits(spec: BackwardSpec) -> bool:
        return card.blocks_that_fit(spec.shared_bytes + spec.sums_bytes(call.q.shape[1])) > 0

    specs = [spec_of(*tile) for tile in (*_short_backward_tiles(job), *_backward_tiles(job))]
    # Summing on chip is worth a tile of half the keys, and no less.
    summing = [dataclasses.replace(x, sums=True) for x in specs[:2]] if _shares_gradients(job) else []
    return next(x for x in (*summing, *specs) if fits(x))


def _holds_a_block(job: Job, warps: int, bm: int) -> bool:
    """Whether a role has the registers, 32 to a thread, to hold the next block of queries beside its own work."""
    return job.plain and not job.fp32 and bm * job.width <= 1024 * warps


def _short_backward_tiles(job: Job) -> list[tuple[int, ...]]:
    """A tile that is cut to the keys, if they are few."""
    queries, keys = mean_lengths(job.call)
    if keys > SHORT_BACKWARD_KEYS:
        return []
    warps = min(ceil_div((keys or 1) * (2 if job.call.keys.offsets else 1), 16), 4)
    if warps == 4 and job.width <= 64 and not job.fp32:
        # Compiled for another card, it spills at 128 registers.
        return [(2, 2, 32, 2, 128 if job.plain and job.card.warpgroups else 168)]
    bm = 16 * warps if warps < 4 and queries <= 16 * warps and job.width <= 128 else 32
    registers = 256 if job.width > 64 or job.fp32 else 128 if not job.plain else 96 if job.width > 32 else 80
    return [(warps, 1, bm, 1 if queries <= bm else 2, registers)]


def _backward_tiles(job: Job) -> list[tuple[int, ...]]:
    """Warps to a role, their stack, the queries to a block, its stages, and perhaps a limit of registers."""
    smaller: list[tuple[int, ...]] = [(4, 1, 32, 2), (4, 1, 32, 1), (4, 1, 16, 1), (2, 1, 16, 1), (1, 1, 16, 1)]
    if job.width <= 64:
        return [(4, 2, 32, 2, 128 if job.plain and not job.fp32 else 256), *smaller]
    if job.fp32 or not job.plain:
        return smaller
    if job.width <= 128:
        return [*([(4, 2, 64, 2)] if _takes_all_registers(job) else []), (4, 2, 32, 2), (4, 2, 32, 1), *smaller]
    return [(4, 1, 64, 1), *smaller[1:]]


def _shares_gradients(job: Job) -> bool:
    """Whether every sequence adds to the same elements of the captured arrays' gradients, by the same factors."""
    call, gradients = job.call, job.hooks.gradients if job.hooks else ()
    if not gradients or not call.dense or call.batch == 1 or call.deterministic:
        return False
    if least_fan(job) > 1:  # a tile that sums on chip has one head
        return False
    # An index along an axis of size 1 is clamped to 0. In a dense call, every sequence has the same positions.
    terms = [x.factor for x in gradients]
    for x in gradients:
        terms += [index for index, size in zip(x.load.index, call.captured[x.load.slot].shape, strict=True) if size > 1]
    return {graph.B, graph.SCORE}.isdisjoint(graph.ordered(terms))


def resident_blocks(spec: Spec, card: Card, shared_bytes: int) -> int:
    """How many blocks a multiprocessor surely holds at once."""
    return min(card.blocks_that_fit(shared_bytes), max(spec.blocks, 256 // spec.threads))


def section(call: Call, resident: int) -> int:
    """Tiles to a section. Without a band they are all as long, and one head at a time is kindest to L2."""
    return 1 if call.band.upper >= call.key_rows else 2 * resident


def alike(length: int) -> range:
    """The lengths of a growing cache that share a plan with this one."""
    bits = length.bit_length()
    return range(1 << bits - 1, 1 << bits)
