"""Takes a call that was seen before from its arguments straight to its plan.

The checks and the Call depend on the arguments' types, layouts and settings, and never on a tensor's values. So the
first call with each signature is watched. If it came down to one plan on the arguments' own memory, later calls with
that signature only allocate and launch. No option is listed here, so none can be forgotten.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from attentile.core.plan import Buffer
from attentile.front import dispatch, dropout, faults, outputs, private
from attentile.front.problem import array_of
from attentile.front.running import Planned, Runner

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SETTINGS = frozenset((bool, int, float, str, type(None)))
_MOST_SIGNATURES = 4096


class _Known(NamedTuple):
    way: dispatch.Route
    planned: Planned
    place: Hashable
    runner: Runner  # its results are what the function returns
    sources: list[tuple[str, int]]  # for each name of the plan, which of the tensor arguments it is; -1 for none
    draws: bool  # whether the function draws dropout's seed
    checked: bool  # whether ATTENTILE_CHECK would have anything to look at
    single: bool  # whether the function returns a tensor, and not a tuple
    extents: list[int]  # if the plan writes to `out`, those of the tensor arguments, with 0 for that one


_known: dict[Hashable, _Known | Literal[False]] = {}  # False for a signature that must go the whole way


def shortcut(function: _Function, *, growing: bool = False) -> _Function:
    """`function` must do no more than check its arguments, make one forward or backward, and return views of its
    results.

    With `growing`, its second and third arguments are that call's k and v, which may be of a new length each time.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or private.is_transformed() or private.is_watched() or dispatch.listeners:
            return function(*args, **kwargs)
        layouts, pointers = _read((*args, *kwargs.values()))
        if not pointers:
            return function(*args, **kwargs)
        autocast = private.any_autocast() and _autocast_state()
        aliases = tuple(map(pointers.index, pointers))
        rest = function, aliases, autocast, torch.are_deterministic_algorithms_enabled(), *kwargs
        known, sizes = _known.get((layouts, rest)), None
        if known is False:
            return function(*args, **kwargs)
        grows = known is None and growing and len(args) == 3
        if grows and (loose := _known.get((_without_length(layouts), rest))):
            (k_shape, k_strides, *_), (v_shape, v_strides, *_) = layouts[1:3]
            assert loose.runner.plan.stretch is not None
            sizes = loose.runner.plan.stretch.sizes(k_shape[1], k_strides, v_strides)
            known = loose if sizes and k_shape[1] == v_shape[1] else None
            if known and known.extents:
                known = known._replace(extents=[known.extents[0], *map(outputs.extent, args[1:]), *known.extents[3:]])
        tensors = {}
        if known and known.extents:
            tensors["into"] = out = kwargs["out"]
            if outputs.meets(out.data_ptr(), out.nbytes, pointers, known.extents):
                return function(*args, **kwargs)  # which raises
            private.mark_changed((out,))
        if known and known.planned.place() == known.place and not (known.checked and faults.check_is_on()):
            if not private.is_profiled():
                return _repeat(known, tensors, pointers, sizes)
            with known.way.profiled():
                return _repeat(known, tensors, pointers, sizes)
        results, known = _watch(function, args, kwargs, pointers)
        if len(_known) >= _MOST_SIGNATURES:
            _known.clear()
        _known[layouts, rest] = known or False
        if grows and known and known.runner.plan.stretch:
            _known[_without_length(layouts), rest] = known
        return results

    return cast(_Function, call)


def forget() -> None:
    """Drops all that was chosen and planned, for after a back end or its toolchain has been replaced."""
    _known.clear()
    dispatch.route.cache_clear()


def _read(values: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """The signature of each value, and the address of each tensor. Both are empty if a value has no signature."""
    layouts: list[Any] = []
    pointers = []
    for x in values:
        if x is None:
            layouts.append(())
        elif (kind := type(x)) is Tensor or kind is Parameter:
            if x.requires_grad and torch.is_grad_enabled():
                return (), []
            try:
                pointer = x.data_ptr()  # 0 for autograd's lazy zeros
                layouts.append((x.shape, x.stride(), x.dtype, x.device, pointer & 15 if pointer else -1, x.is_neg()))
            except RuntimeError:  # a sparse or a nested one
                return (), []
            pointers.append(pointer)
        elif kind in _SETTINGS:
            layouts.append((kind, x))
        elif (kind is tuple or kind is list) and _SETTINGS.issuperset(map(type, x)):
            layouts.append((kind, *x, *map(type, x)))
        else:
            return (), []
    return tuple(layouts), pointers


def _autocast_state() -> Hashable:
    return tuple([torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")])


def _without_length(layouts: tuple[Any, ...]) -> Hashable:
    q, k, v = layouts[:3]
    if len(k) != 6 or len(v) != 6 or type(k[0]) is not torch.Size or type(v[0]) is not torch.Size:
        return None
    k_shape, v_shape = (*k[0],), (*v[0],)  # a tuple is quicker to slice than a torch.Size
    return q, k_shape[:1], k_shape[2:], k[2:], v_shape[:1], v_shape[2:], v[2:], layouts[3:]


def _repeat(known: _Known, tensors: dict[str, Tensor], pointers: list[int], sizes: Sequence[int] | None) -> Any:
    faults.raise_reported()
    pointers.append(0)  # the address of a source of -1: an optional result that nobody wants
    runner, addresses = known.runner, {name: pointers[place] for name, place in known.sources}
    if known.draws:
        seed = dropout.fill_seed(runner.empty((1,), (1,), torch.int64))
        addresses["seed"] = seed.data_ptr()
    results = runner.run(tensors, addresses, sizes)
    return results[0] if known.single else tuple(results)


def _watch(function: Any, args: Any, kwargs: Any, pointers: list[int]) -> tuple[Any, _Known | None]:
    """Makes the call. Returns its results, and how to repeat it, if that can be done."""
    outer, dispatch.watch.seen = dispatch.watch.seen, []
    try:
        returned, seen = function(*args, **kwargs), dispatch.watch.seen
    finally:
        dispatch.watch.seen = outer
    known = _learn(seen[0], returned, pointers) if len(seen) == 1 else None
    if known and (out := kwargs.get("out")) is not None:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        known = known._replace(extents=[0 if x is out else outputs.extent(x) for x in tensors])
    return returned, known


def _learn(seen: dispatch.Seen, returned: Any, pointers: list[int]) -> _Known | None:
    call, planned = seen.way.call, seen.way.run
    if not isinstance(planned, Planned) or call.probes or (place := planned.place()) is None:
        return None
    # Each tensor must be an argument or a view that starts where it does, and each argument must be used as one.
    inputs = {name: x.data_ptr() for name, x in seen.inputs.items()}
    draws = "seed" in inputs and inputs["seed"] not in pointers
    if draws:
        del inputs["seed"]
    whole = planned.runner(place)
    plan = whole.plan
    if set(inputs.values()) != set(pointers) or plan.after or not all(isinstance(x, Buffer) for x in plan.before):
        return None
    names = {(x.data_ptr(), x.numel()): name for name, x in zip(plan.results, seen.results, strict=True) if x.numel()}
    single = isinstance(returned, Tensor)
    views = {names.get((x.data_ptr(), x.numel()), ""): array_of(x) for x in ([returned] if single else returned)}
    if "" in views or not (single or len(views) == len(returned)):
        return None
    unwanted = [x for x in plan.optional if x not in views]
    before = tuple(x._replace(array=views.get(x.name, x.array)) for x in plan.before if x.name not in unwanted)
    runner = Runner(plan._replace(before=before, results=tuple(views)), whole.device, whole.launch)
    sources = [(name, pointers.index(pointer)) for name, pointer in inputs.items()] + [(x, -1) for x in unwanted]
    return _Known(seen.way, planned, place, runner, sources, draws, call.indexed, single, [])
