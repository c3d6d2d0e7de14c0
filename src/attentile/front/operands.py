"""A Problem as flat arguments, for operators and autograd. All of it derives from the fields of `Description`.

The flat form has the tensors first, so that autograd can save them apart from the settings: the single ones, the
spans' vectors, and then any number of captured ones. An operator takes those last as one list.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from attentile.core.band import Band
from attentile.core.call import ARRAY_FIELDS, Description, T
from attentile.core.layout import WHOLE, Spans
from attentile.front.problem import Problem
from attentile.jit import fingerprint
from attentile.variants import Variant

_FIELDS = [x for x in dataclasses.fields(Description) if not x.metadata.get("local")]
_TENSORS = {x.name: "Tensor" if x.type is T else "Tensor?" for x in _FIELDS if x.name in ARRAY_FIELDS}
_SCALARS = {x.name: x.type for x in _FIELDS if x.type in (bool, int, float, str)}
_SPANS = [f"{side}_{x}" for side in ("queries", "keys") for x in Spans._fields]
assert {x.name for x in _FIELDS} == {*_TENSORS, *_SCALARS, "queries", "keys", "band", "variant"}, (
    "a field would be lost"
)

SCHEMA = ", ".join(
    [
        *(f"{kind} {name}" for name, kind in _TENSORS.items()),
        *(f"Tensor? {name}" for name in _SPANS),
        "Tensor[]? captured",
        *(f"{getattr(kind, '__name__')} {name}" for name, kind in _SCALARS.items()),  # noqa: B009
        "SymInt lower, SymInt upper, str? backend, str source, str variant, SymInt[]? integers, float[]? floats",
    ]
)
_TENSOR_NAMES, _SCALAR_NAMES, _NO_VARIANT = tuple(_TENSORS), tuple(_SCALARS), Variant()
# Places among the tensors. Those that can have gradients are q, k, v, the sinks, and the captured ones.
SINKS, SEED, STATS = map(_TENSOR_NAMES.index, ("sinks", "seed", "stats"))
CAPTURED = len(_TENSORS) + len(_SPANS)


def split(problem: Problem, backend: str | None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The tensors and the settings."""
    text, integers, floats, captured, _ = _NO_VARIANT if problem.variant is None else problem.variant
    tensors = *[getattr(problem, name) for name in _TENSOR_NAMES], *problem.queries, *problem.keys, *captured
    scalars = [getattr(problem, name) for name in _SCALAR_NAMES]
    return tensors, (*scalars, *problem.band, backend, fingerprint.SOURCE, text, integers, floats)


def join(tensors: Sequence[Any], settings: Sequence[Any], wanted: Sequence[int] = ()) -> tuple[Problem, str | None]:
    """The way back. `wanted` are the slots of the captured tensors whose gradients a backward is to compute."""
    *scalars, lower, upper, backend, _, text, integers, floats = settings
    fields = dict(zip((*_SCALAR_NAMES, *_TENSOR_NAMES), (*scalars, *tensors), strict=False))
    first, middle = len(_TENSORS), len(_TENSORS) + len(Spans._fields)
    queries, keys = spans_of(*tensors[first:middle]), spans_of(*tensors[middle:CAPTURED])
    problem = Problem(**fields, band=Band(lower, upper), queries=queries, keys=keys)
    if text:
        problem.variant = Variant(text, tuple(integers), tuple(floats), tuple(tensors[CAPTURED:]), tuple(wanted))
    if problem.sinks is not None:
        problem.sinks = problem.sinks.contiguous()
    return problem, backend


def setting(settings: Sequence[Any], name: str) -> Any:
    """That of a scalar field, or the text of the "variant"."""
    return settings[-3 if name == "variant" else _SCALAR_NAMES.index(name)]


def to_operator(tensors: Sequence[Any], settings: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments that SCHEMA declares. An empty list goes as None, which is what AOTInductor would make of it."""
    captured, integers, floats = (list(x) or None for x in (tensors[CAPTURED:], *settings[-2:]))
    return *tensors[:CAPTURED], captured, *settings[:-2], integers, floats


def from_operator(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    captured, integers, floats = (tuple(x or ()) for x in (arguments[CAPTURED], *arguments[-2:]))
    return (*arguments[:CAPTURED], *captured), (*arguments[CAPTURED + 1 : -2], integers, floats)


def spans_of(offsets: Any, skips: Any, lengths: Any, positions: Any) -> Spans:
    """WHOLE is quicker to describe than its equal."""
    return WHOLE if offsets is skips is lengths is positions is None else Spans(offsets, skips, lengths, positions)
