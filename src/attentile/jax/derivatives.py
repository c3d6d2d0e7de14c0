"""Attention as one differentiable function, and the forward and the backward that it is made of."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from attentile.jax import batching, dispatch, sharding
from attentile.jax.problem import Arrays, Problem, Task
from attentile.jax.tracing.functions import spelled
from attentile.variants import graph
from attentile.variants.reads import Probe


def attend(problem: Problem, backend: str | None) -> tuple[jax.Array, jax.Array]:
    """The output and the LSE."""
    task = Task(problem.describe(), dispatch.checked(backend))
    if task.call.empty:
        lse = -jnp.inf if problem.sinks is None else problem.sinks[:, None]
        if (offsets := problem.queries.offsets) is not None:
            lse = jnp.where(jnp.arange(problem.q.shape[1]) < offsets[-1], lse, -jnp.inf)
        return jnp.zeros(problem.out_shape, problem.result_type), jnp.full(problem.lse_shape, lse, problem.lse_type)
    return sharding.in_any_mesh(functools.partial(_compiled, task), problem.arrays())


def forward(task: Task, arrays: Arrays) -> Arrays:
    """Rows in which a function has a bad index or divisor come out NaN, where the back end cannot raise."""
    results: Arrays = _run(task, arrays)
    for probe in task.call.probes:
        faulty = _probe(task, task.problem(arrays), probe) > -jnp.inf
        marks = {"out": faulty.mT[..., None], "lse": faulty, "stats": faulty[..., None]}
        results = {name: jnp.where(marks[name], jnp.nan, x) for name, x in results.items()}
    return results


def backward(task: Task, arrays: Arrays, given: Arrays, d_out: jax.Array, d_lse: jax.Array | None) -> Arrays:
    """The gradients, by the names of `arrays`. `given` are a forward's results, which may be over more keys."""
    problem = task.problem(arrays)
    problem.out, problem.stats, problem.d_out, problem.d_lse = given["out"], given["stats"], d_out, d_lse
    results = _run(*task.of(problem))
    wanted = problem.variant.wanted if problem.variant else ()
    gradients = {f"captured.{slot}": results[f"gradient.{place}"] for place, slot in enumerate(wanted)}
    gradients |= {name: results[f"d{name}"] for name in "qkv"}
    if problem.sinks is not None:
        gradients["sinks"] = _sink_gradient(problem, given["lse"])
    return gradients


def with_gradients(task: Task, primals: dict[str, CustomVJPPrimal]) -> tuple[Task, Arrays]:
    """The task of a forward that a backward will follow, and its arrays."""
    call = task.call
    if not call.differentiable or call.quantize:
        raise NotImplementedError("attention over pages, on float8_e4m3fn or with precision='fp8' has no gradients")
    if call.variant is not None:
        wanted = tuple(slot for slot in range(len(call.captured)) if primals[f"captured.{slot}"].perturbed)
        call = dataclasses.replace(call, variant=call.variant._replace(wanted=wanted))
    return task._replace(call=call, stats=True), {name: x.value for name, x in primals.items()}


def cotangents(out: jax.Array, d_out: Any, d_lse: Any) -> tuple[jax.Array, jax.Array | None]:
    d_out = jnp.zeros_like(out) if isinstance(d_out, SymbolicZero) else d_out
    return d_out, None if isinstance(d_lse, SymbolicZero) else d_lse


def like(arrays: Arrays, gradients: Arrays) -> tuple[dict[str, jax.Array | None]]:
    """What a custom_vjp's backward returns for `arrays`."""
    return ({name: gradients[name].astype(x.dtype) if name in gradients else None for name, x in arrays.items()},)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Saved:
    """Carries a task from a forward to its backward."""

    task: Task


def _attend(task: Task, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    results = forward(task, arrays)
    return results["out"], results["lse"]


def _attend_forward(task: Task, primals: dict[str, CustomVJPPrimal]) -> tuple[Any, Any]:
    task, arrays = with_gradients(task, primals)
    results = forward(task, arrays)
    return (results["out"], results["lse"]), (Saved(task), arrays, results)


def _attend_backward(_: Task, saved: tuple[Saved, Arrays, Arrays], given: tuple[Any, Any]) -> Any:
    kept, arrays, results = saved
    return like(arrays, backward(kept.task, arrays, results, *cotangents(results["out"], *given)))


_differentiable = jax.custom_vjp(_attend, nondiff_argnums=(0,))
_differentiable.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
_compiled = jax.jit(_differentiable, static_argnums=0)


def _refuse(*_: Any) -> Any:
    raise NotImplementedError("attentile.jax has first gradients only: no forward mode, and no higher orders")


_run = jax.custom_jvp(batching.run, nondiff_argnums=(0,))
_run.defjvp(_refuse)


def _probe(task: Task, problem: Problem, probe: Probe) -> jax.Array:
    """An LSE that is finite in just the rows that the probe finds. Unless it reads scores, one narrow head will do."""
    assert problem.variant is not None
    problem.variant = spelled(probe.programs, problem.variant._replace(wanted=()))
    problem.sinks = problem.seed = problem.v_scale = None
    problem.dropout_p, problem.quantize = 0.0, False
    # A pool of pages is too much to copy, and a Selection's lists are for the true heads.
    if probe.programs.score is None and problem.page_table is None and problem.selection is None:
        heads = problem.q.shape[2] if graph.H in graph.ordered([probe.programs.mask or graph.TRUE]) else 1
        dtype = problem.result_type if problem.q.dtype.itemsize == 1 else problem.q.dtype
        problem.q = jnp.zeros((*problem.q.shape[:2], heads, 16), dtype)
        problem.k = problem.v = jnp.zeros((*problem.k.shape[:2], 1, 16), dtype)
        problem.q_scale = problem.k_scale = None
    fault = f"{probe.error.__name__}: {probe.message([x.shape for x in problem.captured])}"
    return _run(*task._replace(stats=False, fault=fault).of(problem))["lse"]


def _sink_gradient(problem: Problem, lse: jax.Array) -> jax.Array:
    assert problem.sinks is not None and problem.stats is not None and problem.out is not None
    sinks, empty = problem.sinks[:, None], lse == -jnp.inf
    exponents = sinks - lse
    if problem.changes_scores:  # a huge bias may equal the sink, and then the LSE has no room for the rest
        top, log_sum = problem.stats[..., 0], problem.stats[..., 1]
        exponents = jnp.where(abs(log_sum) < abs(lse), sinks - top - log_sum, exponents)
    pull = -(problem.out.astype(lse.dtype) * problem.d_out).sum(3).mT
    pull = pull if problem.d_lse is None else pull + problem.d_lse
    return jnp.where(empty, 0, jnp.exp(exponents) * pull).sum((0, 2))
