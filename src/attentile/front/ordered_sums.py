"""Deterministic gradients for captured tensors, from kernels that add to them by atomics.

Where many scores add to one element, the order of the atomics changes how the sum rounds. But if every term is a
multiple of one power of two, the quantum, and no sum reaches 2^53 of those, then float64 adds them exactly, in any
order. So the kernels round each term to a quantum, which is chosen here from a bound on the sums.
"""

import math

import torch
from torch import Tensor

from attentile.core.call import Call
from attentile.front.problem import Problem
from attentile.variants import graph

_ONE = graph.constant(1.0, graph.FLOAT)
_MOST_ROWS = 1 << 20  # that add to one element. The quantum is then at most 2^-31 of the largest that a term can be.


def collide(call: Call) -> bool:
    """Whether two scores may add to one element of a captured tensor's gradient. Those of a full bias cannot."""
    gradients = call.hooks(derivatives=True).hooks.gradients
    scores = (call.batch, call.q.shape[2], call.q.shape[1], call.k.shape[1])
    return len({x.buffer for x in gradients}) < len(gradients) or any(
        x.load.index != (graph.B, graph.H, graph.ROW, graph.COLUMN) or call.captured[x.load.slot].shape != scores
        for x in gradients
    )


def quantum(problem: Problem, call: Call) -> Tensor | None:
    """For a backward, without waiting for the device. None if the sums have no useful bound.

    They have one where what is read is only added to the scores, as a bias or a table of positions is, and every row
    is in use. A row's terms are then its weights, which sum to 1, times dP - delta.
    """
    gradients = call.hooks(derivatives=True).hooks.gradients
    if not call.dense or call.quantize or any(x.factor is not _ONE for x in gradients):
        return None
    sizes = {graph.B: call.batch, graph.H: call.q.shape[2], graph.ROW: call.q.shape[1]}
    rows = 0
    for x in gradients:
        own = dict(zip(x.load.index, call.captured[x.load.slot].shape, strict=True))
        rows += math.prod(size for axis, size in sizes.items() if own.get(axis, 0) < size)
    if rows > _MOST_ROWS:
        return None
    assert problem.d_out is not None and problem.out is not None
    # `out` may be of more keys than the call holds.
    bound = (
        call.v.shape[3] * _largest(problem.d_out) * (call.dropout_scale * _largest(problem.v) + _largest(problem.out))
    )
    if problem.d_lse is not None:
        bound += _largest(problem.d_lse)
    exponent = torch.frexp((bound * rows).clamp(min=2.0**-100)).exponent
    return ((exponent - 51).clamp(-126, 100) + 127).mul(1 << 23).view(1).view(torch.float32)


def _largest(x: Tensor) -> Tensor:
    """Of the finite magnitudes. A sum with any other term is not finite, in any order."""
    return x.detach().nan_to_num(0.0, 0.0, 0.0).abs_().amax().double()
