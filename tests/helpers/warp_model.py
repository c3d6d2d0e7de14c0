"""Runs the `warp` back end on CPU tensors, by compiling its kernels against warp_model.hpp."""

import ctypes
import functools
import re
import shutil
import subprocess
from pathlib import Path

import harness
import pytest

from attentile.core.binding import Template
from attentile.front import faults
from attentile.front.backends import warp as backend
from attentile.front.problem import array_of
from attentile.front.running import Runner
from attentile.jit import cxx
from attentile.kernels import warp
from attentile.kernels.cuda import source
from attentile.kernels.cuda.spoil import plan_spoiling

MULTIPROCESSORS = 2  # so few that small problems run both with and without cuts


def prepare(monkeypatch, capability) -> None:
    if _compiler() is None:
        pytest.skip("needs g++ 12 or newer")
    card = warp.Card(capability, MULTIPROCESSORS)

    def plan(call, device):
        runner = _runner(warp.plan(call, card), device, faults.layout_code(call.index_names))
        return lambda problem: runner(problem.arrays())

    def spoil_rows(marks, code, out, lse, stats):
        tensors = {"marks": marks, "out": out, "lse": lse} | ({} if stats is None else {"stats": stats})
        arrays = map(array_of, (marks, out, lse))
        _runner(plan_spoiling(*arrays, None if stats is None else array_of(stats)), out.device, code)(tensors)

    monkeypatch.setattr(backend, "_planned", plan)
    changes = {"declines": lambda call, device: warp.declines(call, card), "spoil_rows": spoil_rows}
    harness.replace_backend(monkeypatch, "warp", **changes)


def _runner(plan, device, code):
    def launch(addresses, sizes):
        addresses |= {"mailbox": faults.mailbox().data_ptr(), "code": code}
        for spec, function, arguments, grid in plan.launches:
            words = Template(arguments).fill(addresses, sizes)
            getattr(_library(spec), f"launch_{function}")(ctypes.c_void_p(words[-1]), *grid[:3])

    return Runner(plan, device, launch)


@functools.cache
def _library(spec):
    model = Path(__file__).with_suffix(".hpp").read_text(encoding="utf-8")
    groups = f"#define HAS_WARPGROUPS {int(spec.warpgroups)}"
    text = source.text(spec, {"ptx.cuh": model, "warp_ptx.cuh": "", "warpgroup_ptx.cuh": "", "wgmma.cuh": groups})
    for name, arguments in re.findall(r"(\w+)\(const __grid_constant__ (\w+)", text):
        mask = name.startswith("map_")
        text += f"#if {'HAS_MASK_HOOK' if mask else 1}\nEXPORT({name}, {arguments})\n#endif\n"
    return cxx.load(_compiler().build(source.name(spec), text))


@functools.cache
def _compiler():
    """Earlier versions have no _Float16."""
    path = shutil.which("g++")
    version = path and subprocess.run([path, "-dumpversion"], capture_output=True, text=True).stdout.strip()
    flags = (
        "-std=c++17",
        "-O1",
        "-w",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-fno-gnu-unique",
    )
    return cxx.Compiler((path,), version, flags) if path and int(version.split(".")[0]) >= 12 else None
