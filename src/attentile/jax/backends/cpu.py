"""Runs the plans of `kernels.cpu` on XLA's buffers. A plan may depend on the lengths, so the handler makes it."""

import ctypes
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from attentile.core.array import Array
from attentile.core.call import Call, Description
from attentile.core.plan import Buffer, Plan, Sum
from attentile.jax.backends import ffi, processor
from attentile.jax.problem import Arrays, Task, converted
from attentile.kernels import cpu
from attentile.kernels.cpu import unit as unit
from attentile.kernels.cpu.launcher import Launcher, Toolchain

_TARGET = "attentile_cpu"


def declines(call: Call) -> str | None:
    found = cpu.declines(call) or call.unsupported(cpu.SUPPORTS) or processor.toolchain()
    return found if isinstance(found, str) else None


def describe() -> str:
    found = processor.toolchain()
    return found if isinstance(found, str) else f"{found.isa.name}, built by {found.compiler.version}"


def run(task: Task, arrays: Arrays) -> Arrays:
    text, results = ffi.to_text(task.call, task.stats, task.fault), task.results
    operands = [arrays[name] for name in task.call.arrays()]
    return dict(zip(results, ffi.call(_TARGET, text, operands, list(results.values())), strict=True))


class _Handler:
    """Executes the calls that have one text."""

    def __init__(self, text: bytes) -> None:
        call, stats, self._fault = ffi.from_text(text)
        self._given, self._results = call, Task(call, stats=stats).results
        self._arrays: dict[str, Array] = call.arrays() | self._results
        self._call: Call = dataclasses.replace(call, stats=self._arrays.get("stats"))
        self._planned = functools.lru_cache(maxsize=8)(self._plan)

    def __call__(self, places: list[int]) -> None:
        addresses, survey = dict(zip(self._arrays, places, strict=True)), None
        arrays = dict(self._arrays)

        def view(name: str) -> Any:
            x = arrays[name]
            memory: Any = (ctypes.c_char * (x.size * x.itemsize)).from_address(addresses[name])
            return np.frombuffer(memory, jnp.dtype(x.dtype)).reshape(x.shape)

        bad = ctypes.c_int32()  # the kernels set it if a Selection's list has a bad value
        if not self._call.dense or self._call.selection is not None:
            survey, table = self._survey(converted(self._given, Description, lambda name, _: view(name)))
            addresses |= {"sequences": table.buffer_info()[0], "bad": ctypes.addressof(bad)}
            if survey.unused_queries and "stats" in self._results:
                view("stats")[...] = 0, -np.inf
        plan, launcher = self._planned(survey)
        held = []
        for step in plan.before:
            assert isinstance(step, Buffer), "the operands come in the types that the kernels read"
            if step.name not in self._results:
                memory, addresses[step.name] = _allocate(step.array.size * step.array.itemsize)
                arrays[step.name] = step.array
                held.append(memory)
            if step.fill is not None:
                view(step.name).fill(step.fill)
        launcher(addresses)
        if bad:
            raise ValueError("the Selection's indices must be -1, or name a block that starts within its sequence")
        for last in plan.after:
            assert isinstance(last, Sum)
            total = view(last.total).reshape(-1)
            np.sum(view(last.rows)[:, : len(total)], 0, out=total)
        if self._fault and len(rows := np.nonzero(view("lse") > -np.inf)[2]):
            raise ValueError(f"{self._fault}, for row {rows[0]} of the queries")

    def _survey(self, layout: Description[Any]) -> tuple[cpu.Survey, Any]:
        """Reading the lengths checks them. Raises ValueError."""
        sequences = layout.sequences()
        if (table := layout.page_table) is not None:
            pool, size = layout.k.shape[:2]
            used = np.arange(table.shape[1]) * size < layout.keys.lengths[:, None]
            for b, page in np.argwhere(used & ((table < 0) | (table >= pool)))[:1]:
                raise ValueError(f"page_table[{b}, {page}] is {table[b, page]}, but must be from 0 to {pool - 1}")
        return cpu.survey(self._call, sequences)

    def _plan(self, survey: cpu.Survey | None) -> tuple[Plan, Launcher]:
        tools = processor.toolchain()
        if not isinstance(tools, Toolchain):
            raise RuntimeError(f"this program was compiled for the 'cpu' back end, which cannot run here: {tools}")
        plan = cpu.plan(self._call, processor.describe(tools.isa), survey)
        return plan, Launcher(plan, tools, _allocate, processor.PARALLEL_FOR)


def _allocate(size: int) -> tuple[object, int]:
    memory = np.empty(size + 64, np.uint8)
    return memory, memory.ctypes.data + -memory.ctypes.data % 64


_handler = functools.lru_cache(maxsize=1024)(_Handler)
ffi.register(_TARGET, "cpu", lambda frame: _handler(frame.text)(frame.addresses))
