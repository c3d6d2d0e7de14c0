"""`out=`: checks the caller's tensor, and has the kernels write to it if they can."""

from collections.abc import Iterable

import torch
from torch import Tensor

from attentile.front import arguments, private
from attentile.front.problem import Problem


def check(out: Tensor, problem: Problem, packed: bool) -> None:
    """All but its place in memory, which a tensor that is being traced does not have."""
    arguments.check_tensor("out", out, arguments.PACKED if packed else arguments.DENSE)
    arguments.check_device("out", out, problem.q.device)
    if out.dtype != problem.result_dtype:
        raise TypeError(f"out must have the output's dtype, {problem.result_dtype}; got {out.dtype}")
    shape = problem.out_shape[1:] if packed else problem.out_shape
    if not all(map(arguments.agree, out.shape, shape)):
        raise ValueError(f"out must have the output's shape, {shape}; got {tuple(out.shape)}")
    if private.is_transformed():
        raise ValueError("a call with out has no derivatives, and cannot run under torch.func or forward-mode AD")
    inputs = problem.q, problem.k, problem.v, problem.sinks, *problem.captured
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (out, *inputs)):
        raise ValueError("a tensor requires grad, but a call with out has no gradients: call it under torch.no_grad()")


def check_memory(out: Tensor, problem: Problem) -> None:
    if out.numel() and any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out must not be an expanded view, whose elements share memory; got strides {out.stride()}")
    for name, x in problem.arrays().items():
        if x.device == out.device and meets(out.data_ptr(), extent(out), [x.data_ptr()], [extent(x)]):
            other = name if name in ("q", "k", "v") else "another input"
            raise ValueError(f"out must not overlap {other} in memory, each taken from its first element to its last")


def is_writable(out: Tensor) -> bool:
    """Whether it is laid out as an output that a back end allocates."""
    return out.is_contiguous() and out.data_ptr() % 16 == 0 and not (out.is_neg() or private.is_lazy_zeros(out))


def extent(x: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    last = sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
    return (last + 1) * x.itemsize if x.numel() else 0


def meets(start: int, size: int, starts: Iterable[int], sizes: Iterable[int]) -> bool:
    """Whether a range of bytes overlaps any of the others."""
    for other, length in zip(starts, sizes, strict=True):
        if start - length < other < start + size and length:
            return size > 0
    return False
