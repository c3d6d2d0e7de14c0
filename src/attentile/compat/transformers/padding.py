"""Finds the padding in an `attention_mask` on the host. That takes one copy from the device, and no kernel."""

import ctypes
import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from attentile.core.layout import Spans
from attentile.front import private


@dataclasses.dataclass
class Padding:
    """What the host has read of a caller's `attention_mask`."""

    given: Tensor
    real: Tensor  # the same, as booleans
    values: bytes  # those, row after row


class Extents(NamedTuple):
    """Each row's keys, from its first real token to its last."""

    skips: list[int]
    lengths: list[int]
    gaps: bool  # whether any padding lies between those

    def spans(self, batch: int, device: torch.device) -> Spans:
        rows = [x * (batch // len(x)) for x in (self.skips, self.lengths)]
        both = torch.tensor(rows, dtype=torch.int32, device="cpu")
        skips, lengths = both.to(device, non_blocking=device.type == "cuda").unbind()
        return Spans(None, skips, lengths, skips) if any(self.skips) else Spans(None, None, lengths)


def read(*booleans: Tensor) -> list[bytes]:
    """The elements of each, in one wait for the GPU."""
    joined = (torch.cat([x.flatten() for x in booleans]) if len(booleans) > 1 else booleans[0].flatten()).cpu()
    if private.is_transformed():  # the tensors of torch.func have no memory of their own
        values = bytes(joined.tolist())
    else:
        joined = joined.contiguous()
        values = ctypes.string_at(joined.data_ptr(), joined.numel())
    parts, start = [], 0
    for x in booleans:
        parts.append(values[start : (start := start + x.numel())])
    return parts


def extents(values: bytes, width: int, columns: range) -> Extents:
    """Within these columns of rows of `width` booleans."""
    skips, lengths, gaps = [], [], False
    for row in range(0, len(values), width):
        start, stop = row + columns.start, row + min(columns.stop, width)
        first, last = values.find(1, start, stop), values.rfind(1, start, stop)
        skips.append(max(first - start, 0))
        lengths.append(0 if first < 0 else last + 1 - first)
        gaps = gaps or (first >= 0 and values.find(0, first, last) >= 0)
    return Extents(skips, lengths, gaps)
