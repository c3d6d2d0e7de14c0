"""For helpers that read index tensors which may hold bad values: the CPU raises at once, and a GPU reports later."""

import functools
import importlib

import torch
from torch import Tensor

from attentile.front import faults, ops
from attentile.front.backends import triton


def checking(x: Tensor) -> bool:
    """Whether index values are checked on the host: on the CPU, or with ATTENTILE_CHECK=1."""
    return ops.is_direct(x) and (x.is_cpu or faults.checking(x))


def report(bad: Tensor, code: int) -> None:
    """Reports the place of the first true element of a vector, if it has one, in plain PyTorch and without waiting."""
    mailbox = faults.mailbox()
    # PyTorch cannot store on a condition, so without a fault the mailbox gets its own word back.
    word = torch.where(bad.any(), code + bad.int().argmax(), mailbox.to(bad.device, non_blocking=True))
    mailbox.copy_(word, non_blocking=True)


def on_triton(x: Tensor) -> bool:
    """Whether to use a kernel in place of many small operations. Inductor fuses those by itself."""
    if torch.compiler.is_compiling() or not x.is_cuda or x.is_neg():
        return False
    return ops.is_addressable(x) and _runs_triton(x.device)


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    if not triton.runs_on(device):
        return False
    try:  # Triton builds its own driver here, for which it needs a C compiler and Python's headers
        importlib.import_module("attentile.front.backends.triton.device").card(device)
    except Exception:
        return False
    return True
