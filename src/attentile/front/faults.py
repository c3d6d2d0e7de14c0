"""How a GPU reports a bad index value, without any call waiting for it.

A kernel that finds one fills the rows concerned with NaN and writes one word to the mailbox, which lies in host memory
that the GPU can reach. Every call looks at the mailbox before it starts, and raises what it finds there. The word is
`code + number`: the code stands for an error and its text, and the number fills the gap in that text.
"""

import contextlib
import ctypes
import functools
import os
import threading
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from attentile.core.layout import Names
from attentile.jit import driver

NUMBERS = 1 << 32  # a number is below this, and each code is a multiple of it

_LATE = (
    "The GPU found this after the call had returned, and made the rows concerned NaN. "
    "Set ATTENTILE_CHECK=1 to stop at the call itself"
)
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("", "0", "false", "no", "off"), False)


class Fault(NamedTuple):
    error: type[Exception]
    text: str  # with `{}` where the number goes


BAD_LIST = Fault(ValueError, "a Selection's indices had a value out of range for row {} of the queries")


class _Mailbox:
    word = ctypes.c_int64()  # stays 0 until `mailbox` puts it on memory that kernels write to
    tensor: Tensor | None = None
    lock = threading.Lock()
    codes: ClassVar[dict[tuple[Fault, ...], int]] = {}
    faults: ClassVar[list[Fault | None]] = [None]  # by code; 0 means that all is well


def code(*faults: Fault) -> int:
    """The code of the first of these faults. That of each next one is NUMBERS more."""
    with _Mailbox.lock:
        if faults not in _Mailbox.codes:
            _Mailbox.codes[faults] = len(_Mailbox.faults) * NUMBERS
            _Mailbox.faults += faults
        return _Mailbox.codes[faults]


@functools.cache
def layout_code(names: Names) -> int:
    """The code of the first fault that a kernel may report of the index tensors, or of a Selection."""
    offsets = "did not start at 0, decreased or passed the tensor's end at sequence {}"
    count = "was negative or too large for sequence {}"
    texts = (*(offsets, count, count) * 2, count, "had a number outside the pool for sequence {}")
    return code(*(Fault(ValueError, f"{x} {text}") for x, text in zip(names, texts, strict=True)), BAD_LIST)


def mailbox() -> Tensor:
    """`(1,)`, int64. Any GPU's kernels may store `code + number` to it, and so may Triton's interpreter."""
    if _Mailbox.tensor is None:
        with _Mailbox.lock:
            if _Mailbox.tensor is None:
                tensor = _reachable_word()
                _Mailbox.word, _Mailbox.tensor = ctypes.c_int64.from_address(tensor.data_ptr()), tensor
    return _Mailbox.tensor


def raise_reported() -> None:
    """Raises the fault that a kernel has reported since the last one was raised, if there is any."""
    if not _Mailbox.word.value:
        return
    # Launches that are still queued may report the same fault, as each layer of a model does. It is raised once.
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    with _Mailbox.lock:
        (place, number), _Mailbox.word.value = divmod(_Mailbox.word.value, NUMBERS), 0
    if fault := _Mailbox.faults[place]:  # unless another thread has taken it
        raise fault.error(f"in an earlier attentile call, {fault.text.format(number)}. {_LATE}")


def checking(x: Tensor) -> bool:
    """Whether to wait for the GPU and check at once. A graph that is being captured cannot."""
    return check_is_on() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def check_is_on() -> bool:
    value = os.environ.get("ATTENTILE_CHECK", "")
    wanted = _SWITCH.get(value.strip().lower())
    if wanted is None:
        raise ValueError(f"ATTENTILE_CHECK must be 1, true, yes or on, or 0, false, no or off; got {value!r}")
    return wanted


def _reachable_word() -> Tensor:
    if not torch.cuda.is_available():
        return torch.zeros(1, dtype=torch.int64, device="cpu")
    # A process's first call may be one that a graph captures.
    with contextlib.nullcontext() if torch.version.hip else driver.outside_capture():
        return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)


def _forget_mailbox() -> None:
    """A forked child has no GPU, and may not have the pinned memory either."""
    _Mailbox.word, _Mailbox.lock = ctypes.c_int64(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_mailbox)
