"""`Selection`: a mask that lists each query's keys."""

from typing import Any

import jax

from attentile.core.selection import Lists, within_range
from attentile.jax.arguments import INDICES, array, describe, is_array, is_integer
from attentile.jax.problem import Problem
from attentile.jax.tracing.functions import Mask


class Selection(Lists[jax.Array]):
    """The keys that each query has chosen, for `mask=`. It means what PyTorch's does, in docs/selection.md.

    Args:
        indices: `(B or 1, Hs, ceil(Lq / query_block), K)`, or `(Hs, Tq, K)` for packed queries. It may be traced.
        query_block: how many queries share a list.
        key_block: how many keys an index stands for.
    """

    __array_ufunc__ = None  # so that NumPy leaves `array & selection` to this class

    def __init__(self, indices: jax.Array, *, query_block: int = 1, key_block: int = 1) -> None:
        sizes = _block_size("query_block", query_block), _block_size("key_block", key_block)
        super().__init__(array("indices", indices, INDICES), *sizes)

    def __and__(self, other: Any) -> "Selection":
        if not (callable(other) or is_array(other) or isinstance(other, (Mask, Lists))):
            raise TypeError(f"`&` joins a Selection to a mask function or array, got {describe(other)}")
        return self.joined(other)

    __rand__ = __and__

    def apply(self, problem: Problem) -> None:
        """Puts the lists on the problem. The joined masks are left to the caller."""
        (entries, _, heads, _), packed = problem.q.shape, self.indices.ndim == 3
        whole = self.indices[None] if packed else self.indices
        fits = whole.shape[0] in (1, entries) and whole.shape[1] in (1, problem.k.shape[2], heads)
        if not (fits and packed == (problem.queries.offsets is not None) and whole.shape[2] == self.count(problem)):
            raise self.misfit(problem)
        problem.selection, problem.query_block, problem.key_block = whole, self.query_block, self.key_block


def _block_size(name: str, size: int) -> int:
    if not is_integer(size):
        raise TypeError(f"{name} must be an int, and static under jit; got {describe(size)}")
    return within_range(name, size)
