"""Takes a call that was seen before from its arguments straight to its plan.

The checks and the Call depend on the arguments' types, layouts and settings, and never on a tensor's values. So the
first call with each signature is watched. If it came down to one plan on the arguments' own memory, later calls with
that signature only allocate and launch. No option is listed here, so none can be forgotten.

A CPU's plan also depends on the lengths of its sequences, so there a repeat must have the same ones.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeVar, cast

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


@dataclasses.dataclass(slots=True)
class Known:
    """How to repeat the calls that have one signature."""

    way: dispatch.Route
    planned: Planned
    place: Hashable
    runner: Runner  # its results are laid out as the function returns them
    sources: list[tuple[str, int]]  # for each name of the plan, which of the tensor arguments it is; -1 for none
    draws: bool  # whether the function draws dropout's seed
    checked: bool  # whether ATTENTILE_CHECK would have anything to look at
    single: bool  # whether the function returns a tensor, and not a tuple
    node: Callable[..., Sequence[Tensor]] | None  # runs it under autograd: see eager.py
    values: list[tuple[int, Any]]  # the tensor arguments whose values the plan is for, with those as lists
    extents: Sequence[int] = ()  # if the plan writes to `out`, those of the tensor arguments, with 0 for that one
    # If it serves other lengths of the keys: the last of those, and the signature that is kept for one.
    length: int = -1
    kept: Hashable = None

    def serves(self, tensors: list[Tensor]) -> bool:
        if self.planned.place() != self.place:
            return False
        if self.values:  # the host has checked them
            return all(tensors[place].tolist() == values for place, values in self.values)
        return not (self.checked and faults.check_is_on())

    def run(self, arrays: dict[str, Tensor], pointers: list[int], sizes: Sequence[int] | None) -> Sequence[Tensor]:
        """It adds to `arrays` those that it makes."""
        faults.raise_reported()
        pointers.append(0)  # the address of a source of -1: an optional result that nobody wants
        addresses = {name: pointers[place] for name, place in self.sources}
        if self.draws:
            seed = arrays["seed"] = dropout.fill_seed(self.runner.empty((1,), (1,), torch.int64))
            addresses["seed"] = seed.data_ptr()
        if not private.is_profiled():
            return self.runner.run(arrays, addresses, sizes)
        with self.way.profiled():
            return self.runner.run(arrays, addresses, sizes)


_Entry = Known | Literal[False] | None  # False for a signature that must go the whole way
_known: dict[Hashable, tuple[_Entry, Sequence[int] | None]] = {}  # with the sizes for a plan of another length
_NEW = None, None


def shortcut(function: _Function, *, growing: int = 0) -> _Function:
    """`function` must do no more than check its arguments, make one forward or backward, and return views of its
    results.

    With `growing`, its second and third arguments are that call's k and v, which may be of a new length each time.
    That length is their dim `growing`, 1 or 2, and the other of the two holds their heads.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or private.is_transformed() or private.is_watched() or dispatch.listeners:
            return function(*args, **kwargs)
        layouts, tensors, pointers = _read((*args, *kwargs.values()) if kwargs else args)
        trains = torch.is_grad_enabled() and private.any_requires_grad(*tensors)
        # A checkpoint must see the same tensors saved in both of its passes, and a repeat saves others.
        if not tensors or (trains and private.saving_hooks()):
            return function(*args, **kwargs)
        autocast = private.any_autocast() and _autocast_state()
        aliases = len(set(pointers)) < len(pointers) and tuple(map(pointers.index, pointers))
        needs = trains and tuple([x.requires_grad for x in tensors])
        rest = function, aliases, needs, autocast, private.is_deterministic(), *kwargs
        known, sizes = _known.get((layouts, rest), _NEW)
        if known is False:
            return function(*args, **kwargs)
        loose = known is None and growing and not trains and len(args) > 2 and _without_length(layouts, growing)
        if loose and (known := _known.get((loose, rest), _NEW)[0]):
            sizes = _at_length(known, (layouts, rest), layouts[1], layouts[2], growing)
            known = known if sizes else None
        if known and known.serves(tensors):
            arrays = {}
            if known.extents:
                arrays["into"] = out = kwargs["out"]
                extents = _extents(tensors, out) if sizes else known.extents
                if outputs.meets(out.data_ptr(), out.nbytes, pointers, extents):
                    return function(*args, **kwargs)  # which raises
                private.mark_changed((out,))
            results = known.node(known, pointers, *tensors) if known.node else known.run(arrays, pointers, sizes)
            return results[0] if known.single else tuple(results)
        returned, seen = _watch(function, args, kwargs)
        known = _learn(seen[0], returned, tensors, trains) if len(seen) == 1 else None
        if known and (out := kwargs.get("out")) is not None:
            known.extents = _extents(tensors, out)
        _keep((layouts, rest), known or False, None)
        if loose and known and known.runner.plan.stretch:
            _keep((loose, rest), known, None)
        return returned

    return cast(_Function, call)


def forget() -> None:
    """Drops all that was chosen and planned, for after a back end or its toolchain has been replaced."""
    _known.clear()
    dispatch.route.cache_clear()


def _keep(signature: Hashable, known: _Entry, sizes: Sequence[int] | None) -> None:
    if len(_known) >= _MOST_SIGNATURES:
        _known.clear()
    _known[signature] = known, sizes


def _read(values: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Tensor], list[int]]:
    """The signature of each value, the tensors, and their addresses. All are empty if a value has no signature."""
    layouts: list[Any] = []
    tensors, pointers = [], []
    for x in values:
        if x is None:
            layouts.append(())
        elif (kind := type(x)) is Tensor or kind is Parameter:
            try:
                pointer = x.data_ptr()  # 0 for autograd's lazy zeros
                layouts.append((x.shape, x.stride(), x.dtype, x.device, pointer & 15 if pointer else -1, x.is_neg()))
            except RuntimeError:  # a sparse or a nested one
                return (), [], []
            tensors.append(x)
            pointers.append(pointer)
        elif kind in _SETTINGS:
            layouts.append((kind, x))
        elif (kind is tuple or kind is list) and _SETTINGS.issuperset(map(type, x)):
            layouts.append((kind, *x, *map(type, x)))
        else:
            return (), [], []
    return tuple(layouts), tensors, pointers


def _extents(tensors: list[Tensor], out: Tensor) -> list[int]:
    return [0 if x is out else outputs.extent(x) for x in tensors]


def _autocast_state() -> Hashable:
    return tuple([torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")])


def _without_length(layouts: tuple[Any, ...], dim: int) -> Hashable:
    """None unless k and v are tensors of four dims and of one length."""
    k, v = layouts[1], layouts[2]
    if len(k) != 6 or len(v) != 6 or type(of_k := k[0]) is not torch.Size or type(of_v := v[0]) is not torch.Size:
        return None
    if len(of_k) != 4 or len(of_v) != 4 or of_k[dim] != of_v[dim]:
        return None
    return layouts[0], of_k[0], of_k[3 - dim], of_k[3], k[2:], of_v[0], of_v[3 - dim], of_v[3], v[2:], layouts[3:]


def _at_length(
    known: Known, signature: Hashable, k: tuple[Any, ...], v: tuple[Any, ...], dim: int
) -> Sequence[int] | None:
    """The sizes with which its plan serves keys and values of these layouts, if it does.

    A length that comes twice will come for a model's other layers too. So it is kept, in place of the last.
    """
    stretch, length, of_k, of_v = known.runner.plan.stretch, k[0][dim], k[1], v[1]
    assert stretch is not None
    if dim == 2:
        of_k, of_v = (of_k[0], of_k[2], of_k[1], of_k[3]), (of_v[0], of_v[2], of_v[1], of_v[3])
    sizes = stretch.sizes(length, of_k, of_v)
    if length == known.length and sizes:
        _known.pop(known.kept, None)
        _keep(signature, known, sizes)
        known.kept = signature
    known.length = length
    return sizes


def _watch(function: Any, args: Any, kwargs: Any) -> tuple[Any, list[dispatch.Seen]]:
    outer, dispatch.watch.seen = dispatch.watch.seen, []
    try:
        return function(*args, **kwargs), dispatch.watch.seen
    finally:
        dispatch.watch.seen = outer


def _learn(seen: dispatch.Seen, returned: Any, tensors: list[Tensor], trains: bool) -> Known | None:
    call, planned = seen.way.call, seen.way.run
    if not isinstance(planned, Planned) or call.probes or (place := planned.place()) is None:
        return None
    # Each tensor must be an argument or a view that starts where it does, and each argument must be used as one.
    pointers, inputs = [x.data_ptr() for x in tensors], {name: x.data_ptr() for name, x in seen.inputs.items()}
    draws = "seed" in inputs and inputs["seed"] not in pointers
    if draws:
        del inputs["seed"]
    if (repeater := planned.repeater(seen.problem)) is None:
        return None
    whole, read = repeater
    plan = whole.plan
    if trains:  # autograd keeps statistics, which no argument holds
        if seen.differentiate is None or call.stats is None:
            return None
        plan = plan._replace(before=(*plan.before, Buffer("stats", call.stats)), optional=())
        del inputs["stats"]
    if set(inputs.values()) != set(pointers) or plan.after or not all(isinstance(x, Buffer) for x in plan.before):
        return None
    names = {(x.data_ptr(), x.numel()): name for name, x in zip(plan.results, seen.results, strict=True) if x.numel()}
    single = isinstance(returned, Tensor)
    views = {names.get((x.data_ptr(), x.numel()), ""): x for x in ([returned] if single else returned)}
    if "" in views or not (single or len(views) == len(returned)):
        return None
    node = None
    if trains:
        assert seen.differentiate is not None
        views |= {name: x for name, x in zip(plan.results, seen.results, strict=True) if name not in views}
        if tuple(views) != plan.results or (node := seen.differentiate(tensors, [*views.values()])) is None:
            return None
    unwanted = [x for x in plan.optional if x not in views]
    wanted = (x for x in plan.before if x.name not in unwanted)
    before = tuple(x._replace(array=array_of(views[x.name])) if x.name in views else x for x in wanted)
    runner = Runner(plan._replace(before=before, results=tuple(views)), whole.device, whole.launch)
    sources = [(name, pointers.index(pointer)) for name, pointer in inputs.items()] + [(x, -1) for x in unwanted]
    starts = {x.data_ptr() for x in read}
    values = [(index, x.tolist()) for index, x in enumerate(tensors) if pointers[index] in starts]
    checked = call.indexed or call.selection is not None
    return Known(seen.way, planned, place, runner, sources, draws, checked, single, node, values)
