"""Builds seeded cases, and runs them on one back end."""

import dataclasses
import functools
import itertools
import os
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from types import SimpleNamespace

import oracle
import pytest
import torch
from oracle import Case, Results
from torch import Tensor

import attentile
from attentile.front import dispatch, operands, ops, shortcut
from attentile.front.problem import Problem
from attentile.kernels.hopper import filling

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@dataclasses.dataclass(frozen=True)
class Target:
    """A back end, on a device, in a dtype. Values are drawn on the CPU, so every device gets the same ones."""

    backend: str
    device: str
    dtype: torch.dtype
    card: tuple[int, int] | None = None  # the compute capability that `warp` plans for, if it is not the real one
    dim: int = 64  # of a case that names none
    # Unless 0, Hopper's forward packs heads into its tiles, and cuts their keys this many times. With None it chooses.
    cuts: int | None = 0

    def __str__(self) -> str:
        card = "-sm{}{}".format(*self.card) if self.card else ""
        path = f"-dim{self.dim}" * (self.dim != 64) + f"-cut{self.cuts}" * (self.cuts != 0)
        return f"{self.backend}-{self.device}-{str(self.dtype).removeprefix('torch.')}{card}{path}"

    @property
    def modelled(self) -> bool:
        """Whether it is a CUDA family on the model of a GPU."""
        return self.device == "cpu" and self.backend in ("hopper", "warp")

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, FP32)

    def dense(self, lq=150, lk=None, *, batch=2, heads=4, kv_heads=2, dim=None, dim_v=None, seed=0, **options) -> Case:
        """A random case with gradients for both the output and the LSE. `options` are fields of Case."""
        dim = self.dim if dim is None else dim
        lk, dim_v = lq if lk is None else lk, dim if dim_v is None else dim_v
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape: int, dtype: torch.dtype = self.dtype) -> Tensor:
            return torch.randn(batch, *shape, generator=generator).to(self.device, dtype)

        tensors = draw(lq, heads, dim), draw(lk, kv_heads, dim), draw(lk, kv_heads, dim_v), draw(lq, heads, dim_v)
        return Case(*tensors, draw(heads, lq, dtype=self.lse_dtype), **options)

    def packed(self, lengths_q: Sequence[int], lengths_k: Sequence[int] | None = None, *, tail=0, **options) -> Case:
        """As `dense`, with `tail` rows after the last sequence."""
        case = self.dense(sum(lengths_q) + tail, sum(lengths_k or lengths_q) + tail, batch=1, **options)
        cu_k = None if lengths_k is None else self.offsets(lengths_k)
        return Case(*(x[0] for x in tensors(case)), case.causal, case.window, case.scale, self.offsets(lengths_q), cu_k)

    def offsets(self, lengths: Sequence[int]) -> Tensor:
        return self.index([0, *itertools.accumulate(lengths)])

    def index(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def call(self, case: Case, q: Tensor, k: Tensor, v: Tensor, **options) -> tuple[Tensor, Tensor]:
        """The public function that the case is for, on these tensors."""
        options = {"causal": case.causal, "window": case.window, "scale": case.scale, "return_lse": True, **options}
        if case.cu_q is None:
            return attentile.attention(q, k, v, backend=self.backend, **options)
        return attentile.attention_varlen(q, k, v, case.cu_q, case.cu_k, backend=self.backend, **options)

    def run(self, case: Case, **options) -> Results:
        return differentiate(lambda *qkv: self.call(case, *qkv, **options), case)

    def check(self, case: Case, *, fp32_scores: bool = False, **options) -> Results:
        """Runs the case and holds it to the oracle, to the promised dtypes, and to leaving its inputs alone."""
        inputs = [x for x in (*tensors(case), case.cu_q, case.cu_k) if x is not None]
        before = [x.clone() for x in inputs]
        results = self.run(case, **options)
        assert all(map(same_bits, inputs, before)), "an input was modified"
        for name, x in results._asdict().items():
            assert x is None or x.dtype == (self.lse_dtype if name == "lse" else self.dtype), name
        assert results.out.is_contiguous() and results.lse.is_contiguous()
        oracle.check(results, case, fp32_scores=fp32_scores)
        return results


HOPPER, HOPPER_FP16 = Target("hopper", "cuda", BF16), Target("hopper", "cuda", FP16)
HOPPER_FREE = Target("hopper", "cuda", BF16, cuts=None)
HOPPER_CUT, HOPPER_WIDE = Target("hopper", "cuda", BF16, cuts=3), Target("hopper", "cuda", BF16, dim=512)
WARP, WARP_FP16, WARP_FP32 = (Target("warp", "cuda", dtype) for dtype in (BF16, FP16, FP32))
CPU, CPU_BF16, CPU_FP16 = (Target("cpu", "cpu", dtype) for dtype in (FP32, BF16, FP16))
TILED, TILED_CUDA = Target("tiled", "cpu", FP64), Target("tiled", "cuda", FP32)
TRITON, TRITON_FP32 = Target("triton", "cuda", BF16), Target("triton", "cuda", FP32)

# One for each path through a back end; its other dtypes differ only in how they convert.
CUDA = (HOPPER, WARP, WARP_FP32)
MAIN_TARGETS = (*CUDA, CPU, CPU_BF16, TILED)
ALL_TARGETS = (
    *MAIN_TARGETS,
    HOPPER_FP16,
    WARP_FP16,
    CPU_FP16,
    TILED_CUDA,
    *(Target("tiled", "cpu", x) for x in (FP32, BF16, FP16)),
)


def needs_the_range_of_float32(target: Target) -> None:
    """On a T4 every target is float16, which cannot hold such a test's inputs."""
    if target.dtype == FP16:
        pytest.skip("float16 cannot hold these values")


def params(*targets: Target) -> list:
    return [pytest.param(x, id=str(x), marks=[pytest.mark.gpu] if x.device == "cuda" else []) for x in targets]


def on(*targets: Target) -> pytest.MarkDecorator:
    """Runs a test's `target` fixture over these, in place of MAIN_TARGETS."""
    return pytest.mark.parametrize("target", params(*targets), indirect=True)


def tensors(case: Case) -> tuple[Tensor, ...]:
    return case.q, case.k, case.v, case.d_out, case.d_lse


def forward_only(case: Case) -> Case:
    return dataclasses.replace(case, d_out=None, d_lse=None)


def differentiate(function, case: Case) -> Results:
    """`function(q, k, v) -> (out, lse)`, and the gradients that the case asks for."""
    seeds = {index: x for index, x in enumerate((case.d_out, case.d_lse)) if x is not None}
    leaves = [x.detach().requires_grad_(bool(seeds)) for x in (case.q, case.k, case.v)]
    results = function(*leaves)
    gradients = torch.autograd.grad([results[i] for i in seeds], leaves, list(seeds.values())) if seeds else ()
    return Results(*(x.detach() for x in results), *gradients)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike torch.equal, true of NaN and itself."""
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(integer), b.view(integer))


def assert_identical(a: Results, b: Results) -> None:
    for name, x, y in zip(Results._fields, a, b, strict=True):
        assert (x is None and y is None) or same_bits(x, y), f"{name} differs"


_PRELUDE = """
import atexit, gc, sys, time

# Looking for garbage, on the way and at exit, is a third of the time that a process takes to import torch and end.
gc.disable()
atexit.register(gc.freeze)

# After a backward on a GPU returns, autograd's thread still needs the GIL to let go of the gradients. If Python has
# begun to shut down by then, the process aborts. PyTorch has no call that waits for that thread, so it is given time.
@atexit.register
def _let_autograd_finish():
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        time.sleep(1)
"""


def python(script: str, *args: object, **environment: object) -> subprocess.Popen:
    """Starts a fresh interpreter, which finds what this one does. `finish` collects it."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **environment}
    return subprocess.Popen(
        [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, args)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen, seconds: float = 300) -> str:
    """What it printed. It must succeed."""
    with process:
        try:
            output, errors = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def intercept(monkeypatch, backend: str, around) -> None:
    """Each problem that reaches this back end goes to `around(run, problem)`, where `run` is what would have run it."""
    prepare = dispatch.BACKENDS[backend].prepare
    monkeypatch.setattr(dispatch.BACKENDS[backend], "prepare", lambda *x: functools.partial(around, prepare(*x)))
    shortcut.forget()


def problems(monkeypatch, backend: str) -> list[Problem]:
    """Those that reach this back end from now on. A backward has `d_out`."""
    seen = []
    intercept(monkeypatch, backend, lambda run, problem: seen.append(problem) or run(problem))
    return seen


def replace_backend(monkeypatch, name: str, **changes) -> None:
    """Puts a copy of the back end in its place, with these of its functions or constants changed."""
    monkeypatch.setitem(dispatch.BACKENDS, name, SimpleNamespace(**vars(dispatch.BACKENDS[name]) | changes))
    shortcut.forget()


def force_filling(monkeypatch, cuts: int) -> None:
    """Keeps Hopper's forward to the kernels of large calls, which small cases would not choose. See Target.cuts."""

    def choose(job, usual, short):
        if usual.merges or not cuts:
            return chosen(job, usual, short) if usual.paged else filling.cost(job, usual, 1)
        spec = filling.for_few_tiles(job, short)
        return filling.cost(job, spec, min(cuts, filling.most_cuts(job, spec)))

    chosen = filling.choose
    monkeypatch.setattr(filling, "choose", choose)
    if cuts:
        monkeypatch.setattr(filling, "least_blocks", lambda spec: 1)


def record_problems(monkeypatch) -> list[Problem]:
    """A list that gains each Problem given to `ops.attend`. The calls still run."""
    seen, attend = [], ops.attend
    monkeypatch.setattr(shortcut, "_learn", lambda *_: None)  # or a repeated call would not come by
    monkeypatch.setattr(ops, "attend", lambda problem, name: seen.append(problem) or attend(problem, name))
    return seen


def operator_arguments(problem: Problem, backend: str) -> tuple:
    return operands.to_operator(*operands.split(problem, backend))


def capture(function):
    """A graph of `function`, and the tensors that each replay fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def refill(case: Case, source: Case) -> None:
    for x, new in zip(
        (*tensors(case), case.cu_q, case.cu_k), (*tensors(source), source.cu_q, source.cu_k), strict=True
    ):
        if x is not None:
            x.copy_(new)
