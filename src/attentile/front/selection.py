"""`Selection`: a mask that lists each query's keys."""

from typing import Any

import torch
from torch import Tensor

from attentile.core.selection import Lists, within_range
from attentile.front.arguments import check_indices, describe, is_integer


class Selection(Lists[Tensor]):
    """The keys that each query has chosen. Give it as `mask=`; time and memory then follow the keys chosen.

    Query row `i` keeps key `j` if `j // key_block` is in list `i // query_block`. A list is a set: its order is free, a
    repeat counts once, and -1, anywhere, is nothing. Any other value must name a block that starts before the end of
    its sequence, or the call raises ValueError. On a GPU that list's rows are NaN, and it is the next call that raises.

    Each call reads the values that `indices` has at the time. `selection & mask` keeps what both keep.

    Args:
        indices: int32 or int64, `(B or 1, Hs, ceil(Lq / query_block), K)`. `Hs` is 1, `Hk` or `H`: all heads share a
            list, those of a key head do, or none do. For packed queries it is `(Hs, Tq, K)`, and keys count from their
            sequence's start. In pages they are positions, which count evicted tokens too.
        query_block: how many queries share a list. Packed queries have one each.
        key_block: how many keys an index stands for.
    """

    def __init__(self, indices: Tensor, *, query_block: int = 1, key_block: int = 1) -> None:
        check_indices("indices", indices, getattr(indices, "device", torch.device("cpu")))
        if indices.is_nested or indices.layout != torch.strided:
            raise TypeError(f"indices must be a dense tensor, got {describe(indices)}")
        super().__init__(indices, block_size("query_block", query_block), block_size("key_block", key_block))

    def __and__(self, other: Any) -> "Selection":
        if not (callable(other) or isinstance(other, (Tensor, Selection)) or hasattr(other, "kv_indices")):
            raise TypeError(f"`&` joins a Selection to a mask function, tensor or BlockMask, got {describe(other)}")
        return self.joined(other)

    __rand__ = __and__


def block_size(name: str, size: int) -> int:
    if not is_integer(size):
        raise TypeError(f"{name} must be an int, got {describe(size)}")
    return within_range(name, size)
