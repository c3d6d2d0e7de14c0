"""Which layers have stored a step's tokens, and whether the step may still store any.

The host sees every `attend` but those that a CUDA graph replays. So a replay leaves marks on the device, which are sent
to the host when its step ends. Until they arrive, the host does not know whether the replay ran: the step's layers are
"unconfirmed". Later steps go ahead meanwhile, which is safe because a static step's slots hold NaN until it stores.

A set of layers is an int, with bit `n` for layer `n`.
"""

import functools
import itertools
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attentile.kvcache.device import Download, WorkQueue

SPARE_SLOT = -1  # skipped, or written to the pool's last slot, on the page that no sequence holds

_OVER = (
    "this step is over: one of its sequences has been changed, shared or freed since. If the step had not run, take "
    "its tokens back with cache.truncate(sequence, cache.stored(sequence)). Then call extend() for a new step"
)
_serials = itertools.count(1)
_by_serial: "weakref.WeakValueDictionary[int, Progress]" = weakref.WeakValueDictionary()


class Gap(NamedTuple):
    """Some layers never stored the tokens that a step added to a sequence, the first of them at `position`."""

    sequence: int
    position: int
    layers: int

    def __str__(self) -> str:
        first = (self.layers & -self.layers).bit_length() - 1
        return (
            f"layer {first} never stored token {self.position} of sequence {self.sequence}: the forward pass of that "
            "token's step failed, left the layer out, or did not run"
        )


class Replays:
    """The part of a static step that a CUDA graph reads and writes in place of asking the host.

    Args:
        controls: the step's serial number, slots and lengths, end to end, on the device.
        table: its page table, which is only kept alive here.
    """

    def __init__(self, controls: Tensor, table: Tensor, tokens: int, layers: int) -> None:
        self._controls, self._table = controls, table
        self._serial, self._slots, self._lengths = controls[:1], controls[1 : 1 + tokens], controls[1 + tokens :]
        self.marks = controls.new_zeros(layers)  # the serial number of the latest fill that each layer has stored
        self.captured = 0  # the layers that some graph holds

    def capture(self, layer: int) -> None:
        """Adds to the graph that is being captured an operation that marks the layer."""
        self.captured |= 1 << layer
        self.marks[layer : layer + 1].clamp_(min=self._serial)

    def clear_row(self, index: int, tokens: slice) -> None:
        """Turns one sequence's rows into padding."""
        self._slots[tokens].fill_(SPARE_SLOT)
        self._lengths[index].fill_(0)

    def stop(self) -> None:
        """A replay then writes to the spare slot, marks nothing, and fails on its negative lengths."""
        self._controls.fill_(SPARE_SLOT)


class Progress:
    """One ordinary step, or one fill of a static step.

    Args:
        marks: a number for each layer, which is 1 once the host has seen it store, and then the serial number. A
            compiled graph gets them as a tensor, and finds this object by the last. They are reset here.
        counts: each sequence's new tokens, in the order of the step's rows.
        replays: of a static step.

    Attributes:
        gaps: those that earlier steps left in its sequences. Their layers must not attend.
        missing, unconfirmed: the layers that have not stored, and those that a replay may have, as of `refresh`.
    """

    def __init__(
        self, queue: WorkQueue, marks: "array[int]", counts: Mapping[int, int], replays: Replays | None
    ) -> None:
        self.queue, self._marks, self._counts, self._replays = queue, marks, counts, replays
        self.serial, self._layers = next(_serials), len(marks) - 1
        self.gaps: Sequence[Gap] = ()
        self.missing = self.unconfirmed = 0
        # A step is opened once its tensors are filled. It is closed first thing in `end`, which may be interrupted.
        self.is_open = self.has_ended = False
        self._download: Download | None = None
        marks[:] = array("q", [0]) * self._layers + array("q", [self.serial])
        _by_serial[self.serial] = self

    @staticmethod
    def find(marks: Tensor) -> "Progress":
        progress = _by_serial.get(marks.tolist()[-1])
        if progress is None:
            raise ValueError(_OVER)
        return progress

    def store(self, layer: int, marks: "Tensor | array[int]", slots: Tensor, write: Callable[[], None]) -> None:
        """Writes a layer's new tokens, or raises if the layer must not attend. The caller holds the queue's lock.

        Args:
            marks: the step's. A compiler may pass copies of them and of the pages, and keeps both or neither.
            write: stores the layer's new rows at `slots`.
        """
        if not self.is_open:
            raise ValueError(_OVER)
        if self.gaps:
            refuse_gaps(self.gaps, 1 << layer)
        replays = None
        if not self.queue.is_capturing():
            self.queue.join(slots)
        elif (replays := self._replays) is None:
            raise RuntimeError(
                "a CUDA graph cannot capture this step, since its replays would write to the same pages whoever holds "
                "them by then; capture a step from cache.static_step()"
            )
        write()
        if replays is None:
            marks[layer] = 1
        else:
            replays.capture(layer)
            self.queue.captured.add(replays)

    def refresh(self, wait: bool = False) -> None:
        """Brings `missing` and `unconfirmed` up to date. With `wait`, no layer is left unconfirmed."""
        if not self.has_ended:
            unseen = _layers(not x for x in self._marks[:-1]) if 0 in self._marks else 0
            self.unconfirmed = 0 if self._replays is None else unseen & self._replays.captured
            self.missing = unseen & ~self.unconfirmed
            if wait and self._replays is not None and self.unconfirmed:
                self._confirm(self.queue.download(self._replays.marks))
        elif self._download is not None and (wait or self._download.has_arrived()):
            self._confirm(self._download)

    def end(self) -> None:
        """From here on, no call and no replay of the step stores anything."""
        if self.has_ended:
            return
        self.is_open = False
        self.refresh()
        if self._replays is not None and self._replays.captured:
            self._replays.stop()
            self._download = self.queue.download(self._replays.marks) if self.unconfirmed else None
        self.has_ended = True

    def drop(self, sequence: int) -> None:
        """Lets go of a sequence that is about to be freed. A static step goes on without it, and any other ends."""
        if self._replays is None or not self.is_open:
            self.end()
        else:
            self._replays.clear_row(*self._rows[sequence])
            self.gaps = [gap for gap in self.gaps if gap.sequence != sequence]

    @functools.cached_property
    def _rows(self) -> dict[int, tuple[int, slice]]:
        """Each sequence's place in the batch, and its tokens."""
        spans = itertools.pairwise([0, *itertools.accumulate(self._counts.values())])
        return {x: (index, slice(*span)) for index, (x, span) in enumerate(zip(self._counts, spans, strict=True))}

    def _confirm(self, marks: Download) -> None:
        self.missing |= self.unconfirmed & _layers(x != self.serial for x in marks.read())
        self.unconfirmed, self._download = 0, None


def refuse_gaps(gaps: Iterable[Gap], attending: int) -> None:
    """Raises if one of the attending layers would read a token that it never stored."""
    for gap in gaps:
        if lacking := gap.layers & attending:
            raise ValueError(
                f"{gap._replace(layers=lacking)}. For each sequence of the step, take such tokens back with "
                "cache.truncate(sequence, cache.stored(sequence)), and extend it by them again"
            )


def share(marks: "array[int]") -> Tensor:
    """The marks as a CPU tensor on the same memory."""
    with torch.inference_mode(False):  # or a compiled graph could write it in inference mode alone
        return torch.frombuffer(marks, dtype=torch.int64)


def _layers(chosen: Iterable[bool]) -> int:
    return sum(1 << layer for layer, is_chosen in enumerate(chosen) if is_chosen)
