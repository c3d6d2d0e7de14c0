"""A plan: the buffers and launches of one call, complete but for the addresses of its arrays.

Arrays go by name. Those of the call have their fields' names, such as "q" and "keys.lengths", or are numbered, as
"captured.0" and "totals.0" are. A plan names its own buffers. A front runs a plan in three steps: it makes what is in
`before`, has the family launch with every name's address, and does what is in `after`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attentile.core.array import Array


class Address(NamedTuple):
    """A hole in a kernel's arguments: the address of the array of this name, plus `offset` bytes."""

    name: str
    offset: int = 0


class Descriptor(NamedTuple):
    """A hole for a TMA descriptor of the array of this name. Axes are of 16-bit elements, innermost first."""

    name: str
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]


class Size(NamedTuple):
    """A number in a kernel's arguments that `Plan.stretch` may replace by its own number `place`."""

    place: int
    value: int


Hole = Address | Descriptor | Size


class Arguments(NamedTuple):
    """The bytes of a kernel's struct, and its holes by their offsets in those bytes."""

    data: bytes
    holes: tuple[tuple[int, Hole], ...]


class Launch(NamedTuple):
    spec: Any  # the family's record of what is fixed at compile time
    function: str
    arguments: Arguments
    geometry: Any  # the family's own: a GPU's grid, or a CPU's estimate of the work


class Buffer(NamedTuple):
    name: str
    array: Array
    fill: float | None = None  # None leaves it uninitialised


class Copy(NamedTuple):
    """A new contiguous array: `source` times `factor`, in this type, its last axis cut or filled up with zeros."""

    name: str
    array: Array
    source: str
    factor: float = 1.0


class Add(NamedTuple):
    """Adds the array `part` to the array `total`."""

    total: str
    part: str


class Sum(NamedTuple):
    """Sets the array `total` to the sum of the rows of `rows`, in their order. Those may be longer than it is."""

    total: str
    rows: str


class Stretch(NamedTuple):
    """Lets a plan serve the same call on keys and values of another length, as a cache that grows has at each step."""

    lengths: range
    by_entry: bool  # whether there are several batch entries,
    by_head: bool  # and several key heads. An axis with a lone index has no stride to keep.
    unit: int  # elements to 16 bytes, in which strides are counted

    def sizes(self, length: int, k_strides: tuple[int, ...], v_strides: tuple[int, ...]) -> list[int] | None:
        """The numbers for the plan's `Size`s, or None if it cannot serve."""
        numbers, unit = [length], self.unit
        for entry, row, head, column in (k_strides, v_strides):
            entry, head = entry if self.by_entry else unit, head if self.by_head else unit
            if column != 1 or (entry | row | head) % unit:
                return None
            numbers += entry // unit, row // unit, head // unit
        return numbers if length in self.lengths else None


class Plan(NamedTuple):
    before: tuple[Buffer | Copy, ...]
    launches: tuple[Launch, ...]
    after: tuple[Copy | Add | Sum, ...]
    results: tuple[str, ...]  # out and the LSE; or dq, dk, dv and the gradients of the wanted captured arrays
    stretch: Stretch | None = None
    optional: tuple[str, ...] = ()  # results that the kernels leave out if their address is 0

    @property
    def names(self) -> set[str]:
        """All that its holes ask for."""
        return {x.name for launch in self.launches for _, x in launch.arguments.holes if not isinstance(x, Size)}


class Operand(NamedTuple):
    name: str
    array: Array

    def address(self, offset: int = 0) -> Address:
        return Address(self.name, offset)


def address(name: str, array: Array | None) -> Address | None:
    """Of one of the call's optional arrays."""
    return None if array is None else Address(name)


class Draft:
    """A plan while it is being made."""

    def __init__(self) -> None:
        self.before: dict[str, Buffer | Copy] = {}
        self.launches: list[Launch] = []
        self.after: list[Copy | Add | Sum] = []

    def buffer(self, name: str, dtype: str, *shape: int, fill: float | None = None) -> Operand:
        self.before[name] = buffer = Buffer(name, Array.new(dtype, *shape), fill)
        return Operand(name, buffer.array)

    def output(self, into: Array | None, dtype: str, *shape: int, fill: float | None = None) -> Operand:
        """The call's `into`, or a buffer if that is None or narrower. The front fills `into` where that is needed."""
        if into is None or into.shape != shape:
            return self.buffer("out", dtype, *shape, fill=fill)
        return Operand("into", into)

    def copy(self, x: Operand, dtype: str | None = None, width: int | None = None, factor: float = 1.0) -> Operand:
        *sizes, last = x.array.shape
        array = Array.new(dtype or x.array.dtype, *sizes, width or last)
        name = f"{x.name} as {array.dtype}, {array.shape[-1]} wide, times {factor}"
        self.before[name] = Copy(name, array, x.name, factor)
        return Operand(name, array)

    def contiguous(self, x: Operand, dtype: str) -> Operand:
        return x if x.array.dtype == dtype and x.array.contiguous else self.copy(x, dtype)

    def cropped(self, x: Operand, width: int) -> Operand:
        """A result without the columns that filled its rows up."""
        if x.array.shape[-1] == width:
            return x
        return self._copied_last(x, Array.new(x.array.dtype, *x.array.shape[:-1], width))

    def converted(self, x: Operand, dtype: str) -> Operand:
        """A result in this type."""
        return x if x.array.dtype == dtype else self._copied_last(x, Array.new(dtype, *x.array.shape))

    def _copied_last(self, x: Operand, array: Array) -> Operand:
        copy = Copy(f"{x.name}, finished", array, x.name)
        self.after.append(copy)
        return Operand(copy.name, array)

    def include(self, other: "Draft", names: Mapping[str, str]) -> None:
        """Takes in the buffers and launches of a draft without copies, whose arrays go by these other names here."""

        def renamed(hole: Hole) -> Hole:
            return hole if isinstance(hole, Size) else hole._replace(name=names.get(hole.name, hole.name))

        self.before |= {names[name]: x._replace(name=names[name]) for name, x in other.before.items()}
        for launch in other.launches:
            holes = tuple((offset, renamed(hole)) for offset, hole in launch.arguments.holes)
            self.launches.append(launch._replace(arguments=launch.arguments._replace(holes=holes)))

    def finish(self, *results: Operand, stretch: Stretch | None = None, optional: tuple[str, ...] = ()) -> Plan:
        steps = tuple(self.before.values()), tuple(self.launches), tuple(self.after)
        return Plan(*steps, tuple(x.name for x in results), stretch, optional)
