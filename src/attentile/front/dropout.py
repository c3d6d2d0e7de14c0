"""Counter-based dropout: whether an element is kept is a hash of the seed and of where it is, so no mask is stored.

Each row and each column has a well-mixed 32-bit key, and an element costs six instructions in either layout. This is
the reference; the preludes compute the same bits.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attentile.front.private import compile_time, has_memory_budget
from attentile.front.problem import Problem

_SEEDS = 1 << 62
_WORD = (1 << 32) - 1
_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B  # the multipliers of Chris Wellons's lowbias32 hash (public domain)


def keep(problem: Problem, b: Tensor, h: Tensor, query_position: Tensor, key_position: Tensor) -> Tensor:
    """The indices are integer tensors that broadcast together."""
    assert problem.seed is not None
    low, high = problem.seed[0] & _WORD, problem.seed[0] >> 32 & _WORD
    sequence = _mix(_mix(low + b.long()) ^ high)
    head = _mix(sequence + (h.long() + 1) * 0x9E3779B9)
    row = _mix(_mix(query_position.long() + head) ^ _mix(head ^ low))
    column = _mix(_mix(key_position.long() + high) ^ sequence)
    x = (row ^ column) * _FIRST & _WORD
    return (x ^ x >> 15) * _SECOND & _WORD >= problem.dropout_threshold


def draw_seed(q: Tensor) -> Tensor:
    """An ordinary random operation, which CUDA graphs, torch.compile and checkpointing all know how to replay."""
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()) or _exporting():
        return _seed(q.device)
    # Under a memory budget, the compiler may run any operation again in the backward. Only inside a checkpoint does it
    # then restore the generator, and so draw the same seed. But it fails to save a generator's state beside a mesh.
    if type(q).__name__ == "DTensor" and not has_memory_budget():
        return _seed(q.device)
    return checkpoint(_seed, q.device, use_reentrant=False)  # type: ignore[no-any-return]


def fill_seed(empty: Tensor) -> Tensor:
    """Draws what `draw_seed` would, in less time. Only for eager calls."""
    return empty.random_(_SEEDS)


@compile_time
def _exporting() -> bool:
    """Where Dynamo follows this call itself, torch 2.10 and 2.11 always answer yes."""
    return torch.compiler.is_exporting()


def _seed(device: torch.device) -> Tensor:
    # With `generator` named, Inductor leaves the operation as it is, and does not pool its seed with others.
    return torch.randint(_SEEDS, (1,), generator=None, device=device)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * _FIRST & _WORD
    x = (x ^ x >> 15) * _SECOND & _WORD
    return x ^ x >> 16
