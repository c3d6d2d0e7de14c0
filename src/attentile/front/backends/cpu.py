"""Runs the plans of `kernels.cpu` on tensors, on PyTorch's threads."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile.core.call import Call
from attentile.core.plan import Plan
from attentile.front import lists, private
from attentile.front.problem import Problem
from attentile.front.running import Planned, Runner
from attentile.kernels import cpu
from attentile.kernels.cpu import SUPPORTS as SUPPORTS
from attentile.kernels.cpu import spec
from attentile.kernels.cpu import unit as unit
from attentile.kernels.cpu.launcher import Launcher, Toolchain, first_toolchain

ORDERED_GRADIENTS = True
_OMP_PAUSE_SOFT = 1


def declines(call: Call, device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it needs tensors on the CPU, and these are on {device}"
    found = cpu.declines(call) or toolchain()
    return found if isinstance(found, str) else None


def describe() -> str:
    """The instruction set and the compiler in use, or why there is none."""
    found = toolchain()
    return found if isinstance(found, str) else f"{found.isa.name}, built by {found.compiler.version}"


def prepare(call: Call, device: torch.device) -> Planned:
    return _Dense(call, device) if call.dense and call.selection is None else _Surveyed(call, device)


class _Dense(Planned):
    def place(self) -> Any:
        return torch.get_num_threads(), None

    def new_runner(self, place: Any) -> Runner:
        tools, (threads, survey) = toolchain(), place
        assert isinstance(tools, Toolchain)
        plan = cpu.plan(self.call, cpu.Processor(tools.isa, threads, is_intel()), survey)
        launcher = Launcher(plan, tools, _allocate, parallel_for())
        return Runner(plan, self.device, lambda addresses, _: launcher(addresses))


class _Surveyed(_Dense):
    """The host reads the lengths, which also checks them. The kernels check a Selection's lists."""

    _last: tuple[object, cpu.Survey, "array[int]"] | None = None  # a model's layers have the same lengths

    def _survey(self, problem: Problem) -> tuple[cpu.Survey, "array[int]"]:
        values, last = [x.tolist() for x in _indices(problem)], self._last
        if last is None or last[0] != values or problem.page_table is not None:
            last = self._last = values, *cpu.survey(self.call, problem.sequences())
        return last[1], last[2]

    def plan(self, problem: Problem) -> Plan:
        return self.runner((torch.get_num_threads(), self._survey(problem)[0])).plan

    def repeater(self, problem: Problem) -> tuple[Runner, Sequence[Tensor]] | None:
        if problem.page_table is not None or problem.selection is not None:
            return None
        survey, table = self._survey(problem)
        if survey.unused_queries and problem.d_out is None and (problem.stats is not None or problem.into is not None):
            return None
        runner = self.runner((torch.get_num_threads(), survey))

        def launch(addresses: dict[str, int], sizes: Sequence[int] | None) -> None:
            runner.launch(addresses | {"sequences": table.buffer_info()[0]}, sizes)

        return Runner(runner.plan, self.device, launch), _indices(problem)

    def __call__(self, problem: Problem) -> Sequence[Tensor]:
        survey, table = self._survey(problem)
        if survey.unused_queries and problem.stats is not None and problem.d_out is None:
            problem.stats[..., 0], problem.stats[..., 1] = 0.0, -torch.inf
        if survey.unused_queries and problem.into is not None:
            problem.into.zero_()
        runner = self.runner((torch.get_num_threads(), survey))
        if problem.selection is None:
            return runner(problem.arrays(), sequences=table.buffer_info()[0])
        bad = array("i", [0])
        results = runner(problem.arrays(), sequences=table.buffer_info()[0], bad=bad.buffer_info()[0])
        if bad[0]:
            lists.check(problem)
        return results


def _indices(problem: Problem) -> list[Tensor]:
    return [x for x in (*problem.queries, *problem.keys) if x is not None]


def _allocate(size: int) -> tuple[Tensor, int]:
    workspace = torch.empty(size, dtype=torch.uint8, device="cpu")
    return workspace, workspace.data_ptr()


@functools.cache
def toolchain() -> Toolchain | str:
    """The best that works here, or why none does."""
    if sys.platform == "win32":
        return "its kernels cannot be built on Windows"
    reason = f"it needs AVX2 or NEON, and torch reports {torch.backends.cpu.get_cpu_capability()} on this processor"
    try:
        parallel_for()
    except (OSError, AttributeError) as error:
        return f"torch's thread pool is out of reach: {error}"
    return first_toolchain(supported_isas(), reason)


def supported_isas() -> list[spec.Isa]:
    """Those that this processor runs, best first. torch's ATEN_CPU_CAPABILITY can lower the list."""
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return [spec.NEON]
    capability = torch.backends.cpu.get_cpu_capability() if machine in ("x86_64", "amd64") else None
    if capability != "AVX512":
        return [spec.AVX2] if capability == "AVX2" else []
    if not private.has_avx512_bf16():
        return [spec.AVX512, spec.AVX2]
    # Linux kills a process that uses AMX unasked. This asks, by arch_prctl(ARCH_REQ_XCOMP_PERM), for all threads.
    return [spec.AMX] * private.request_amx() + [spec.AVX512_BF16, spec.AVX512, spec.AVX2]


@functools.cache
def is_intel() -> bool:
    """False where the system does not say."""
    try:
        with open("/proc/cpuinfo", "rb") as file:
            return b"GenuineIntel" in file.read(256)
    except OSError:
        return False


@functools.cache
def parallel_for() -> int | None:
    """The address of torch_parallel_for. Raises OSError or AttributeError if it is out of reach."""
    library = private.native_library()
    address = ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value
    # A forked child would wait forever for GNU OpenMP's threads, which only its parent has. Once they are paused, each
    # process starts its own at the next call.
    with contextlib.suppress(AttributeError):  # no OpenMP, or one before 5.0
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT))
    return address
