"""Autograd for plain tensors outside any transform, in as little host time as it can take.

A call's first node in the graph takes the Problem's tensors. A repeat of it (see shortcut.py) has one that takes the
caller's own arguments, so no view of those needs a node of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile.front import autograd, dispatch, private
from attentile.front.autograd import Context
from attentile.front.operands import SEED, STATS, join, split
from attentile.front.problem import Problem
from attentile.front.shortcut import Known, shortcut

_Pass = Callable[..., Sequence[Tensor]]


def attend(problem: Problem, backend: str | None) -> Sequence[Tensor]:
    """The output and the LSE."""
    tensors, settings = split(problem, backend)
    passes, seen = _passes(settings, len(tensors), repr(settings[-1])), dispatch.watch.seen
    if seen is None or seen:
        return _Attention.apply(passes, passes.forward, problem.new_stats, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    # The call is being watched, which a shortcut of the forward's own would hide it from.
    results: Sequence[Tensor] = _Attention.apply(passes, passes.whole_forward, problem.new_stats, *tensors)  # type: ignore[no-untyped-call]
    if seen:
        seen[0] = seen[0]._replace(differentiate=functools.partial(_node, passes.context, tensors, results))
    return results


class _Passes:
    """The forward and the first backward of calls with one choice of settings. Each has a shortcut."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.forward: _Pass = shortcut(self.whole_forward)
        self.backward = functools.cache(self._backward)

    def whole_forward(self, *tensors: Any) -> Sequence[Tensor]:
        return dispatch.forward(*join(tensors, self.context.settings))

    def _backward(self, needs: tuple[bool, ...]) -> tuple[_Pass, list[int]]:
        context, places = self.context.then(True, needs)
        return shortcut(functools.partial(autograd.derivative, context)), places


@functools.lru_cache(maxsize=1024)
def _passes(settings: tuple[Any, ...], count: int, floats: str) -> _Passes:
    """`floats` spells out those of the functions, since 0.0 equals -0.0."""
    return _Passes(Context(settings, count))


class _Attention(torch.autograd.Function):
    """Has no `setup_context`, which torch.func needs but which makes `apply` inspect a signature at every call."""

    @staticmethod
    def forward(ctx: Any, passes: _Passes, run: _Pass, new_stats: Callable[[], Tensor], *tensors: Any) -> Any:
        tensors = *tensors[:STATS], new_stats(), *tensors[STATS + 1 :]
        out, lse = run(*tensors)
        ctx.save_for_backward(*tensors, out, lse)
        ctx.passes = passes
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        if d_out is None or torch.is_grad_enabled() or private.is_transformed():
            return None, None, None, *autograd.gradients(ctx.passes.context, ctx.saved_tensors, needs, d_out, d_lse)
        backward, places = ctx.passes.backward(needs)
        return None, None, None, *autograd.spread(backward(*ctx.saved_tensors, d_out, d_lse), places, len(needs))


class _View(NamedTuple):
    """How a tensor of the caller's becomes one of the Problem's."""

    swaps: bool  # whether dims 1 and 2 change places first
    before: tuple[int, ...]  # its shape after that
    after: tuple[int, ...]

    def of(self, x: Tensor) -> Tensor:
        return (x.transpose(1, 2) if self.swaps else x).reshape(self.after)

    def back(self, x: Tensor) -> Tensor:
        x = x.reshape(self.before)
        return x.transpose(1, 2) if self.swaps else x


class _Node(NamedTuple):
    """All that the backward of a repeat needs beside its tensors."""

    context: Context
    sources: tuple[tuple[int, int, _View], ...]  # a place among the Problem's tensors, and which argument goes there
    results: tuple[_View, ...]  # of the output and the LSE
    needs: tuple[bool, ...]  # by place among the Problem's tensors

    def gradients(self, d_out: Tensor | None, d_lse: Tensor | None, *saved: Any) -> tuple[Tensor, ...]:
        """Those of the arguments that need one, in the order of `sources`."""
        tensors: list[Any] = [None] * self.context.count
        tensors[STATS], tensors[SEED], *arguments, out, lse = saved
        for place, argument, view in self.sources:
            tensors[place] = view.of(arguments[argument])
        given = zip((out, lse, d_out, d_lse), self.results * 2, strict=True)
        out, lse, d_out, d_lse = (x if x is None else view.of(x) for x, view in given)
        found: Any = autograd.gradients(self.context, (*tensors, out, lse), self.needs, d_out, d_lse)
        return tuple(view.back(found[place]) for place, _, view in self.sources if self.needs[place])


class _Repeat(torch.autograd.Function):
    """The LSE is a result even where the caller gets none, since higher derivatives pass through it."""

    @staticmethod
    def forward(ctx: Any, backward: tuple[_Pass, list[int]], known: Known, pointers: list[int], *given: Tensor) -> Any:
        arrays: dict[str, Tensor] = {}
        out, lse = known.run(arrays, pointers, None)
        ctx.save_for_backward(arrays["stats"], arrays.get("seed"), *given, out, lse)
        ctx.route = backward
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        (backward, places), saved = ctx.route, ctx.saved_tensors
        return None, None, None, *autograd.spread(backward(d_out, d_lse, *saved), places, len(saved) - 4)


_repeat = private.quick_apply(_Repeat)


def _node(
    context: Context, tensors: Sequence[Any], results: Sequence[Tensor], given: list[Tensor], returned: list[Tensor]
) -> _Pass | None:
    """What repeats a call under autograd, or None if it cannot be told which argument each gradient belongs to."""
    pointers, sources = [x.data_ptr() for x in given], []
    for place, x in enumerate(tensors):
        if x is None or (place == SEED and x.data_ptr() not in pointers):
            continue
        argument = pointers.index(x.data_ptr())
        view = _view(given[argument], x)
        if view is None or place == SEED or x.requires_grad != given[argument].requires_grad:
            return None
        sources.append((place, argument, view))
    needs = tuple(x is not None and x.requires_grad for x in tensors)
    places = [argument for place, argument, _ in sources if needs[place]]
    views = tuple(filter(None, map(_view, returned, results)))
    alone = all(pointers.count(pointers[n]) == places.count(n) == 1 for n, x in enumerate(given) if x.requires_grad)
    if not alone or len(views) < len(results):
        return None
    node = _Node(context, tuple(sources), views, needs)
    return functools.partial(_repeat, (shortcut(node.gradients), places))


def _view(x: Tensor, view: Tensor) -> _View | None:
    """None unless their layouts show which element of the one each element of the other is."""
    shape, strides = [*x.shape], [*x.stride()]
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    if x.dtype != view.dtype or (x is not view and len(set(steps)) < len(steps)):
        return None
    for swaps in (False, True)[: 1 + (len(shape) > 2)]:
        if swaps:
            shape[1], shape[2], strides[1], strides[2] = shape[2], shape[1], strides[2], strides[1]
        if _runs(shape, strides) == _runs(view.shape, view.stride()):
            return _View(swaps, tuple(shape), tuple(view.shape))
    return None


def _runs(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The sizes and strides that are left once all dims that can be joined are."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size != 1:
            joins = runs and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if joins else size, stride))
    return runs
