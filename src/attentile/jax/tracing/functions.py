"""`Mask`, and the recipe of any mask or score function: see variants/variant.py."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from attentile.core.layout import MAX_POSITION
from attentile.core.selection import Lists
from attentile.jax.tracing.elements import Elements
from attentile.jax.tracing.tracer import Lazy, Tracer, scalar
from attentile.patterns import Site
from attentile.variants import graph
from attentile.variants.graph import BOOL, FLOAT, INT64, Node, cast
from attentile.variants.variant import INDICES, POSITIONS, Programs, Variant

Part = Variant | Callable[..., Any]

_BRANCH = (
    "a mask or score function cannot branch on its arguments, or turn them into Python numbers, as `if`, `and`, `or`, "
    "`not`, `min`, `max` and `a < b < c` do. Write jnp.where(condition, x, y), `&`, `|`, `~`, jnp.minimum, jnp.maximum"
)
_NUMPY = "a mask or score function must use jax.numpy, and can index only JAX arrays: convert others by jnp.asarray"


class Mask:
    """A function `mask(b, h, i, j) -> bool` that combines with others and with plain functions by `&`, `|` and `~`."""

    def __init__(self, *parts: Part) -> None:
        """Takes one function. The parts of a combination come operands first, then the operator."""
        self._parts = tuple(y for x in parts for y in _parts("mask", x))

    def __and__(self, other: "Mask | Callable[..., Any]") -> "Mask":
        if isinstance(other, Lists):
            return NotImplemented
        return Mask(*self._parts, *_parts("mask", other), Variant("&/"))

    def __or__(self, other: "Mask | Callable[..., Any]") -> "Mask":
        return Mask(*self._parts, *_parts("mask", other), Variant("|/"))

    def __invert__(self) -> "Mask":
        return Mask(*self._parts, Variant("~/"))

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("a Mask has no truth value: combine masks with `&`, `|` and `~`, not `and`, `or` and `not`")


def recipe(name: str, function: Any, farthest: int, real: str) -> Variant:
    """The steps that push the value of the option `name`. Indices are within `farthest`, and a score is of `real`."""
    if name == "score_mod" and isinstance(function, Mask):
        raise TypeError("score_mod must be a function f(s, b, h, i, j), got a Mask")
    steps = (x if isinstance(x, Variant) else _traced(name, x, farthest, real) for x in _parts(name, function))
    variant: Variant = functools.reduce(Variant.then, steps)
    return variant._replace(tensors=jax.lax.stop_gradient(variant.tensors)) if name == "mask" else variant


def library(function: Callable[..., Any], *arguments: Any) -> Variant:
    """The step of one of our own functions, which takes a Site and then these strings, numbers and arrays.

    Its integers have 64 bits, as in PyTorch.
    """
    arrays = [x for x in arguments if isinstance(x, jax.Array)]
    leaves = [graph.SCORE, *INDICES, *(cast(x, INT64) for x in POSITIONS.values())]

    def call(site: Site, *given: Any) -> Any:
        rest = iter(given)
        return function(site, *(next(rest) if isinstance(x, jax.Array) else x for x in arguments))

    with jax.enable_x64(True):
        site = Site(_shape("float64"), *[_shape("int64")] * 6)
        jaxpr = jax.make_jaxpr(call)(site, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))
    # Lazy arrays keep all the work in the graph, where its types do not depend on JAX's settings.
    tracer = Tracer(Elements(MAX_POSITION))
    return _step("library", tracer, jaxpr, [*map(scalar, leaves), *map(tracer.lazy, arrays)])[0]


def spelled(programs: Programs, variant: Variant) -> Variant:
    """A recipe for these programs, whose slots are those of `variant`."""
    steps = zip(programs, ("keep", "score"), strict=True)
    return variant._replace(text="".join(f"library 0 0 0 {graph.to_text(x)}/{step}/" for x, step in steps if x))


def _parts(name: str, function: Any) -> tuple[Part, ...]:
    if isinstance(function, Mask):
        return function._parts
    if type(function).__module__.startswith("attentile.front."):
        raise TypeError(
            f"{name} is PyTorch's {type(function).__name__}; JAX has its own in attentile.jax and its masks"
        )
    if not (callable(function) or isinstance(function, Variant)):
        needed = "f(b, h, i, j)" if name == "mask" else "f(s, b, h, i, j)"
        raise TypeError(f"{name} must be a function {needed}, got {type(function).__name__}")
    return (function,)


def _traced(name: str, function: Callable[..., Any], farthest: int, real: str) -> Variant:
    leaves = (graph.SCORE, *INDICES) if name == "score_mod" else INDICES
    try:
        # JAX would remember the jaxpr of `function` itself, and miss a change to what it closes over.
        trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        jaxpr, result = trace(*(_shape(real if x.type == FLOAT else "int32") for x in leaves))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(_BRANCH) from error
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(_NUMPY) from error
    if not isinstance(result, jax.ShapeDtypeStruct) or result.size != 1:
        raise TypeError(f"{name} must return one value, got {result}")
    variant, node = _step("traced", Tracer(Elements(farthest)), jaxpr, list(map(scalar, leaves)))
    if name == "mask" and node.type != BOOL:
        raise TypeError("a mask function must return a boolean, got a number. Compare it, or pass it as score_mod")
    if name != "mask" and node.type == BOOL:
        raise TypeError("score_mod must return a score, got a boolean. Pass it as mask, or use jnp.where")
    return variant


def _step(kind: str, tracer: Tracer, jaxpr: Any, args: Sequence[Lazy]) -> tuple[Variant, Node]:
    result = tracer.lazy(tracer.run(jaxpr, args)[0])
    node, found = result.at((0,) * len(result.shape)), tracer.elements
    text = f"{kind} {len(found.integers)} {len(found.floats)} {len(found.arrays)} {graph.to_text(node)}/"
    return Variant(text, tuple(found.integers), tuple(found.floats), tuple(found.arrays)), node


def _shape(dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), jnp.dtype(dtype))
