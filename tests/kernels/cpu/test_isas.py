"""The one source under each compiler and instruction set, emulated where this processor lacks it."""

import ctypes
import dataclasses
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import paged_harness
import pytest
import torch
import variant_oracle
from harness import BF16, CPU, CPU_BF16, CPU_FP16, assert_identical, forward_only, on
from variant_oracle import every_helper, normal

from attentile.front import private, shortcut
from attentile.front.backends import cpu
from attentile.jit import cxx
from attentile.kernels.cpu import schedule, spec
from attentile.kernels.cpu.launcher import Toolchain
from tests.conformance import test_extremes as extremes
from tests.conformance import test_selection as selection

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


def check(target):
    """Every tile width, ragged dims, edge blocks, rows without keys, and chunks that take turns."""
    for lq, lk, dim, dim_v, options in [
        (150, 131, 64, 64, {"causal": True}),
        (83, 200, 37, 90, {"window": (70, 9)}),
        (21, 70, 1, 3, {}),
        (1, 65, 24, 40, {}),
        (7, 600, 64, 32, {"causal": True}),
    ]:
        case = target.dense(lq, lk, batch=1, heads=2, kv_heads=1, dim=dim, dim_v=dim_v, **options)
        target.check(case, deterministic=True)
    target.check(target.dense(2, 200, batch=1, heads=6, kv_heads=3, dim=32, window=(170, 0)))  # heads read together


def check_variants(target):
    """Both layouts of scores, in both forward kernels, and FP8 pages."""
    for lq in (83, 3):
        case = target.dense(lq, 131, batch=1, heads=2, kv_heads=1, dim=32, causal=True)
        variant_oracle.check(target, case, every_helper(target) | {"dropout_p": 0.2, "sinks": normal(target, 2)})
        variant_oracle.check(target, case, lambda x: {"bias": x}, normal(target, 1, 2, lq, 131))
        variant_oracle.check(target, case, {"softcap": 2.0})
    paged_harness.paged(target, [1, 40], [600, 70], fp8=True).check(causal=True, k_scale=0.5, v_scale=2.0)


def use(monkeypatch, isa):
    toolchain = Toolchain(isa)
    monkeypatch.setattr(cpu, "toolchain", lambda: toolchain)
    shortcut.forget()


def zig():
    if importlib.util.find_spec("ziglang") is None:
        pytest.skip("needs ziglang")
    return list(cxx._candidates())[-1]


@pytest.fixture(params=["g++", "clang++", "zig"])
def each_compiler(request, monkeypatch):
    if request.param != "zig" and not shutil.which(request.param):
        pytest.skip(f"needs {request.param}")
    candidate = zig() if request.param == "zig" else ((shutil.which(request.param),), ())
    monkeypatch.setattr(cxx, "_candidates", lambda: [candidate])


@on(CPU_BF16)
@pytest.mark.slow
def test_each_compiler(target, each_compiler, monkeypatch):
    use(monkeypatch, cpu.supported_isas()[0])
    check(target)


@on(CPU, CPU_BF16, CPU_FP16)
@pytest.mark.parametrize("isa", cpu.supported_isas(), ids=lambda isa: isa.name)
@pytest.mark.slow
def test_each_instruction_set_of_this_processor(target, isa, monkeypatch):
    use(monkeypatch, isa)
    check(target)


@on(CPU, CPU_BF16)
@pytest.mark.parametrize("isa", cpu.supported_isas()[1:], ids=lambda isa: isa.name)
@pytest.mark.slow
def test_a_selection_on_each_instruction_set(target, isa, monkeypatch):
    """The conformance suite runs the best one, in every type."""
    use(monkeypatch, isa)
    for seed in range(30):
        selection.check(target, *selection.dense(target, seed))
    for seed in range(100, 108):
        selection.test_beside_every_option(target, seed)


@x86_only
@pytest.mark.parametrize("isa", [spec.AVX512_BF16, spec.AMX], ids=lambda isa: isa.name)
@pytest.mark.slow
def test_avx512_builds(each_compiler, isa):
    kernel = spec.Spec("backward", "bfloat16", isa, hooked=True)
    assert cxx.find(kernel.isa.flags, kernel.isa.probe).build(kernel.name, kernel.source())


# Each assembly statement of the AVX-512 bf16 build as C++, for lane i, in the names of the function around it.
INSTRUCTIONS = {
    "": "",
    "vmaxps": "a[i] = a[i] > b[i] ? a[i] : b[i]",
    "vminps": "a[i] = a[i] < b[i] ? a[i] : b[i]",
    "vreduceps": "x[i] = __builtin_isinf(x[i]) ? 0 : x[i] - __builtin_floorf(x[i])",
    "vscalefps": "a[i] *= __builtin_exp2f(__builtin_floorf(x[i]))",
    "vpmovzxwd": "wide[i] = x[i]",
    "vcvtph2ps": "wide[i] = from_fp16(x[i])",
    "vcvtps2ph": "__builtin_trap()",
    "vcvtneps2bf16": "result[i] = to_bf16(x[i])",
    "vcvtne2ps2bf16": "half(words, i) = to_bf16(a[i]), half(words, 16 + i) = to_bf16(b[i])",
    "vpermw": "if (Vec old = words; i == 0) for (int j = 0; j < 32; ++j) half(words, j) = half(old, half(order, j))",
    "vdpbf16ps": "for (int j = 2 * i + 1; j >= 2 * i; --j) sum[i] += to_fp32(half(a, j)) * to_fp32(half(b, j))",
}
AMX_MODEL = (Path(__file__).parents[2] / "helpers/amx_model.hpp").read_text()
BF16_HELPERS = """
#define half(words, j) ((unsigned short*)&words)[j]
static int to_bf16(float x) { unsigned u = *(int*)&x; return x != x ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16; }
static float to_fp32(unsigned u) { return u <<= 16, *(float*)&u; }
static float from_fp16(unsigned h) { unsigned u = h >> 15 << 31 | (h & 0x7fff) << 13; return *(float*)&u * 0x1p112f; }
"""


def call_to_the_amx_model(statement):
    """An assembly statement as a call, with the operands that its text names, in that order."""
    name, text, values = statement[1], statement[2], re.findall(r'"(\w)"\((\w+)\)', statement[3])
    assert name in ("tilezero", "tdpbf16ps") or '"memory"' in statement[3]
    operands = [f"&{value}" if constraint == "m" else value for constraint, value in values]
    text = re.sub(r"\((%\d),(%\d),(\d)\)", r"\1, \2 * \3", text)  # base, index and scale
    return f"model::{name}({re.sub(r'%(?:%tmm%c)?(.)', lambda x: operands[int(x[1])], text)});"


def with_instructions_modelled(source):
    def model(statement):
        body = INSTRUCTIONS.get(statement[1], "")  # the rest are NEON's, and are not compiled
        return f"for (int i = 0; i < {16 if body else 0}; ++i) {body};"

    source = re.sub(r'asm volatile\("(\w*tile\w+|tdp\w+)(.*?)"(.*?)\);', call_to_the_amx_model, source)
    return AMX_MODEL + BF16_HELPERS + re.sub(r'asm\("(\w*).*\);', model, source)


def use_a_model(monkeypatch, isa):
    source = spec.Spec.source
    monkeypatch.setattr(spec.Spec, "source", lambda *args: with_instructions_modelled(source(*args)))
    use(monkeypatch, dataclasses.replace(isa, flags=("-D__AVX512F__", "-O0", "-w"), probe=""))


@x86_only
@on(CPU_BF16)
@pytest.mark.parametrize("isa", [spec.AVX512_BF16, spec.AMX], ids=lambda isa: isa.name)
@pytest.mark.slow
def test_the_paired_layout_with_its_instructions_modelled(target, isa, monkeypatch):
    use_a_model(monkeypatch, isa)
    check(target)
    check_variants(target)


@x86_only
@on(CPU_BF16)
def test_the_frozen_shift_with_amx_modelled(target, monkeypatch):
    """Each way out of it: scores that outgrow it, a shift too large to round, huge values, NaN, and the band."""
    use_a_model(monkeypatch, spec.AMX)
    key = torch.arange(extremes.KEYS)
    for stairs in (key // 400, key // 130, (key == 333).long()):
        case = extremes.with_levels(target, extremes.steps([0, 20, 30, 38, 45, 90, 300], stairs, rising=True))
        case.v *= 2.0**60
        target.check(forward_only(case), fp32_scores=True)
    extremes.test_huge_values(target, rising=True)
    extremes.test_equal_scores_of_1e10(target, 1e10)
    extremes.test_nan_in_every_key(target)

    case = forward_only(target.dense(100, 900, batch=1, heads=1, kv_heads=1, dim=96, dim_v=40, window=(600, 0)))
    whole = target.check(case)
    monkeypatch.setattr(schedule, "chunk_tiles", lambda *_: 1)  # the second task starts at another block
    assert_identical(target.run(case), whole)
    case.k[0, 500, 0, 7] = torch.nan
    assert target.run(case).out.isnan().all()


@x86_only
@pytest.mark.parametrize("refusing", [None, "system", "compiler"])
def test_amx_gives_way_to_the_dot_product_if_it_is_refused(monkeypatch, refusing):
    def find(flags, instruction):
        if refusing == "compiler" and "tmm" in instruction:
            raise cxx.NoCompilerError

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(private, "has_avx512_bf16", lambda: True)
    monkeypatch.setattr(private, "request_amx", lambda: refusing != "system")
    monkeypatch.setattr(cxx, "find", find)
    assert cpu.toolchain.__wrapped__().isa is (spec.AVX512_BF16 if refusing else spec.AMX)


@pytest.mark.skipif(spec.AMX not in cpu.supported_isas(), reason="needs AMX")
@on(CPU_BF16)
def test_amx_is_shared_with_torch(target):
    case, x = target.dense(300, causal=True), normal(target, 200, 200, dtype=BF16)

    def theirs():  # which give the registers other shapes, on the same threads
        return x @ x, torch.nn.functional.scaled_dot_product_attention(*[case.q[:, :75].transpose(1, 2)] * 3)

    before, ours = theirs(), target.check(case, deterministic=True)
    assert all(map(torch.equal, theirs(), before))
    assert_identical(target.run(case, deterministic=True), ours)


BASE = 1 << 36
# Maps standard input at BASE, and runs the Call that lies at its start, with the workspace a gibibyte further on.
ARM_MAIN = """
static long call(long number, long a, long b = 0, long c = 0, long d = 0, long e = 0) {
  register long x8 asm("x8") = number, x0 asm("x0") = a, x1 asm("x1") = b, x2 asm("x2") = c, x3 asm("x3") = d,
                x4 asm("x4") = e, x5 asm("x5") = 0;
  asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
  return x0;
}
extern "C" {
int sched_yield() { return 0; }
void* malloc(unsigned long) { return nullptr; }
void free(void*) {}
void* memset(void* to, int x, unsigned long n) { while (n--) ((volatile char*)to)[n] = x; return to; }
void* memcpy(void* to, const void* from, unsigned long n) {
  while (n--) ((volatile char*)to)[n] = ((const char*)from)[n];
  return to;
}
void _start() {
  constexpr long kMmap = 222, kExit = 93, kReadWrite = 3, kShared = 0x11, kAnonymous = 0x32;
  auto packed = (WORKER::Call*)call(kMmap, BASE, 1 << 30, kReadWrite, kShared, 0);
  long bytes = run(packed, nullptr, nullptr, nullptr);
  auto workspace = (char*)call(kMmap, BASE + (1 << 30), bytes, kReadWrite, kAnonymous, -1);
  memset(workspace, 0xff, bytes);
  ParallelFor in_turn = [](i64, i64 end, i64, auto body, void* self) { return body(0, end, self), 0; };
  call(kExit, run(packed, workspace, in_turn, nullptr));
}
}
"""


class EmulatedNeon(Toolchain):
    """Tensors travel in a file, and their addresses point into it."""

    isa = spec.NEON

    def __init__(self, folder):
        self.folder, self.storages, self.end = folder, {}, 4096
        command, flags = zig()
        flags += (*(x for x in cxx._FLAGS if x not in ("-shared", "-fPIC")), "-target", "aarch64-linux-none")
        self.compiler = cxx.Compiler(command, cxx._execute([*command, "--version"]).stdout, flags)

    def kernel(self, kernel_spec):
        main = ARM_MAIN.replace("WORKER", kernel_spec.kind.title()).replace("BASE", f"{BASE}L")
        program = self.folder / kernel_spec.name
        program.write_bytes(self.compiler.build("neon", kernel_spec.source() + main))
        program.chmod(0o700)
        size = spec.declarations(kernel_spec.kind)["ForwardCall" if kernel_spec.kind == "forward" else "Call"].size
        return lambda arguments, *_: self.run(program, ctypes.string_at(arguments, size))

    def address(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.storages:
            self.storages[storage.data_ptr()] = self.end, torch.empty(0, dtype=torch.uint8).set_(storage)
            self.end += storage.nbytes() + -storage.nbytes() % 64
        return BASE + self.storages[storage.data_ptr()][0] + tensor.storage_offset() * tensor.element_size()

    def run(self, program, call):
        path = self.folder / "memory"
        path.write_bytes(call.ljust(self.end))
        memory = torch.from_file(str(path), shared=True, size=self.end, dtype=torch.uint8)
        for start, data in self.storages.values():
            memory[start : start + len(data)] = data
        with path.open("r+b") as file:
            subprocess.run(["qemu-aarch64", program], stdin=file, check=True, timeout=120)
        for start, data in self.storages.values():
            data.copy_(memory[start : start + len(data)])
        return 0


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64")
@on(CPU, CPU_BF16, CPU_FP16)
@pytest.mark.slow
def test_neon_under_qemu(target, monkeypatch, tmp_path):
    neon = EmulatedNeon(tmp_path)
    monkeypatch.setattr(cpu, "toolchain", lambda: neon)
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: neon.address(tensor))
    check(target)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs a cross compiler for Arm")
def test_gcc_on_arm_leaves_only_libc_to_be_found(tmp_path):
    def undefined(source, flags):
        (tmp_path / "kernel.so").write_bytes(cxx.Compiler(("aarch64-linux-gnu-g++",), "", flags)._run("arm", source))
        listed = cxx._execute(["aarch64-linux-gnu-nm", "-Duj", str(tmp_path / "kernel.so")])
        return set(listed.stdout.split())

    assert undefined(cxx._PROBE % "", cxx._FLAGS), "the probe would not show a missing runtime"
    flags = (*cxx._FLAGS, *cxx.system_flags("linux", "aarch64"))
    source = spec.Spec("backward", "bfloat16", spec.NEON, hooked=True).source()
    assert undefined(source, flags) <= {"malloc", "free", "memset", "memcpy", "memmove", "sched_yield"}
