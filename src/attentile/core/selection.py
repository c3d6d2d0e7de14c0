"""What a `Selection` is in either front: lists of keys, two block sizes, and the masks that are joined to it."""

from typing import Any, Generic, TypeVar

from attentile.core.call import Description, T
from attentile.core.layout import MAX_POSITION

_Self = TypeVar("_Self", bound="Lists[Any]")


class Lists(Generic[T]):
    """A front's subclass checks the arguments' types, and takes the block sizes as keywords."""

    def __init__(self, indices: T, query_block: int, key_block: int) -> None:
        if len(indices.shape) not in (3, 4):
            raise ValueError(
                f"indices must be (B, Hs, lists, K), or (Hs, Tq, K) for packed queries; got {tuple(indices.shape)}"
            )
        if len(indices.shape) == 3 and query_block != 1:
            raise ValueError(f"packed queries have a list each, so query_block must be 1; got {query_block}")
        self.indices, self.query_block, self.key_block = indices, query_block, key_block
        self.masks: tuple[Any, ...] = ()  # what `&` has joined to it

    def with_indices(self: _Self, indices: Any) -> _Self:
        """The same blocks and joined masks, with other lists."""
        twin = type(self)(indices, query_block=self.query_block, key_block=self.key_block)
        twin.masks = self.masks
        return twin

    def joined(self: _Self, mask: Any) -> _Self:
        if isinstance(mask, Lists):
            raise TypeError("a call takes one Selection: `&` joins it to a mask function or tensor, not to another")
        twin = self.with_indices(self.indices)
        twin.masks = (*self.masks, mask)
        return twin

    def count(self, problem: Description[Any]) -> int:
        """The lists that each entry and head of the problem needs."""
        return (problem.q.shape[1] + self.query_block - 1) // self.query_block  # type: ignore[no-any-return]

    def misfit(self, problem: Description[Any]) -> ValueError:
        (entries, rows, heads, _), kv_heads = problem.q.shape, problem.k.shape[2]
        need = f"(Hs, Tq, K), here (Hs, {rows}, K)"
        if problem.queries.offsets is None:
            need = f"(B or 1, Hs, ceil(Lq / query_block), K), here ({entries} or 1, Hs, {self.count(problem)}, K)"
        return ValueError(
            f"the Selection's indices must be {need}, with an Hs of 1, Hk ({kv_heads}) or H ({heads}); "
            f"got shape {tuple(self.indices.shape)}"
        )

    def __repr__(self) -> str:
        sizes = f"query_block={self.query_block}, key_block={self.key_block}"
        return f"Selection(indices of {tuple(self.indices.shape)}, {sizes})" + " & a mask" * len(self.masks)


def within_range(name: str, size: int) -> int:
    """Of a block."""
    if not 1 <= size <= MAX_POSITION:
        raise ValueError(f"{name} must be from 1 to 2^29 - 1, got {size}")
    return int(size)
