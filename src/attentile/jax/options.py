"""Checks a call's options, and puts them on its Problem. Their meanings are in docs/api.md."""

import functools
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp

from attentile.core.array import FP8
from attentile.core.layout import MAX_POSITION
from attentile.jax import arguments
from attentile.jax.arguments import FLOATS, Window, array, describe, number
from attentile.jax.problem import Problem
from attentile.jax.selection import Selection
from attentile.jax.tracing.functions import Mask, library, recipe
from attentile.patterns import Site
from attentile.variants import Variant

_LARGEST = float(jnp.finfo(jnp.float32).max)


class Options(TypedDict, total=False):
    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    alibi_slopes: jax.Array | None
    sinks: jax.Array | None
    bias: jax.Array | None
    mask: jax.Array | Mask | Selection | Callable[..., Any] | None
    score_mod: Callable[..., Any] | None
    dropout_p: float
    dropout_key: jax.Array | None
    precision: str | None
    q_scale: jax.Array | float | None
    k_scale: jax.Array | float | None
    v_scale: jax.Array | float | None
    deterministic: bool


def apply(problem: Problem, options: Options, *, absolute: bool = False, fp8_queries: bool = False) -> Problem:
    """Set the problem's spans first.

    Args:
        absolute: a user's functions get positions, where they otherwise get rows and columns.
        fp8_queries: whether the caller's q was FP8, if it has since been widened.
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not an option; those are {', '.join(Options.__annotations__)}")
    problem.band = arguments.band(options.get("causal", False), options.get("window"))
    problem.deterministic = arguments.flag("deterministic", options.get("deterministic", False))
    if (scale := options.get("scale")) is not None:
        problem.scale = number("scale", scale, -_LARGEST / 2, _LARGEST / 2)  # kernels multiply it by log2(e)
    if (sinks := options.get("sinks")) is not None:
        problem.sinks = array("sinks", sinks, FLOATS, problem.q.shape[2:3]).astype(problem.lse_type)
    if steps := _steps(problem, options, absolute):
        problem.variant = functools.reduce(Variant.then, steps, Variant("absolute/" if absolute else ""))
    _dropout(problem, options.get("dropout_p", 0.0), options.get("dropout_key"))
    _precision(problem, options, fp8_queries or str(problem.q.dtype) == FP8)
    return problem


def _steps(problem: Problem, options: Options, absolute: bool) -> list[Variant]:
    batch, heads = problem.batch, problem.q.shape[2]
    farthest = MAX_POSITION if absolute else max(batch, *problem.q.shape[1:3], problem.key_rows)
    scores, masks = [], []
    if (softcap := options.get("softcap")) is not None:
        scores.append(library(_softcap, number("softcap", softcap, 1e-30, 1e30)))
    if (slopes := options.get("alibi_slopes")) is not None:
        slopes = jnp.atleast_2d(array("alibi_slopes", slopes, FLOATS, (heads,), (batch, heads)))
        scores += [library(_alibi, slopes)] if slopes.size else []
    if (bias := options.get("bias")) is not None:
        scores += _broadcast(problem, "bias", array("bias", bias, FLOATS))
    if (score_mod := options.get("score_mod")) is not None:
        scores.append(recipe("score_mod", score_mod, farthest, problem.lse_type))
    if isinstance(given := options.get("mask"), Selection):
        given.apply(problem)
    for mask in given.masks if isinstance(given, Selection) else (given,):
        if arguments.is_array(mask):
            masks += _broadcast(problem, "mask", array("an array as mask", mask, ("bool",)))
        elif mask is not None:
            masks.append(recipe("mask", mask, farthest, problem.lse_type))
    return [x.then(Variant(step)) for found, step in ((scores, "score/"), (masks, "keep/")) for x in found]


def _softcap(at: Site, cap: float) -> Any:
    return cap * jnp.tanh(at.score / cap)


def _alibi(at: Site, slopes: Any) -> Any:
    return at.score - slopes[at.b, at.h] * abs(at.p - at.j)


def _element(at: Site, x: Any) -> Any:
    """A dim of size 1 is read at 0, so a padding mask costs O(L), and one for all heads has one tile map."""
    places = zip((at.b, at.h, at.row, at.column), x.shape, strict=True)
    return x[tuple(0 if size == 1 else place for place, size in places)]


def _bias(at: Site, x: Any) -> Any:
    """It always reads at `b` and `h`, which is how the kernels know a bias that they can stream."""
    return at.score + x[at.b, at.h, at.row if x.shape[2] > 1 else 0, at.column if x.shape[3] > 1 else 0]


def _broadcast(problem: Problem, name: str, x: jax.Array) -> list[Variant]:
    if problem.queries.offsets is not None or problem.page_table is not None:
        raise TypeError(
            f"an array as {name} needs a batch of equal lengths; packed sequences and pages take a function"
        )
    full = *problem.lse_shape, problem.k.shape[1]
    if x.ndim > 4 or any(size not in (1, need) for size, need in zip(x.shape[::-1], full[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to (B, H, Lq, Lk), here {full}; got shape {x.shape}")
    return [library(_bias if name == "bias" else _element, x[(None,) * (4 - x.ndim)])] if x.size else []


def _dropout(problem: Problem, chance: float, key: Any) -> None:
    problem.dropout_p = number("dropout_p", chance, 0, 1)
    if problem.dropout_p:
        if key is None:
            raise ValueError("dropout_p needs a dropout_key, such as jax.random.key(0)")
        # The kernels read one int64, which JAX has only on request. Its two halves are the same bytes.
        problem.seed = jax.lax.bitcast_convert_type(jax.random.bits(key, (2,), jnp.uint32), jnp.int32)


def _precision(problem: Problem, options: Options, fp8_queries: bool) -> None:
    fp8 = str(problem.k.dtype) == FP8
    if (precision := options.get("precision")) is not None:
        if not (isinstance(precision, str) and precision == "fp8"):
            raise ValueError(f"precision must be None or 'fp8', got {describe(precision)}")
        if fp8 or problem.q.dtype.itemsize != 2:
            raise TypeError(f"precision='fp8' rounds inputs of float16 or bfloat16, got {problem.k.dtype}")
        problem.quantize = True
    q_scale = _per_head(problem, "q_scale", options.get("q_scale"), fp8_queries)
    problem.k_scale = _per_head(problem, "k_scale", options.get("k_scale"), fp8)
    problem.v_scale = _per_head(problem, "v_scale", options.get("v_scale"), fp8)
    if str(problem.q.dtype) == FP8:
        problem.q_scale = q_scale
    elif q_scale is not None:  # wider queries have no scale of their own
        problem.k_scale = q_scale if problem.k_scale is None else q_scale * problem.k_scale


def _per_head(problem: Problem, name: str, x: jax.Array | float | None, wanted: bool) -> jax.Array | None:
    if x is None:
        return None
    if not wanted:
        raise ValueError(f"{name} is for inputs of float8_e4m3fn, and must otherwise be None")
    full = problem.batch, problem.k.shape[2]
    x = (
        array(name, x, FLOATS, (), (1,), full[1:], full)
        if arguments.is_array(x)
        else number(name, x, -_LARGEST, _LARGEST)
    )
    return jnp.broadcast_to(jnp.asarray(x, jnp.float32), full)
