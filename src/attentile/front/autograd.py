"""Attention's derivatives, of any order and in either mode, for autograd and torch.func."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile.front import dispatch, operators, private
from attentile.front.backends.tiled.derivatives import Order
from attentile.front.operands import CAPTURED, SINKS, STATS, from_operator, join, setting, split, to_operator
from attentile.front.problem import Problem
from attentile.variants import compose, graph


def attend(problem: Problem, backend: str | None) -> Sequence[Tensor]:
    """Under a transform. It gives the output and the LSE first."""
    tensors, settings = split(problem, backend)
    return _Attention.apply(Context(settings, len(tensors)), *tensors)  # type: ignore[no-any-return, no-untyped-call]


@dataclass(frozen=True)
class Context:
    """What an autograd.Function takes beside tensors. Not a tuple, which torch.func would look into."""

    settings: tuple[Any, ...]
    count: int  # of the problem's tensors
    orders: tuple[Order, ...] = ()  # they count q, k, v, the sinks, and then the captured tensors and the rest

    def then(self, reverse: bool, needs: Sequence[bool]) -> tuple["Context", list[int]]:
        """One more derivative, and the places of the arguments that it is by. Kernels always do q, k and v."""
        if (self.orders or not reverse) and setting(self.settings, "quantize"):
            raise NotImplementedError("precision='fp8' has first gradients only: no forward mode, and no higher orders")
        places = [x for x, need in enumerate(needs) if (x <= SINKS or x >= CAPTURED) and (need or x < SINKS)]
        by = tuple([x if x <= SINKS else x - CAPTURED + SINKS + 1 for x in places])
        return Context(self.settings, self.count, (*self.orders, Order(reverse, by))), places


def _forward(context: Context, *tensors: Any) -> tuple[Tensor, Tensor, Tensor]:
    if operators.are_plain(*tensors):
        return operators.attend_with_stats(*join(tensors, context.settings))
    return operators.attention(*to_operator(tensors, context.settings))  # type: ignore[no-any-return]


def derivative(context: Context, *args: Any) -> tuple[Tensor, ...]:
    """Takes the problem's tensors, the output, the LSE, and the cotangents or tangents of each order."""
    tensors, (out, lse, *given) = args[: context.count], args[context.count :]
    if len(context.orders) > 1:
        return tuple(dispatch.differentiate(join(tensors, context.settings)[0], context.orders, args[context.count :]))
    reverse, by = context.orders[0]
    wanted = [x - SINKS - 1 for x in by if x > SINKS]
    if not reverse:
        d_sinks = given.pop(SINKS) if SINKS in by else None
        d_out, d_lse = dispatch.jvp(*join(tensors, context.settings, wanted), out, lse, given)
        if d_sinks is None:
            return d_out, d_lse
        growth = _sink_weights(join(tensors, context.settings)[0], lse) * d_sinks[:, None]
        return (d_out - growth.mT[..., None] * out).to(out.dtype), d_lse + growth
    if operators.are_plain(*args):
        found = dispatch.backward(*join(tensors, context.settings, wanted), out, lse, *given)
    else:
        found = tuple(operators.attention_backward(out, lse, *given, wanted, *to_operator(tensors, context.settings)))
    if SINKS not in by:
        return found
    return *found[:SINKS], sink_gradient(join(tensors, context.settings)[0], out, lse, *given), *found[SINKS:]


def _sink_weights(problem: Problem, lse: Tensor) -> Tensor:
    """The probability that each row gives to its sink, shaped like the LSE."""
    assert problem.sinks is not None
    exponents = problem.sinks[:, None] - lse.masked_fill(lse == -torch.inf, torch.inf)
    if problem.changes_scores and problem.stats is not None and not problem.quantize:  # a huge bias may equal the sink
        top, log_sum = problem.stats.unbind(-1)
        exponents = torch.where(log_sum.abs() < lse.abs(), problem.sinks[:, None] - top - log_sum, exponents)
    return exponents.exp()


def sink_gradient(problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> Tensor:
    pull = -(out.to(lse.dtype) * d_out).sum(3).mT
    pull = (pull if d_lse is None else pull + d_lse).masked_fill(lse == -torch.inf, 0.0)  # unused rows may hold NaN
    return (_sink_weights(problem, lse) * pull).sum((0, 2))


def _save(ctx: Any, context: Context, tensors: Sequence[Any], results: Sequence[Tensor]) -> tuple[Any, ...]:
    out, lse, stats = results
    saved = *tensors[:STATS], stats, *tensors[STATS + 1 :], out, lse
    ctx.save_for_backward(*saved)
    ctx.context = context
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)
    return saved


def gradients(
    context: Context, saved: Sequence[Any], needs: Sequence[bool], d_out: Tensor | None, d_lse: Tensor | None
) -> list[Tensor | None]:
    """One for each of the problem's tensors. `saved` has those, the output and the LSE."""
    *tensors, out, lse = saved
    context, places = context.then(True, needs)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    if torch.is_grad_enabled() or private.is_transformed():
        d_lse = torch.zeros_like(lse) if d_lse is None else d_lse
        results = _Derivative.apply(context, *tensors, out, lse, d_out, d_lse)  # type: ignore[no-untyped-call]
    else:
        results = derivative(context, *tensors, out, lse, d_out, d_lse)
    return spread(results, places, len(tensors))


def spread(found: Sequence[Tensor], places: list[int], count: int) -> list[Tensor | None]:
    slots: list[Tensor | None] = [None] * count
    for place, gradient in zip(places, found, strict=True):
        slots[place] = gradient
    return slots


def _tangents(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
    saved = ctx.saved_tensors
    needs = [x is not None and y.is_floating_point() for x, y in zip(tangents, saved, strict=False)]
    context, places = ctx.context.then(False, needs)
    given = [torch.zeros_like(saved[x]) if tangents[x] is None else tangents[x] for x in places]
    return _Derivative.apply(context, *saved, *given)  # type: ignore[no-untyped-call]


def _vmap(
    function: Callable[..., Any], size: int, dims: Sequence[Any], context: Context, *args: Any
) -> tuple[Any, ...]:
    """One call on a larger batch if nothing can tell the difference, and otherwise one call for each."""
    args = tuple(x if dim is None else x.movedim(dim, 0) for x, dim in zip(args, dims, strict=True))
    if _batches_alike(context, args[: context.count], dims):
        entries = args[0].shape[0 if dims[0] is None else 1]
        folded = list(args)
        for place in (0, 1, 2, STATS, *range(context.count, len(args))):
            if (x := args[place]) is not None:
                folded[place] = (x.expand(size, *x.shape) if dims[place] is None else x).flatten(0, 1)
        results = tuple(x.unflatten(0, (size, entries)) for x in function(context, *folded))
    else:
        rows = ([x if dim is None else x[n] for x, dim in zip(args, dims, strict=True)] for n in range(size))
        results = tuple(map(torch.stack, zip(*(function(context, *row) for row in rows), strict=True)))
    return results, (0,) * len(results)


def _batches_alike(context: Context, tensors: Sequence[Any], dims: Sequence[Any]) -> bool:
    others = *tensors[SINKS + 1 : STATS], *tensors[STATS + 1 : CAPTURED]
    if any(x is not None for x in (*others, dims[SINKS], *dims[CAPTURED : context.count])):
        return False  # dropout, spans, or sinks or captured tensors that are themselves batched
    if any(SINKS <= x <= context.count - CAPTURED + SINKS for order in context.orders for x in order.by):
        return False  # a derivative by a tensor that the whole batch shares
    programs = compose(setting(context.settings, "variant"))
    return graph.B not in graph.ordered(x for x in programs if x)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Context, *tensors: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _forward(context, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.save_for_forward(*_save(ctx, inputs[0], inputs[1:], output))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return None, *gradients(ctx.context, ctx.saved_tensors, ctx.needs_input_grad[1:], d_out, d_lse)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        return *_tangents(ctx, *tangents), None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, ...]:
        return _vmap(_Attention.apply, info.batch_size, in_dims[1:], *args)


class _Derivative(torch.autograd.Function):
    """A derivative of attention, of any order. Each of its own is another, of one order more."""

    @staticmethod
    def forward(context: Context, *args: Any) -> tuple[Tensor, ...]:
        return derivative(context, *args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.context = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        context, places = ctx.context.then(True, ctx.needs_input_grad[1:])
        return None, *spread(_Derivative.apply(context, *saved, *cotangents), places, len(saved))  # type: ignore[no-untyped-call]

    jvp = staticmethod(_tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, ...]:
        return _vmap(_Derivative.apply, info.batch_size, in_dims[1:], *args)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    tensors, settings = from_operator(inputs)
    _save(ctx, Context(settings, len(tensors)), tensors, output)


def _differentiate_operands(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Any, ...]:
    *needs, captured = ctx.needs_input_grad[: CAPTURED + 1]
    found = gradients(ctx.context, ctx.saved_tensors, (*needs, *(captured or ())), d_out, d_lse)
    return *found[:CAPTURED], found[CAPTURED:] or None, *[None] * len(ctx.context.settings)


operators.attention.register_autograd(_differentiate_operands, setup_context=_save_operands)
