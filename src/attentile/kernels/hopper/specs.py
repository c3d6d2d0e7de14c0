"""What is fixed when a Hopper kernel is compiled, and how it is chosen. Pure functions: none needs a GPU."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attentile.kernels.cuda import wgmma
from attentile.kernels.cuda.hooks import are_short, only_shifts
from attentile.kernels.cuda.job import ceil_div
from attentile.kernels.cuda.spec import Spec as CudaSpec
from attentile.variants import Hooks

ARCHITECTURE = "sm_90a"
# The (D, Dv) that have kernels, cheapest first. Other head dims run on the first that holds them.
HEAD_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
NARROW_DIM = 256  # the widest that every kernel takes
MAX_HEAD_DIM = 512  # wider heads than those have a 16-bit forward, and a backward of their own
SHARED_BYTES = 227 * 1024  # all that a multiprocessor gives to one block
RAGGED_ROWS = 1 << 30  # of the descriptor of sequences that may end anywhere: see `Job.source`
FP8_BLOCK = 128  # keys that share a scale
LATENT_DIMS = (576, 512)  # for decoding alone, when the values are the keys' first columns


@dataclass(frozen=True, kw_only=True)
class Spec(CudaSpec):
    stages: int = 2  # of what streams through a tile
    blocks: int = 1  # to a multiprocessor

    family = "hopper"
    folder = Path(__file__).with_name("cuda")

    @property
    def shared_bytes(self) -> int:
        return (SHARED_BYTES + 1024) // self.blocks - 1024  # the driver takes 1 KB with each block

    def constants(self) -> dict[str, int]:
        return super().constants() | {"ragged_rows": RAGGED_ROWS, "shared_bytes": self.shared_bytes}

    def headers(self) -> dict[str, str]:
        widths, element, weights = self.products()
        return {"wgmma.cuh": "".join(wgmma.wrappers(width, element, weights) for width in sorted(widths))}

    def products(self) -> tuple[set[int], str, str]:
        """The widths of its products, and the types of their operands in shared memory and in registers."""
        element = "bf16" if self.bf16 else "f16"
        return self.widths, element, element

    @property
    def widths(self) -> set[int]:
        return {8}  # the wrappers must be declared, even where nothing is multiplied


@dataclass(frozen=True, kw_only=True)
class ForwardSpec(Spec):
    groups: int = 2  # consumer warpgroups, of 64 rows each
    cut: bool = False  # for few tiles: thread blocks may divide their keys,
    fan: int = 1  # and their rows hold this many heads
    slices: int = 1  # of `dv` columns each, to the output
    q_stages: int = 1
    k_parts: int = 1  # so that a lone stage of keys is loaded again while the rest of it is still being read
    take_turns: bool = True
    paged: bool = False
    merges: bool = False  # into the results that are there
    fp8: bool = False
    producer_registers: int = 40
    consumer_registers: int = 232

    kernel = "forward"
    counts_tiles = True

    @property
    def widths(self) -> set[int]:
        return {self.bn, self.dv}

    @property
    def outer_rows(self) -> int:
        return 64 // self.fan * self.groups

    def constants(self) -> dict[str, int]:
        """The output leaves through shared memory, unless a dense bias, a wide head or more stages take the room."""
        d, dv = (x + -x % 64 for x in (self.d, self.dv))  # in whole panels
        stages = self.q_stages * 64 * self.groups * d + self.stages * self.bn * (d + dv)
        room = self.fp8 or 2 * (stages + 4096 * self.groups) < self.shared_bytes
        return super().constants() | {"stage_out": room and self.streamed is None and not self.merges and self.d <= 256}


@dataclass(frozen=True, kw_only=True)
class Fp8Spec(ForwardSpec):
    """`bf16` is the type of the output."""

    chunk: int  # columns of the output to a product
    fp8: bool = True

    kernel = "forward_fp8"

    def products(self) -> tuple[set[int], str, str]:
        return {self.bn, self.chunk}, "e4m3", "e4m3"


@dataclass(frozen=True, kw_only=True)
class QuantizeSpec(Spec):
    kernel = "quantize"


@dataclass(frozen=True, kw_only=True)
class BackwardSpec(Spec):
    bm: int = 64  # queries to a block
    with_dk: bool = True  # and dQ
    with_dv: bool = True
    stage_dq: bool = True  # dQ leaves through shared memory; otherwise from registers
    cleared: bool = False  # the sum of dQ is cleared and converted by the helpers, so shares need no tickets
    mirrored: bool = False  # tiles go out from the last keys, and stream from their first queries
    adds: bool = False  # whether gradients may be added to what is there
    producer_registers: int = 24
    consumer_registers: int = 240

    kernel = "backward"
    keys_outer = True

    @property
    def widths(self) -> set[int]:
        return {self.bm, self.d, self.dv, 32, 64, 128}

    @property
    def outer_rows(self) -> int:
        return self.bn

    @property
    def inner_rows(self) -> int:
        return self.bm

    @property
    def unclipped(self) -> bool:
        """Whether the sum of dQ has all the kernel's columns. Wide shares are added faster without tests of those."""
        return self.d > 128 or self.bn == 64

    def constants(self) -> dict[str, int]:
        joint = is_joint(self.hooks, self.streamed, self.dropout)
        return super().constants() | {"groups": self.bn // 64, "joint": joint, "unclipped": self.unclipped}


@dataclass(frozen=True, kw_only=True)
class WideBackwardSpec(Spec):
    """For dQ. `bn` is the rows to a block, of whichever side is streamed."""

    kernel = "wide_backward"

    @property
    def widths(self) -> set[int]:
        return {self.bn, self.d // 2}

    @property
    def outer_rows(self) -> int:
        return 64


@dataclass(frozen=True, kw_only=True)
class WideKeysSpec(WideBackwardSpec):
    """For dK and dV."""

    keys_outer = True


@dataclass(frozen=True, kw_only=True)
class TokenForwardSpec(Spec):
    kernel = "token_forward"

    @property
    def widths(self) -> set[int]:
        return {self.bn, 128}


@dataclass(frozen=True, kw_only=True)
class TokenBackwardSpec(Spec):
    exact: bool = False  # see exact_sums.cuh

    kernel = "token_backward"

    @property
    def widths(self) -> set[int]:
        return {64, 128, 256}


@dataclass(frozen=True, kw_only=True)
class DecodeSpec(Spec):
    latent: bool = False
    fp8: bool = False
    raw_stages: int = 1  # of FP8 keys and values that are still to be widened
    q_stages: int = 2
    prefixes: bool = False  # whether a pass over shared prefixes came first
    tokens: bool = False  # whether each query is a sequence, with the keys that it chose

    kernel = "decode"

    def products(self) -> tuple[set[int], str, str]:
        element = super().products()[1]
        return {self.bn, min(self.dv, 256)}, element, "f16" if self.fp8 and not self.latent else element


@dataclass(frozen=True, kw_only=True)
class PrefixesSpec(Spec):
    kernel = "prefixes"


PREFIXES = PrefixesSpec(bf16=True, d=64, dv=64, bn=64)  # one kernel serves all types and dims


def kernel_dims(d: int, dv: int) -> tuple[int, int]:
    return next((dims for dims in HEAD_DIMS if d <= dims[0] and dv <= dims[1]), LATENT_DIMS)


def is_wide(d: int, dv: int) -> bool:
    return max(d, dv) > NARROW_DIM


def streams_bias(d: int, dv: int) -> bool:
    """Whether shared memory has room for blocks of a dense bias."""
    return d <= 128 and dv <= 128


def forward_spec(
    bf16: bool,
    d: int,
    dv: int,
    long: bool = False,
    hooks: Hooks | None = None,
    streamed: int | None = None,
    dropout: bool = False,
    paged: bool = False,
    merges: bool = False,
) -> ForwardSpec:
    slices = ceil_div(dv, NARROW_DIM)
    d, dv = (MAX_HEAD_DIM, NARROW_DIM) if is_wide(d, dv) else kernel_dims(d, dv)
    spec = functools.partial(
        ForwardSpec, bf16=bf16, d=d, dv=dv, hooks=hooks, streamed=streamed, dropout=dropout, paged=paged, merges=merges
    )
    plain = hooks is None and not dropout  # the others need more registers
    match d, dv:
        # A paged sequence must get the same tiles in any batch.
        case 64, _ if long and plain and not paged:
            return spec(bn=64, groups=4, stages=6, q_stages=2, producer_registers=32, consumer_registers=112)
        case 64, _:
            return spec(bn=128, stages=3, q_stages=2)
        case 96 | 128, _ if paged:  # scattered pages take longer to arrive
            return spec(bn=128, stages=3)
        case 96 | 128, _:
            return spec(bn=128, q_stages=2 if streamed is None else 1)
        case 192, 128:
            return spec(bn=128)
        case 192, _ if plain:
            return spec(bn=96)
        case 512, _:
            return spec(bn=64, stages=1, k_parts=4, slices=slices, take_turns=False)
        case _:
            return spec(bn=64, take_turns=False)


def paired(spec: ForwardSpec) -> ForwardSpec:
    """For dense sequences of one tile, at dim 64. Such a tile is mostly its start and its end, which leave the tensor
    cores idle, so two thread blocks share a multiprocessor. Short blocks of keys let their registers fit."""
    registers: dict[str, Any] = {"producer_registers": 32, "consumer_registers": 104}
    return dataclasses.replace(spec, blocks=2, bn=32, stages=4, take_turns=False, arrays=False, **registers)


def with_three_groups(spec: ForwardSpec, narrow: bool = False) -> ForwardSpec:
    """Tiles of 192 rows, for plain, dense calls up to dim 128 whose queries would leave the usual ones partly empty.

    Up to dim 64, two blocks hold 192 keys, or 160 if they are `narrow`.
    """
    spec = dataclasses.replace(spec, groups=3, stages=4, producer_registers=32, consumer_registers=160)
    spec = dataclasses.replace(spec, arrays=False)
    if spec.d > 64:
        return dataclasses.replace(spec, bn=64, q_stages=1)
    return dataclasses.replace(spec, bn=80 if narrow else 96)


def for_selection(spec: ForwardSpec, query_block: int, key_block: int) -> ForwardSpec:
    """With tiles that lie within these blocks. A lone warpgroup leaves half of a multiprocessor to another."""
    spec = dataclasses.replace(spec, bn=math.gcd(spec.bn, key_block))
    if query_block % spec.outer_rows == 0:
        return dataclasses.replace(spec, stages=spec.stages * 2) if spec.bn == 64 and spec.d <= 128 else spec
    sizes: dict[str, Any] = {"groups": 1, "blocks": 2, "bn": 64, "stages": 2 if spec.d > 64 else 4, "q_stages": 2}
    return dataclasses.replace(spec, **sizes, take_turns=False, consumer_registers=216)


def fp8_spec(bf16: bool, d: int, dv: int, hooks: Hooks | None = None, dropout: bool = False) -> Fp8Spec:
    d, dv = kernel_dims(d, dv)
    spec = functools.partial(Fp8Spec, bf16=bf16, d=d, dv=dv, bn=FP8_BLOCK, q_stages=2, hooks=hooks, dropout=dropout)
    if d <= 128 and hooks is None and not dropout:
        return spec(chunk=48 if dv == 96 else 64, groups=3, stages=4, producer_registers=32, consumer_registers=160)
    return spec(chunk=dv if dv <= 128 else 64)


def quantize_spec(bf16: bool, d: int, dv: int) -> QuantizeSpec:
    d, dv = kernel_dims(d, dv)
    return QuantizeSpec(bf16=bf16, d=d, dv=dv, bn=FP8_BLOCK)


def is_joint(hooks: Hooks | None, streamed: int | None, dropout: bool) -> bool:
    """Whether a backward needs the scores and dP at once. Otherwise it takes its exponentials while dP is running."""
    return dropout or (hooks is not None and hooks.score is not None and not (streamed is None and only_shifts(hooks)))


def backward_spec(
    bf16: bool,
    d: int,
    dv: int,
    hooks: Hooks | None = None,
    streamed: int | None = None,
    dropout: bool = False,
    adds: bool = False,
    cleared: bool = False,
    mirrored: bool = False,
) -> BackwardSpec:
    d, dv = kernel_dims(d, dv)
    spec = functools.partial(BackwardSpec, bf16=bf16, d=d, dv=dv, hooks=hooks, streamed=streamed, dropout=dropout)
    spec = functools.partial(spec, adds=adds, cleared=cleared, mirrored=mirrored)
    if (d, dv) == (192, 128) and hooks is None and not dropout:
        return spec(bn=128, stage_dq=False)
    if d > 128:
        return spec(bn=128, with_dv=False, stages=1, stage_dq=False)
    # Over dim 64, a tall block keeps only the 16-bit P, whose float16 form is too coarse for long sequences.
    tall = d == 64 or (bf16 and not is_joint(hooks, streamed, dropout))
    return spec(bn=128, bm=128 if tall else 64, stage_dq=streamed is None)


def with_small_tiles(spec: BackwardSpec) -> BackwardSpec:
    """Of 64 by 64, up to dim 128, for a Selection of such blocks."""
    return dataclasses.replace(spec, bn=64, bm=64, blocks=2, stage_dq=False, consumer_registers=232)


def dv_spec(spec: BackwardSpec) -> BackwardSpec:
    """The kernel for the dV that `spec` leaves out."""
    return dataclasses.replace(spec, with_dk=False, with_dv=True, stages=2, cleared=False, mirrored=False)


def wide_backward_specs(
    bf16: bool, hooks: Hooks | None = None, dropout: bool = False
) -> tuple[WideBackwardSpec, WideBackwardSpec]:
    """Of dQ, and of dK and dV."""
    traits: dict[str, Any] = {"bf16": bf16, "d": MAX_HEAD_DIM, "dv": MAX_HEAD_DIM, "hooks": hooks, "dropout": dropout}
    return WideBackwardSpec(**traits, bn=32), WideKeysSpec(**traits, bn=32)


def token_forward_spec(bf16: bool) -> TokenForwardSpec:
    """Three stages of more keys would not fit."""
    return TokenForwardSpec(bf16=bf16, d=LATENT_DIMS[0], dv=LATENT_DIMS[1], bn=48, stages=3)


def token_backward_spec(bf16: bool, exact: bool = False) -> TokenBackwardSpec:
    return TokenBackwardSpec(bf16=bf16, d=LATENT_DIMS[0], dv=LATENT_DIMS[1], bn=64, exact=exact)


def decode_spec(
    bf16: bool,
    d: int,
    dv: int,
    fp8: bool = False,
    hooks: Hooks | None = None,
    dropout: bool = False,
    prefixes: bool = False,
    tokens: bool = False,
) -> DecodeSpec:
    d, dv = kernel_dims(d, dv)
    spec = functools.partial(DecodeSpec, bf16=bf16, d=d, dv=dv, bn=64, hooks=hooks, dropout=dropout, prefixes=prefixes)
    if (d, dv) == LATENT_DIMS:
        return spec(latent=True, fp8=fp8, q_stages=1, tokens=tokens)
    # Keys load faster than one warpgroup takes them in if their blocks are small, or if it has functions to evaluate.
    # And what shared prefixes leave of a sequence is mostly its start and its end. Two thread blocks then share a
    # multiprocessor, if their registers allow.
    light = not dropout and (hooks is None or (are_short(hooks) and not fp8))
    if light and d == 64:
        return spec(blocks=2, fp8=fp8, stages=2 if fp8 else 5, raw_stages=4 if fp8 else 1)
    if light and d <= 128 and (d == 96 or fp8 or prefixes or hooks):
        return spec(blocks=2, fp8=fp8, q_stages=1 if fp8 else 2, raw_stages=2)
    if fp8:
        return spec(fp8=True, stages=3 if d <= 128 else 2 if dv <= 128 else 1, raw_stages=5 if d <= 128 else 3)
    return spec(stages=8 if d == 64 else 4 if dv <= 128 else 2)


def is_long(query_length: int, packed: bool = False) -> bool:
    """Whether sequences of this mean length fill the taller forward tile well enough to gain from it."""
    return query_length >= 512 if packed else query_length > 128


def forward_section(multiprocessors: int, queries_per_key: int, shares_keys: bool) -> int:
    """Tiles to a section. Every block steps through every section, so they grow where their keys are few."""
    return min(multiprocessors * max(queries_per_key, 1), 2048) if shares_keys else 2048


def backward_sections(multiprocessors: int, fan: int, chained: bool) -> tuple[int, int]:
    """Tiles to a section, and to the last one. Each streams `fan` heads, whose sums of dQ must stay in L2."""
    if chained:  # ordered shares wait less when the tiles of a head start further apart
        return 3 * multiprocessors // 2, 3 * multiprocessors // 2
    return max(multiprocessors // (2 * fan), 16), 3 * multiprocessors // 2


def crowd(tile_keys: int) -> int:
    """From how many tiles to a block of queries two more passes over its sum of dQ cost less than tickets."""
    return 4096 // tile_keys + 1


def clears_dq(spec: BackwardSpec, keys: int) -> bool:
    """Whether, with this many keys to a typical query and no mask, a kernel without any tickets is faster still.

    Where dQ leaves through its step's inputs, a wait for a ticket also holds up the next load.
    """
    return spec.d <= 128 and keys >= (2048 if spec.bm == 128 else 4096)


def mirrors(triangular: bool, group: int, tiles: int, multiprocessors: int) -> bool:
    """Whether ordered sums should run from the last keys to the first.

    In a causal triangle each tile is then a step behind the one it follows, and never waits. But the longest tiles go
    out last, which takes many of them to make up for. A tile that sums a group of heads is longer, and waits little.
    """
    return triangular and group == 1 and tiles >= 6 * multiprocessors


def cuts_tokens(tiles: int, keys: int, multiprocessors: int) -> bool:
    """Whether whole tiles, with lists of so many keys, would leave too much of the card idle.

    The decode kernel cuts them evenly. But it is a tenth slower, and its merge takes as long as 1,700 keys do.
    """
    return (ceil_div(tiles, multiprocessors) - 1.1 * tiles / multiprocessors) * keys > 1700


def few_queries(group: int, packs: bool) -> int:
    """Up to how many queries a sequence is better served by the decode kernel, if `group` heads share a key head.

    That kernel has 64 rows. The forward has twice as many, if it `packs` heads into them too.
    """
    return max(64 // group, 1 if packs else 16)


@functools.lru_cache(maxsize=1024)
def decode_teams(items: int, batch: int, multiprocessors: int) -> tuple[int, int]:
    """How many of a sequence's items the decode kernel takes side by side, and how many such teams there are.

    Memory is the limit, so a twentieth of the card may idle if that makes teams larger, or spares sequences a cut.
    """
    least = multiprocessors - multiprocessors // 20
    size = max(n for n in (1, 2, 4, 8, 16) if items % n == 0 and multiprocessors // n * n >= least)
    counts = range(multiprocessors // size, (least - 1) // size, -1)
    return size, next((count for count in counts if batch * items // size % count == 0), counts[0])
