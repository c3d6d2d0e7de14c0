"""A step's index tensors: where its new tokens go, and which pages its queries read.

They are packed end to end on the host, so that one copy takes them to the device. The page table has a row for each
sequence and is as wide as the longest one. Sending all of it would cost sequences times that length, so it is sent as
a block of its first columns, and then the tails of the few rows that are longer. Entries that no sequence uses keep
whichever page numbers they had.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attentile.kvcache import trees
from attentile.kvcache.device import WorkQueue
from attentile.kvcache.holding import Holding
from attentile.kvcache.progress import SPARE_SLOT, Progress

_ENTRIES_PER_COPY = 4096  # the host packs about this many entries in the time that it takes to start one more copy


class Shape(NamedTuple):
    sequences: int
    tokens: int
    width: int  # pages to a sequence
    even: bool  # whether all sequences have as many queries. The host then knows which kernel they need.
    nodes: int = 0  # of its largest tree

    @property
    def vector_sizes(self) -> list[int]:
        """Of the serial number, slots, lengths, positions, cu_seqlens, evicted tokens and trees, as they are packed."""
        batch = self.sequences
        return [1, self.tokens, batch, self.tokens, batch + 1, batch, batch * trees.row_size(self.nodes)]


class Packed(NamedTuple):
    """A step's indices on the device."""

    vectors: Tensor  # end to end, as in `Shape.vector_sizes`
    block: Tensor  # (sequences, columns): the table's first columns
    tails: list[tuple[int, Tensor]]  # the rest of each longer row, after that row's number

    def write_table(self, table: Tensor) -> None:
        columns = self.block.shape[1]
        table[:, :columns] = self.block
        for row, tail in self.tails:
            table[row, columns : columns + len(tail)] = tail


def pack(grown: Sequence[tuple[Holding, int]], shape: Shape, page_size: int, serial: int, queue: WorkQueue) -> Packed:
    """Sends a step's indices to the device.

    Args:
        grown: each sequence, already extended, and its count of new tokens.
        shape: may be larger than they need. The other sequences are empty, and the other rows go to the spare slot.
    """
    batch, columns = shape.sequences, _block_columns([len(x.pages) for x, _ in grown], shape.sequences)
    positions, slots, ends = array("q"), array("q"), array("q", [0])
    lengths, evicted, block, tails = _zeros(batch), _zeros(batch), _zeros(batch * columns), {}
    for b, (holding, count) in enumerate(grown):
        pages, held = holding.pages, holding.length - holding.evicted
        if holding.tree:
            positions.extend(trees.positions(holding)[len(holding.tree) - count :])
        else:
            positions.extend(range(holding.length - count, holding.length))
        slots.extend([pages[n // page_size] * page_size + n % page_size for n in range(held - count, held)])
        ends.append(len(slots))
        lengths[b], evicted[b] = held, holding.evicted
        if len(pages) > columns:
            pages, tails[b] = pages[:columns], memoryview(pages)[columns:].tobytes()
        block[b * columns : b * columns + len(pages)] = pages
    ends.extend([len(slots)] * (batch - len(grown)))
    padding = shape.tokens - len(slots)
    slots.extend([SPARE_SLOT] * padding)

    values = array("q", [serial]) + slots + lengths + positions + _zeros(padding) + ends + evicted
    if shape.nodes:
        values += trees.rows([x for x, _ in grown], batch, shape.nodes)
    sizes = [len(values), len(block), *(len(tail) // values.itemsize for tail in tails.values())]
    values += block
    for tail in tails.values():
        values.frombytes(tail)
    vectors, first, *rest = queue.upload(values).split_with_sizes(sizes)
    return Packed(vectors, first.view(batch, columns), list(zip(tails, rest, strict=True)))


class Tables:
    """Lends page tables to ordinary steps whose rows have tails. Clearing a new one would cost its whole size."""

    def __init__(self, queue: WorkQueue) -> None:
        self._queue = queue
        self._loans: list[tuple[Tensor, Progress]] = []

    def lend(self, shape: Shape, step: Progress) -> Tensor:
        """`(sequences, width)`, the step's own until it ends."""
        size, memory, loans = shape.sequences * shape.width, None, []
        for lent, borrower in self._loans:
            if not borrower.has_ended:
                loans.append((lent, borrower))
            elif memory is None and len(lent) >= size:
                memory = lent
            else:
                self._queue.join(lent)  # it is dropped, and another stream may still be reading it
        if memory is None:
            with torch.inference_mode(False):
                memory = torch.zeros(size + size // 4, dtype=torch.int64, device=self._queue.device)  # rows grow
        self._loans = [*loans, (memory, step)]
        return memory[:size].view(shape.sequences, shape.width)


def _block_columns(widths: list[int], rows: int) -> int:
    """How wide the block must be for the table to be quickest to send."""
    columns = max(widths, default=0)
    least = rows * columns
    if least - sum(widths) > _ENTRIES_PER_COPY:
        longer = 0  # the entries of the rows that would have tails
        for tails, width in enumerate(sorted(widths, reverse=True)):
            if (cost := (rows - tails) * width + longer + tails * _ENTRIES_PER_COPY) < least:
                columns, least = width, cost
            elif tails * _ENTRIES_PER_COPY > least:
                break
            longer += width
    return columns


def _zeros(count: int) -> "array[int]":
    return array("q", [0]) * count
