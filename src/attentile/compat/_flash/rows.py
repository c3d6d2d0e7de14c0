"""How rows of `(B, L, H, D)` turn, and where in a KV cache they go. Both forms of `transfer` follow these."""

from typing import NamedTuple

import torch
from torch import Tensor

from attentile.compat._flash import indices
from attentile.front import arguments, indexing
from attentile.front.arguments import describe


class Turn(NamedTuple):
    """Row `t` of entry `b` turns by row `first[b] + t * step` of the tables.

    Where the tables have no such row, `check` raises. If it cannot look, the row comes out NaN and is reported.
    """

    cos: Tensor  # (positions, pairs)
    sin: Tensor
    interleaved: bool
    first: Tensor | int
    source: str  # the caller's arguments that `first` comes from
    step: int = 1
    sign: float = 1.0  # -1 turns back

    def positions(self, x: Tensor) -> Tensor:
        """Broadcasts to `x`'s first two dims."""
        first = self.first[:, None] if isinstance(self.first, Tensor) else self.first
        return first + torch.arange(x.shape[1], device=x.device) * self.step

    def per_row(self, offsets: Tensor, rows: int, name: str) -> "Turn":
        """For packed sequences, with each row as an entry of its own. `name` is the caller's for `offsets`."""
        first = indices.locate(offsets, rows, self.first, self.step, 0)[1]
        return self._replace(first=first, source=f"{self.source} and {name}")

    def subject(self) -> str:
        return f"the rotary positions from {self.source}"

    def code(self) -> int:
        """Of the fault that a bad position is."""
        return indices.code(self.subject())

    def back(self) -> "Turn":
        """The transpose, for a backward pass. By then the caller may have advanced `first`."""
        return self._replace(
            first=self.first.clone() if isinstance(self.first, Tensor) else self.first, sign=-self.sign
        )

    def check(self, x: Tensor, names: str = "cos and sin") -> None:
        cos, sin = self.cos, self.sin
        if not all(isinstance(t, Tensor) and t.dim() == 2 and t.is_floating_point() for t in (cos, sin)):
            raise TypeError(f"{names} must be (positions, pairs) of floats, got {describe(cos)} and {describe(sin)}")
        if cos.shape != sin.shape or cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[3]:
            need = f"one shape, with some positions and at most {x.shape[3] // 2} pairs"
            raise ValueError(f"{names} must have {need}; got {tuple(cos.shape)} and {tuple(sin.shape)}")
        arguments.check_device(names, cos, x.device)
        arguments.check_device(names, sin, x.device)
        if x.numel() == 0 or (isinstance(self.first, Tensor) and not indexing.checking(x)):
            return
        low, high = map(int, self.first.aminmax()) if isinstance(self.first, Tensor) else (self.first, self.first)
        high += (x.shape[1] - 1) * self.step
        if low < 0 or high >= cos.shape[0]:
            raise ValueError(f"{names} have {cos.shape[0]} positions, but {self.subject()} go from {low} to {high}")


class Place(NamedTuple):
    """Row `t` of entry `b` becomes key `starts[b] + t` of a sequence.

    An entry that does not fit its sequence's room is dropped whole, and so is a row whose page is not in the cache.
    """

    starts: Tensor
    sequences: Tensor | None  # each entry's row of `table`, or without a table its cache entry. None: b.
    table: Tensor | None
