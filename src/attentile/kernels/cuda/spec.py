"""What is fixed when any CUDA kernel is compiled. Each family adds its own choices."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from attentile.core.layout import MAX_POSITION
from attentile.variants import Hooks

MAX_ROWS = 1 << 29  # of a batch entry: sums of rows and band offsets then fit 32 bits
HELPER_THREADS = 256  # to a block of the small kernels around the main ones
STREAM_SLOTS = 4096  # streams, and graphs captured from them, that have tile counters inside a kernel's module
INCLUDE = Path(__file__).with_name("include")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Each field that is a number or a flag is a constant of the same name, in capitals, in the kernel."""

    bf16: bool
    fp32: bool = False  # with neither, float16
    d: int
    dv: int
    bn: int  # keys to a block, or to a backward tile
    hooks: Hooks | None = None
    streamed: int | None = None  # the place in `hooks.loads` of a dense bias that comes through shared memory
    mapped: bool = True  # whether a mask function has a tile map; without, it is evaluated on every block
    dropout: bool = False
    arrays: bool = True  # whether the layout may have index arrays. Without, a tile starts much sooner.

    family: ClassVar[str] = "cuda"
    folder: ClassVar[Path] = INCLUDE
    kernel: ClassVar[str]  # the name of its file in `folder`
    keys_outer: ClassVar[bool] = False
    counts_tiles: ClassVar[bool] = False  # whether its module holds the "counters" of each stream

    @property
    def outer_rows(self) -> int:
        """To a tile."""
        return MAX_ROWS  # a whole sequence

    @property
    def inner_rows(self) -> int:
        """To a block."""
        return self.bn

    @property
    def map_threads(self) -> int:
        """To a tile of the map. A Selection decides its blocks at once, so more would only wait."""
        return 128 if self.hooks and self.hooks.selected else 512

    def constants(self) -> dict[str, int]:
        names = [x.name for x in dataclasses.fields(self) if x.name not in ("hooks", "streamed")]
        own = {name: getattr(self, name) for name in (*names, "keys_outer", "outer_rows", "inner_rows")}
        threads = {"helper_threads": HELPER_THREADS, "map_threads": self.map_threads}
        return own | threads | {"max_position": MAX_POSITION, "stream_slots": STREAM_SLOTS}

    def headers(self) -> dict[str, str]:
        """The text of the files that its family prints for it, by name."""
        return {"wgmma.cuh": ""}
