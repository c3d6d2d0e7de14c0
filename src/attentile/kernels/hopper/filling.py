"""Chooses how a forward fills the card when it has few tiles, or tiles with few queries. Pure functions.

A tile's rows can hold several heads that share their keys, and thread blocks can divide a tile's keys. Each choice is
costed in steps, the time of one block of keys.
"""

import dataclasses
import math
from typing import NamedTuple

from attentile.kernels.cuda import cuts
from attentile.kernels.cuda.job import ceil_div, mean_lengths
from attentile.kernels.hopper import specs
from attentile.kernels.hopper.job import Job
from attentile.kernels.hopper.specs import ForwardSpec

MOST_CUTS = 132  # so that a tile's blocks times its cuts fit 32 bits
_STEP = 128 * 256  # the keys times the columns of K and V that the costs below count as one step
_BY_WARPGROUPS = {1: 0.7, 2: 1.0, 3: 1.35, 4: 1.7}  # several hide each other's softmax
_START = 1.5  # of a tile
_MERGE, _MERGE_A_CUT = 2.5, 1.5  # of the second kernel, and of writing and reading one cut's results
_LEAST_GAIN = 1.1  # for which another kernel is worth compiling


class Filling(NamedTuple):
    spec: ForwardSpec
    tiles: int  # before any is cut; an estimate, where lengths lie on the device
    cuts: int  # of a sequence of the mean length
    steps: float


def choose(job: Job, usual: ForwardSpec, short: ForwardSpec) -> Filling:
    """`usual` is the kernel for a full card, and `short` the one with two warpgroups."""
    call = job.call
    plain = cost(job, usual, 1)
    if usual.merges:
        return plain
    spec = for_few_tiles(job, short)
    best = _best_cuts(job, spec)
    if call.page_table is not None:  # a paged sequence must get the same tiles in any batch
        return best
    if best.cuts > 1 and spec.d in (96, 128) and call.dense and spec.hooks is None and not spec.dropout:
        taller = _best_cuts(job, specs.with_three_groups(spec))
        best = taller if _LEAST_GAIN * taller.steps < best.steps else best
    best = min(best, cost(job, small_tiles(short), 1), key=lambda x: x.steps)
    return best if _LEAST_GAIN * best.steps < plain.steps else plain


def _best_cuts(job: Job, spec: ForwardSpec) -> Filling:
    room = min(most_cuts(job, spec), ceil_div(4 * job.multiprocessors, cost(job, spec, 1).tiles))
    return min((cost(job, spec, count) for count in range(1, room + 1)), key=lambda x: x.steps)


def small_tiles(short: ForwardSpec) -> ForwardSpec:
    return dataclasses.replace(short, groups=1, take_turns=False)


def for_few_tiles(job: Job, short: ForwardSpec) -> ForwardSpec:
    return dataclasses.replace(short, cut=True, fan=fan(job) if short.streamed is None else 1)


def fan(job: Job) -> int:
    """The most heads of a group that leave few of a warpgroup's 64 rows over. A tile map is of one head."""
    if job.hooks and job.hooks.mask:
        return 1
    return max(x for x in range(1, 65) if job.call.group % x == 0 and 64 // x * x >= 60)


def reach(job: Job, spec: ForwardSpec) -> int:
    """The most keys that a tile can have."""
    return min(job.call.key_rows, max(job.call.band.width, 0) + spec.outer_rows)


def least_blocks(spec: ForwardSpec) -> int:
    """To a cut. A shorter one would cost more to merge than it saves."""
    return math.ceil(3 / _step(spec))


def most_cuts(job: Job, spec: ForwardSpec) -> int:
    if job.call.deterministic:
        return 1
    return max(min(cuts.room(job), ceil_div(reach(job, spec), spec.bn) // least_blocks(spec), MOST_CUTS), 1)


def room_for_cuts(job: Job, fill: Filling) -> int:
    """Where lengths lie on the device, the longest sequence may need more cuts than the mean one."""
    ragged = job.call.page_table is not None or (fill.cuts > 1 and not job.call.keys.whole)
    return most_cuts(job, fill.spec) if ragged and fill.spec.cut else fill.cuts


def _step(spec: ForwardSpec) -> float:
    return _BY_WARPGROUPS[spec.groups] * spec.bn * (spec.d + spec.dv) / _STEP


def cost(job: Job, spec: ForwardSpec, count: int) -> Filling:
    call, (queries, keys) = job.call, mean_lengths(job.call)
    packed = call.queries.offsets is not None
    # A packed sequence's last tile is half empty, on the whole.
    row_tiles = max(queries / spec.outer_rows + 0.5, 1) if packed else ceil_div(queries, spec.outer_rows)
    if packed and call.page_table is not None:  # most of those are decoding, and go to another kernel
        row_tiles = queries / spec.outer_rows
    tiles = max(math.ceil(call.batch * row_tiles), 1) * call.q.shape[2] // spec.fan * spec.slices

    def steps(keys: int) -> float:
        return ceil_div(ceil_div(keys, spec.bn), count) * _step(spec) + _START + _MERGE_A_CUT * (count > 1)

    longest = min(keys, reach(job, spec))
    typical = min(call.band.middle_keys(queries, keys) + spec.outer_rows // 2, longest)
    waves = tiles * count / job.multiprocessors
    # Tiles of one length end in waves. Others go out longest first, and so end nearly together.
    waves = waves + 0.25 if waves > 1 and (packed or 4 * typical < 3 * longest) else math.ceil(waves)
    return Filling(spec, tiles, count, max(steps(longest), waves * steps(typical)) + _MERGE * (count > 1))
