"""Runs the plans of the CUDA families on XLA's buffers and stream.

A plan's buffers are extra results of the custom call, and its copies are JAX operations before and after it. That
leaves the handler nothing but launches, which a command buffer can capture.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from attentile.core.array import Array
from attentile.core.call import Call
from attentile.core.plan import Buffer, Copy, Plan
from attentile.core.structs import Writer
from attentile.jax.backends import ffi
from attentile.jax.problem import Arrays, Task
from attentile.jit import driver, nvrtc
from attentile.kernels import hopper, warp
from attentile.kernels.cuda.launcher import Launcher
from attentile.kernels.cuda.source import target_of
from attentile.kernels.warp import Card

_TARGET = "attentile_cuda"
# What plans name beside their own buffers. Nothing reads the mailbox: a bad index value shows as NaN.
_EXTRAS = Buffer("counters", Array.new("int32", 2)), Buffer("mailbox", Array.new("int32", 2))


class Family(NamedTuple):
    name: str
    kernels: Any  # the package, with SUPPORTS and unit
    refuses: Callable[[Call, Card], str | None]
    plan: Callable[[Call, Card], Plan]
    architecture: Callable[[Card], str]

    def declines(self, call: Call) -> str | None:
        if call.deterministic and call.gradient_shapes:
            return "it sums the gradients of captured arrays by atomics, which is not deterministic"
        if _device() is None:
            return "it needs an NVIDIA GPU, and JAX sees none"
        return self.refuses(call, _card()) or call.unsupported(self.kernels.SUPPORTS) or nvrtc.unavailable()

    def describe(self) -> str:
        return f"NVRTC {nvrtc.version()}"

    def unit(self, call: Call) -> float:
        return self.kernels.unit(call)  # type: ignore[no-any-return]

    def run(self, task: Task, arrays: Arrays) -> Arrays:
        with jax.enable_x64(True):  # a plan's own buffers may be of float64
            return self._traced(task, arrays)

    def _traced(self, task: Task, arrays: Arrays) -> Arrays:
        ordinal = _device().local_hardware_id
        card = _card(driver.place(ordinal).context.multiprocessors)
        text = ffi.to_text(task.call, task.stats, self.name, *card)
        _launcher(text.encode(), ordinal)  # so the kernels compile with the program, and not at its first step
        plan, _, operands, buffers = _planned(text.encode())
        arrays, before = dict(arrays), [x for x in plan.before if isinstance(x, Copy)]
        for step in before:
            arrays[step.name] = _copy(step, arrays[step.source])
        filled = {place: x for place, x in enumerate(buffers) if x.fill is not None}
        given = [arrays[name] for name in operands]
        given += [jnp.full(x.array.shape, x.fill, x.array.dtype) for x in filled.values()]
        aliases = dict(enumerate(filled, len(operands)))
        results = ffi.call(_TARGET, text, given, [x.array for x in buffers], aliases)
        arrays |= {x.name: result for x, result in zip(buffers, results, strict=True)}
        for last in plan.after:
            assert isinstance(last, Copy), "the others serve totals, which no task has"
            arrays[last.name] = _copy(last, arrays[last.source])
        return {name: arrays[own] for name, own in zip(task.results, (*plan.results, "stats"), strict=False)}


def _hopper_refuses(call: Call, card: Card) -> str | None:
    if card.capability != (9, 0):
        return "it needs compute capability 9.0, and this GPU has {}.{}".format(*card.capability)
    return hopper.declines(call)


def _hopper_plan(call: Call, card: Card) -> Plan:
    return hopper.plan(call, hopper.Gpu(card.multiprocessors))


FAMILIES = {
    "hopper": Family("hopper", hopper, _hopper_refuses, _hopper_plan, lambda _: hopper.ARCHITECTURE),
    "warp": Family("warp", warp, warp.declines, warp.plan, lambda card: target_of(card.capability)),
}


def fastest_first(call: Call) -> tuple[str, ...]:
    leads = FAMILIES["warp"].declines(call) is None and warp.leads(call, _card())
    return ("warp", "hopper") if leads else ("hopper", "warp")


class _Planned(NamedTuple):
    plan: Plan
    architecture: str
    operands: list[str]  # of the custom call. The first values of the buffers that have a fill follow them.
    buffers: list[Buffer]  # its results


@functools.lru_cache(maxsize=1024)
def _planned(text: bytes) -> _Planned:
    call, stats, name, capability, multiprocessors = ffi.from_text(text)
    extras, family, card = list(_EXTRAS), FAMILIES[name], Card(tuple(capability), multiprocessors)
    if stats and call.d_out is None:
        call = dataclasses.replace(call, stats=Task(call, stats=True).results["stats"])
        extras.append(Buffer("stats", call.stats))
    plan = family.plan(call, card)
    buffers = [x for x in plan.before if isinstance(x, Buffer)] + [x for x in extras if x.name in plan.names]
    operands = sorted(plan.names - {"code", Writer.SELF, *(x.name for x in buffers)})
    return _Planned(plan, family.architecture(card), operands, buffers)


@functools.lru_cache(maxsize=1024)
def _launcher(text: bytes, ordinal: int) -> tuple[Launcher, list[str]]:
    """And the name of each of the custom call's addresses."""
    plan, architecture, operands, buffers = _planned(text)
    place = driver.place(ordinal)
    with place.entered():
        launcher = Launcher(plan, architecture, place.context)
    return launcher, [*operands, *(x.name for x in buffers if x.fill is not None), *(x.name for x in buffers)]


def _execute(frame: ffi.Frame) -> None:
    ordinal = frame.ordinal()
    launcher, names = _launcher(frame.text, ordinal)
    place = driver.place(ordinal)
    with contextlib.nullcontext() if place.current else place.entered():
        addresses, stream = dict(zip(names, frame.addresses, strict=True), code=0), frame.stream()
        if launcher.counters is not None:
            # XLA updates a graph with a new capture, which must have the same nodes however many came before it.
            if kept := launcher.counters(stream, in_graphs=False):
                addresses["counters"] = kept
            else:
                driver.clear(addresses["counters"], 2, stream)
        launcher(addresses, stream)


def _copy(step: Copy, source: jax.Array) -> jax.Array:
    width = step.array.shape[-1]
    x = source[..., :width] if step.factor == 1 else source[..., :width].astype(jnp.float32) * step.factor
    return jnp.pad(x.astype(step.array.dtype), [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def _card(multiprocessors: int = 0) -> Card:
    major, minor = map(int, _device().compute_capability.split("."))
    return Card((major, minor), multiprocessors)


def _device() -> Any:
    """This process's first NVIDIA GPU, or None."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


ffi.register(_TARGET, "CUDA", _execute, replayable=True)
