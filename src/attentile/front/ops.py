"""Sends a checked Problem by the cheapest way that its tensors allow: an operator, autograd, or plain dispatch."""

import dataclasses
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attentile.core.array import Array
from attentile.core.call import Call
from attentile.front import autograd, dispatch, eager, faults, onnx_export, operators, outputs, private
from attentile.front import flops as flops  # it registers its formulas
from attentile.front.operands import split, to_operator
from attentile.front.problem import Problem
from attentile.jit import fingerprint

# Set by attentile.distributed, which lies above the front, as soon as PyTorch's DTensor is loaded.
attend_sharded: Callable[[Problem, str | None], tuple[Tensor, Tensor]] | None = None


def is_dtensor(x: object) -> bool:
    """By name, since its module takes a second to import."""
    return type(x).__name__ == "DTensor"


def is_direct(first: Tensor, *others: Tensor | None) -> bool:
    """Whether nothing compiles, traces or intercepts a call on these, so that their values are there to be read."""
    return not torch.compiler.is_compiling() and operators.are_plain(first, *others)


def is_addressable(x: Tensor) -> bool:
    """Whether a kernel may also take it without an operator or an autograd.Function in between."""
    return is_direct(x) and not private.is_transformed()


def attend(problem: Problem, backend: str | None) -> tuple[Tensor, Tensor]:
    """The output and the LSE. They are differentiable, unless the keys are paged or FP8."""
    dispatch.check_name(backend)
    inputs = _inputs(problem)
    if not problem.differentiable:
        _refuse_derivatives(problem, inputs)
    results: Sequence[Tensor]
    if private.is_transformed():
        results = autograd.attend(problem, backend)
    elif torch.compiler.is_compiling() and onnx_export.is_running():
        results = onnx_export.attend(problem)
    elif torch.compiler.is_compiling() or not operators.are_plain(*problem.arrays().values()):
        tensors, settings = split(problem, backend)
        if any(is_dtensor(x) for x in tensors):
            assert attend_sharded is not None
            return attend_sharded(problem, backend)
        results = operators.attention(*to_operator(tensors, settings))
    elif torch.is_grad_enabled() and private.any_requires_grad(*inputs):
        results = eager.attend(problem, backend)
    else:
        results = dispatch.forward(problem, backend)
    return results[0], results[1]


def attend_into(out: Tensor | None, problem: Problem, backend: str | None, packed: bool) -> tuple[Tensor, Tensor]:
    """The results as the public functions return them. The output is `out`, if that is given."""
    if out is not None:
        outputs.check(out, problem, packed)
        if is_direct(out) and is_direct(*problem.arrays().values()):
            outputs.check_memory(out, problem)
            if outputs.is_writable(out):
                problem.into = out.view(-1).view(problem.out_shape)  # an axis of size 1 had any stride
    result, lse = attend(problem, backend)
    if out is None:
        out = result.squeeze(0) if packed else result
    elif result is problem.into:
        private.mark_changed((out,))
    else:
        out.copy_(result.squeeze(0) if packed else result)
    return out, lse.squeeze(0) if packed else lse


def _inputs(problem: Problem) -> tuple[Tensor, ...]:
    return problem.q, problem.k, problem.v, *problem.captured, *(() if problem.sinks is None else (problem.sinks,))


def _refuse_derivatives(problem: Problem, inputs: Sequence[Tensor]) -> None:
    subject = "attention on float8_e4m3fn inputs" if problem.page_table is None else "paged attention"
    if private.is_transformed():
        raise ValueError(f"{subject} has no derivatives, and cannot run under torch.func or forward-mode AD")
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        raise ValueError(f"an input requires grad, but {subject} has no gradients: call it under torch.no_grad()")


def backward(problem: Problem, backend: str | None, out: Tensor, lse: Tensor, d_out: Tensor) -> Sequence[Tensor]:
    """dq, dk and dv outside autograd, for callers that keep the output and the LSE themselves."""
    if is_direct(problem.q, problem.k, problem.v, out, lse, d_out):
        return dispatch.backward(problem, backend, out, lse, d_out, None)
    return operators.attention_backward(out, lse, d_out, None, [], *to_operator(*split(problem, backend)))  # type: ignore[no-any-return]


def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        faults.raise_reported()
    out, lse = torch.ops.attentile.merge(outs, lses, fingerprint.SOURCE)
    return out, lse


def backend_name(problem: Problem, backend: str | None) -> str:
    dispatch.check_name(backend)
    if is_addressable(problem.q) and operators.are_plain(*problem.arrays().values()):
        if problem.selection is not None and torch.is_grad_enabled() and private.any_requires_grad(*_inputs(problem)):
            problem.stats = problem.new_stats()  # which not every back end can give with a Selection
        return dispatch.choose(problem.describe(), problem.q.device, backend)[0]
    # The choice probes the machine, which cannot be traced, so it becomes a constant of the graph. That fixes every
    # size it is given, so it is given stand-ins.
    shapes = [tuple(operator.index(size) for size in shape) for shape in dispatch.stand_ins(problem)]
    features = problem.quantize, () if problem.selection is None else (problem.query_block, problem.key_block)
    return _constant_backend_name(problem.type_of(problem.q), problem.q.device, *features, backend, *shapes)


@private.compile_time
def _constant_backend_name(
    dtype: str,
    device: torch.device,
    quantize: bool,
    blocks: tuple[int, ...],
    name: str | None,
    *shapes: tuple[int, ...],
) -> str:
    q, k, v = (Array.new(dtype, *shape) for shape in shapes)
    call = Call(q, k, v, 1.0, quantize=quantize)
    if blocks:
        lists = Array.new("int32", 1, 1, -(-q.shape[1] // blocks[0]), 1)
        call = dataclasses.replace(call, selection=lists, query_block=blocks[0], key_block=blocks[1])
    return dispatch.choose(call, device, name)[0]
