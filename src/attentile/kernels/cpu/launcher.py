"""Builds and loads a plan's kernels, and runs them."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

from attentile.core.binding import Template
from attentile.core.plan import Plan
from attentile.jit import cxx
from attentile.kernels.cpu import interrupts
from attentile.kernels.cpu.spec import Isa, Spec, program_source
from attentile.variants import Hooks

Kernel = Callable[[int, int | None, int | None, int | None], int]  # `run` of cpp/schedule.hpp
Allocate = Callable[[int], tuple[object, int]]  # for so many bytes: what keeps them alive, and their address


class Toolchain:
    """A compiler, an instruction set, and the kernels that they have given so far."""

    def __init__(self, isa: Isa) -> None:
        """Raises NoCompilerError."""
        self.isa = isa
        self.compiler = cxx.find(isa.flags, isa.probe)
        # Threads that race build the same bytes. A lock would stay locked in a child forked during a build.
        self.kernel = functools.cache(self._kernel)
        self.program = functools.cache(self._program)

    def _kernel(self, spec: Spec) -> Kernel:
        library = cxx.load(self.compiler.build(spec.name, spec.source()))
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(("run", library))  # releases the GIL

    def _program(self, hooks: Hooks) -> int:
        """The address of the functions' Program."""
        compiler = dataclasses.replace(self.compiler, flags=(*self.compiler.flags, "-fwrapv", "-fno-math-errno"))
        library = cxx.load(compiler.build("cpu-program", program_source(hooks, self.isa)))
        return ctypes.addressof(ctypes.c_char.in_dll(library, "program"))


def first_toolchain(isas: Iterable[Isa], reason: str) -> Toolchain | str:
    """For the first of them that a compiler builds, or why none does. That is `reason` if there are none to try."""
    for isa in isas:
        try:
            return Toolchain(isa)
        except cxx.NoCompilerError as error:
            reason = str(error)
    return reason


class Launcher:
    """A plan's launches. `parallel_for` is the address of a thread pool's entry, which a plan for one thread lacks."""

    def __init__(self, plan: Plan, toolchain: Toolchain, allocate: Allocate, parallel_for: int | None = None) -> None:
        self._allocate, self._parallel_for = allocate, parallel_for
        self._runs = [
            (Template(x.arguments), interrupts.guard(toolchain.kernel(x.spec), x.geometry.work)) for x in plan.launches
        ]
        hooks = plan.launches[0].geometry.hooks if plan.launches else None  # all launches have the same
        self._program = hooks and toolchain.program(hooks)

    def __call__(self, addresses: Mapping[str, int]) -> None:
        if self._program:
            addresses = {**addresses, "program": self._program}
        for template, kernel in self._runs:
            words = template.fill(addresses)
            status = kernel(words[-1], None, self._parallel_for, None)
            if status > 0:  # the bytes of a workspace that is too large for the kernel to allocate
                _held, workspace = self._allocate(status)
                status = kernel(words[-1], workspace, self._parallel_for, None)
            if status != 0:
                raise RuntimeError("the thread pool could not run the attention kernel")
