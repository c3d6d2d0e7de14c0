"""What is fixed when a kernel of this family is compiled. tiles.py chooses the sizes."""

import math
from dataclasses import dataclass
from pathlib import Path

from attentile.kernels.cuda import wgmma
from attentile.kernels.cuda.spec import Spec as CudaSpec
from attentile.variants import graph

MAX_HEAD_DIM = 256


@dataclass(frozen=True, kw_only=True)
class Spec(CudaSpec):
    dim: int  # the call's own head dims, which `d` and `dv` round up
    dim_v: int
    turing: bool = False  # only the instructions of a T4
    tf32: bool = False  # float32 operands are rounded to 11 bits, and not split
    warpgroups: bool = False  # Hopper's products, of four warps together
    warps: int  # to a thread block, or in a backward, to each of its two roles
    stack: int  # warp tiles to a warp
    listed: bool = False  # the keys are those of a Selection's lists
    blocks: int = 1  # that must fit a multiprocessor's registers

    family = "warp"
    folder = Path(__file__).with_name("cuda")

    @property
    def outer_rows(self) -> int:
        return 16 * self.stack * self.warps

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        """The kernel asserts it."""
        raise NotImplementedError

    def pitch(self, columns: int) -> int:
        """The bytes from one row of a matrix in shared memory to the next."""
        if self.warpgroups:
            return 128 * math.ceil(max(self.d, self.dv) / 64)
        vectors = columns // (4 if self.fp32 else 8)
        return 16 * (vectors | 1 if vectors % 8 else vectors)

    def group_products(self, widths: set[int]) -> dict[str, str]:
        """The header with Hopper's products of these widths, which is nearly empty without `warpgroups`."""
        element, used = "bf16" if self.bf16 else "f16", sorted(widths) if self.warpgroups else []
        wrappers = "".join(wgmma.wrappers(x, element, element, 8 * self.pitch(self.d)) for x in used)
        return {"wgmma.cuh": f"#define HAS_WARPGROUPS {int(self.warpgroups)}\n{wrappers}"}

    def constants(self) -> dict[str, int]:
        return super().constants() | {"shared_bytes": self.shared_bytes}


@dataclass(frozen=True, kw_only=True)
class ForwardSpec(Spec):
    grain: int  # a warp computes a multiple of this many of a block's columns
    few: bool = False  # for few tiles: their rows hold several heads, and they may divide their keys
    paged: bool = False
    fp8: bool = False  # of the pages

    kernel = "forward"

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        return self.bytes_for(self.outer_rows, self.bn)

    def bytes_for(self, queries: int, keys: int) -> int:
        return (queries + keys) * self.pitch(self.d) + keys * (self.pitch(self.dv) + 8 * self.listed)


@dataclass(frozen=True, kw_only=True)
class ShortSpec(ForwardSpec):
    """`warps` is the most that a launch may have, and `bn` the keys to a step of the softmax."""

    mapped: bool = False

    kernel = "forward_short"

    def headers(self) -> dict[str, str]:
        return self.group_products({self.dv, *range(self.grain, self.bn + 1, self.grain)})


@dataclass(frozen=True, kw_only=True)
class BackwardSpec(Spec):
    bm: int  # queries to a block
    stages: int
    held: bool = False  # with one stage, the next block waits in registers
    whole: bool = False  # every sequence's keys are one tile
    ordered: bool = False  # dQ is summed in an order that repeats
    sums: bool = False  # a thread block takes several sequences, and sums the gradients of captured tensors over them

    kernel = "backward"
    keys_outer = True

    @property
    def inner_rows(self) -> int:
        return self.bm

    @property
    def threads(self) -> int:
        return 64 * self.warps

    @property
    def hands_products(self) -> bool:
        """Whether a derivative of the score function depends on the score."""
        nodes = [self.hooks.slope, *(x.factor for x in self.hooks.gradients)] if self.hooks else []
        return any(x is not None and x.varies & graph.BY_SCORE for x in nodes)

    @property
    def shared_bytes(self) -> int:
        wide = self.fp32 or self.dropout or (self.hooks is not None and self.hooks.score is not None)
        handed = self.bm * ((4 if wide else 2) + 4 * self.hands_products)
        pitches = self.pitch(self.d) + self.pitch(self.dv)
        return self.bn * (pitches + self.pitch(self.bm) + handed) + self.stages * self.bm * (pitches + 16)

    def sums_bytes(self, queries: int) -> int:
        """The shared memory that `sums` adds."""
        return 4 * self.bn * math.ceil(queries / self.bm) * self.bm if self.sums else 0

    def dq_piece(self) -> tuple[int, int]:
        """The warp tiles and the columns of dQ that a warp computes at once.

        Large pieces read the fewest operands, but each warp should have one, and it must fit the registers of dS.
        """
        swizzled = self.pitch(self.d) % 128 == 0
        widths = [x for x in range(16, 65, 16) if self.d % x == 0 and not (swizzled and x == 48)]
        room, warps = max(self.stack * self.bm, 32), self.warps * (2 if self.stages == 1 and not self.held else 1)
        pieces = [(m, x) for m in (1, 2) for x in widths if self.bm % (16 * m) == 0 and m * x <= room]

        def cost(piece: tuple[int, int]) -> int:
            m, n = piece[0], piece[1] // 16
            return math.ceil(self.bm * self.d / (256 * m * n * warps)) * (3 * m * n + m + n)

        return min(pieces, key=cost)

    def constants(self) -> dict[str, int]:
        own = dict(zip(("dq_stack", "dq_columns"), self.dq_piece(), strict=True))
        return super().constants() | own | {"hands_products": self.hands_products}


@dataclass(frozen=True, kw_only=True)
class ListedBackwardSpec(Spec):
    stack: int = 1
    listed: bool = True
    mapped: bool = False
    exact: bool = False  # see exact_sums.cuh
    keys_apart: bool = False  # whether a ChoosersSpec's kernel computes dK and dV

    kernel = "listed_backward"

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        rows, pitches = self.outer_rows, self.pitch(self.d) + self.pitch(self.dv)
        return (rows + self.bn) * pitches + 2 * rows * self.pitch(self.bn) + 8 * self.bn


@dataclass(frozen=True, kw_only=True)
class ChoosersSpec(Spec):
    bm: int  # gathered rows to a step
    stretch: int = 2048  # rows of q to a thread block
    bn: int = 64
    warps: int = 4
    stack: int = 1
    mapped: bool = False

    kernel = "choosers_backward"
    keys_outer = True

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        return (self.bn + 2 * self.bm) * (self.pitch(self.d) + self.pitch(self.dv)) + 32 * self.bm + 4 * self.stretch

    def headers(self) -> dict[str, str]:
        return self.group_products({self.bm, self.d, self.dv})


def kernel_dim(dim: int) -> int:
    """The width of the kernel that runs a head dim."""
    step = 16 if dim <= 96 else 32 if dim <= 192 else 64
    return dim + -dim % step
