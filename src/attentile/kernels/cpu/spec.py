"""What is fixed when a CPU kernel is compiled, and the source that this gives."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from attentile.core import structs
from attentile.jit import source
from attentile.kernels.cpu import program
from attentile.variants import C_PRELUDE, Hooks

TYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
BLOCK = 64  # keys to a block

FEW_ROWS = 16  # the most query rows to a KV head that the decode kernel takes
FEW_KEYS = 32  # over no more keys than this, it takes half as many

Kind = Literal["forward", "decode", "backward", "few_backward"]  # the last is for a Selection alone


@dataclass(frozen=True)
class Isa:
    """An instruction set, and the tile that fits its registers."""

    name: str
    flags: tuple[str, ...]
    lanes: int  # fp32 numbers to a register
    vectors: int  # registers across a tile; a product holds four rows of them, one more for loads, and a broadcast
    bf16_dot: bool = False
    amx: bool = False  # whether bf16 products run on the matrix unit
    probe: str = ""  # an instruction that an old assembler would refuse

    @property
    def tile(self) -> int:
        """Query rows to a tile."""
        return self.lanes * self.vectors


AVX2 = Isa("AVX2", ("-mavx2", "-mfma", "-mf16c"), lanes=8, vectors=3)  # all 16 registers
AVX512 = Isa("AVX-512", (*AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"), lanes=16, vectors=4)
# What these two add is written in assembly, and needs no flag. So all three share their fp32 and fp16 kernels.
AVX512_BF16 = dataclasses.replace(
    AVX512, name="AVX-512 with the bf16 dot product", bf16_dot=True, probe="vdpbf16ps %zmm0, %zmm0, %zmm0"
)
AMX = dataclasses.replace(AVX512_BF16, name="AVX-512 with AMX", amx=True, probe="tdpbf16ps %tmm2, %tmm1, %tmm0")
NEON = Isa("NEON", (), lanes=4, vectors=4)


@dataclass(frozen=True)
class Spec:
    """Head dims are not here: they only set the trip counts of loops, so one kernel serves them all."""

    kind: Kind
    dtype: str
    isa: Isa
    hooked: bool = False  # whether it calls a Program and drops out. One such kernel serves every variant.
    fp8: bool = False  # whether K and V are float8_e4m3fn pages
    intel: bool = False  # whether to leave part of the prefetching to Intel's hardware. It changes no result.
    listed: bool = False  # whether it walks a Selection's lists

    @property
    def name(self) -> str:
        marks = "-hooked" * self.hooked + "-fp8" * self.fp8 + "-listed" * self.listed
        return f"cpu-{self.kind}-{TYPES[self.dtype]}{marks}"

    def source(self, file: str | None = None, printed: str = "") -> str:
        paired = self.isa.bf16_dot and self.dtype == "bfloat16"
        amx = paired and self.isa.amx and self.kind in ("forward", "backward")  # few rows would not fill its registers
        flags = {"Paired": paired, "Amx": amx, "Hooked": self.hooked, "Fp8": self.fp8, "Intel": self.intel}
        flags["Listed"] = self.listed
        constants = (
            f"enum class Type {{ {', '.join(TYPES.values())} }};",
            f"constexpr Type kType = Type::{TYPES[self.dtype]};",
            *(f"constexpr bool k{name} = {str(value).lower()};" for name, value in flags.items()),
            f"constexpr int kLanes = {self.isa.lanes}, kVectors = {self.isa.vectors};",
            f"constexpr int kBlock = {BLOCK}, kFewRows = {FEW_ROWS}, kFewKeys = {FEW_KEYS};",
        )
        generated = {"spec.hpp": "\n".join(constants), "prelude.h": C_PRELUDE.read_text(), "printed.hpp": printed}
        return source.assemble(Path(__file__).with_name("cpp") / f"{file or self.kind}.hpp", generated)


def decodes(rows: int, keys: int) -> bool:
    """Whether a sequence goes to the decode kernel. `rows` are its query rows to a KV head. Mirrors cpp/problem.hpp."""
    return rows <= (FEW_ROWS // 2 if keys <= FEW_KEYS else FEW_ROWS)


def program_source(hooks: Hooks, isa: Isa) -> str:
    """A variant's own library, which is the same for every kernel of an instruction set."""
    return Spec("forward", "float32", isa).source("program_library", program.source(hooks))


@functools.cache
def declarations(kind: Kind) -> structs.Source:
    """The structs that such a kernel takes, which are the same for every Spec."""
    return structs.Source(Spec(kind, "float32", AVX2).source())
