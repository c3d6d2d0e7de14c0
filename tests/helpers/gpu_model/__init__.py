"""Runs the CUDA families on CPU tensors, by compiling their kernels against a model of a GPU.

The files here stand in for those of PTX. The model shows wrong arithmetic, a missing wait and a deadlock. It knows
nothing of speed, registers, fences, or kernels that overlap.
"""

import ctypes
import functools
import itertools
import re
import shutil
import subprocess
from array import array
from pathlib import Path

import harness
import pytest
import torch

from attentile.core.binding import Template
from attentile.front import faults
from attentile.front.backends import hopper as hopper_backend
from attentile.front.backends import warp as warp_backend
from attentile.front.problem import array_of
from attentile.front.running import Planned, Runner
from attentile.jit import cxx
from attentile.kernels import hopper, warp
from attentile.kernels.cuda import source
from attentile.kernels.cuda.job import mean_lengths
from attentile.kernels.cuda.spoil import plan_spoiling

MULTIPROCESSORS = 2  # so few that small problems run both with and without cuts
_MOST_PRODUCTS = 1 << 30  # of q and k, which take some seconds


def prepare(monkeypatch, backend, capability=(9, 0), multiprocessors=MULTIPROCESSORS) -> None:
    """Puts the back end on the model. Each launch has another seed for the order in which its warps run."""
    if _compiler() is None:
        pytest.skip("needs g++ 12 or newer")
    card, seeds = warp.Card(capability, multiprocessors), itertools.count(1)

    class OnModel(Planned):
        def __init__(self, call, device, plan):
            if call.q.size * mean_lengths(call)[1] > _MOST_PRODUCTS:
                pytest.skip("too large for the model")
            super().__init__(call, device)
            self._plan = plan

        def place(self):
            return card

        def new_runner(self, place):
            return _runner(self._plan, self.device, faults.layout_code(self.call.index_names), seeds)

    def spoil_rows(marks, code, out, lse, stats):
        tensors = {"marks": marks, "out": out, "lse": lse} | ({} if stats is None else {"stats": stats})
        arrays = map(array_of, (marks, out, lse))
        _runner(plan_spoiling(*arrays, None if stats is None else array_of(stats)), out.device, code, seeds)(tensors)

    if backend == "warp":
        declines = functools.partial(warp.declines, card=card)
        monkeypatch.setattr(warp_backend, "_planned", lambda x, device: OnModel(x, device, warp.plan(x, card)))
    else:
        declines, gpu = hopper.declines, hopper.Gpu(multiprocessors)
        monkeypatch.setattr(hopper_backend, "_planned", lambda x, device, plan: OnModel(x, device, plan(x, gpu)))
        monkeypatch.setattr(hopper_backend, "_prepared", hopper_backend.prepare)  # which would keep them
    harness.replace_backend(monkeypatch, backend, declines=lambda call, device: declines(call), spoil_rows=spoil_rows)


def _runner(plan, device, code, seeds):
    def launch(addresses, sizes):
        counters = torch.zeros(2, dtype=torch.int32)
        addresses |= {"mailbox": faults.mailbox().data_ptr(), "code": code, "counters": counters.data_ptr()}
        for spec, function, arguments, grid in plan.launches:
            words, run = Template(arguments, _tensor_map).fill(addresses, sizes), _library(spec)[f"launch_{function}"]
            run.restype = ctypes.c_char_p
            fault = run(ctypes.c_void_p(words[-1]), *grid[:3], next(seeds))
            assert fault is None, f"{function} of {source.name(spec)}: {fault.decode()}"
            assert not counters.any(), "the next launch on this stream would find tiles claimed"

    return Runner(plan, device, launch)


def _tensor_map(address, sizes, byte_strides, box):
    return array("Q", [address, *sizes, *byte_strides, *box, 0])


@functools.cache
def _library(spec):
    files = {x.name: x.read_text(encoding="utf-8") for x in Path(__file__).parent.glob("*.hpp")}
    files |= {name.replace(".hpp", ".cuh"): text for name, text in files.items() if "ptx" in name}
    text = source.text(spec, files | {"wgmma.cuh": _product_types(spec)})
    text = re.sub(r"extern __shared__ .* (\w+)\[\];", r"char* const \1 = model::block->shared;", text)
    for name, arguments in re.findall(r"(\w+)\(const __grid_constant__ (\w+)", text):
        mask = name.startswith("map_")
        text += f"#if {'HAS_MASK_HOOK' if mask else 1}\nEXPORT({name}, {arguments})\n#endif\n"
    return cxx.load(_compiler().build(source.name(spec), f"#define ONLY_HOPPER {int(spec.family == 'hopper')}\n{text}"))


def _product_types(spec):
    """In place of the printed wrappers of Hopper's products, what they say of their operands."""
    printed = spec.headers()["wgmma.cuh"]
    shared, registers = re.findall(r"\.f32\.(\w+)\.", printed)[:2] or ("bf16", "bf16")
    high_word = int((re.findall(r"0x\w+", printed) or ["0"])[0], 16)
    return f"""
        #define HAS_WARPGROUPS {int("wgmma" in printed)}
        enum class Type {{ bf16, f16, e4m3 }};
        constexpr Type SHARED_TYPE = Type::{shared}, REGISTER_TYPE = Type::{registers};
        constexpr unsigned GROUP_BYTES = {high_word % (1 << 14) * 16};
    """


@functools.cache
def _compiler():
    """Earlier versions have no _Float16."""
    path = shutil.which("g++")
    version = path and subprocess.run([path, "-dumpversion"], capture_output=True, text=True).stdout.strip()
    flags = "-std=c++17 -Og -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off -fno-gnu-unique -fvisibility=hidden"
    return cxx.Compiler((path,), version, tuple(flags.split())) if path and int(version.split(".")[0]) >= 12 else None
