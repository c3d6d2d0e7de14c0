"""What the cpu back end adds to the conformance suite: threads, memory, planning and its own code for variants."""

import dataclasses
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import harness
import pytest
import torch
import variant_oracle
from harness import CPU, CPU_BF16, assert_identical, on
from oracle import Case
from torch.utils._python_dispatch import TorchDispatchMode
from variant_oracle import every_helper, integers, normal

import attentile
from attentile.core.band import Band
from attentile.front import dispatch, options, shortcut
from attentile.front.backends import cpu
from attentile.front.problem import Problem
from attentile.jit import cxx
from attentile.kernels.cpu import interrupts, schedule, spec, variant


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@on(CPU, CPU_BF16)
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (70, 9)}], ids=str)
def test_one_kv_head_gives_the_same_bits_on_any_number_of_threads(target, threads, band):
    case = target.dense(300, 333, batch=1, heads=6, kv_heads=1, **band)
    threads(1)
    alone = target.check(case, deterministic=True)
    for count in (2, 7):
        threads(count)
        harness.assert_identical(target.run(case, deterministic=True), alone)
    target.check(case)


def test_one_kv_head_is_shared_among_all_threads():
    rows, dims, tile = 8 * 1024, 128, 64
    assert schedule.workers(16, 1, rows, 1024, dims, tile) == 16
    for threads in (16, None):
        assert rows // (tile * schedule.chunk_tiles(threads, 1, rows, dims, tile, schedule.BACKWARD_CHUNK)) >= 16


def test_one_long_sequence_decodes_on_all_threads():
    assert schedule.decode(16, 1, 1, 4, 512, 256) == (16, 1)
    assert schedule.decode(2, 1, 8, 4, 512, 256) == (2, 8)  # enough splits, so a task reads whole tokens


@on(CPU)
def test_decoding_gives_the_same_bits_on_any_number_of_threads(target, threads):
    case = harness.forward_only(target.dense(2, 2500, heads=6, kv_heads=3, window=(2000, 0)))
    threads(1)
    alone = target.check(case)
    for count in (2, 7):
        threads(count)
        harness.assert_identical(target.run(case), alone)


@on(CPU, CPU_BF16)
@pytest.mark.parametrize("kind", ["plain", "score", "mask", "dropout"])
def test_decoding_gives_the_same_bits_whether_heads_are_read_together_or_apart(target, threads, kind):
    threads(1)  # one task has all the heads
    case = target.dense(3, 700, heads=6, kv_heads=3)
    given = {
        "plain": {},
        "score": {"alibi_slopes": torch.linspace(0.001, 0.02, 6)},
        "mask": {"mask": lambda b, h, i, j: j // 64 % 3 != h // 2},
        "dropout": {"dropout_p": 0.3},
    }[kind]

    def run(k, v):
        torch.manual_seed(0)
        return attentile.attention(case.q, k, v, window=(603, 0), return_lse=True, backend="cpu", **given)

    together = run(case.k.contiguous(), case.v.contiguous())
    apart = run(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (case.k, case.v)))
    assert all(map(torch.equal, together, apart))


def test_a_tiny_call_wakes_no_thread():
    assert schedule.workers(16, 4, 8, 8, 128, 64) == 1
    assert schedule.decode(16, 1, 3, 3, 1, 128) == (1, 3)


@pytest.mark.parametrize("scale", [0.0, 1.0, 0.125, 128**-0.5, -0.3, 1e-30, 77.0])
def test_the_scale_splits_exactly(scale):
    power, rest = schedule.split_scale(scale)
    assert power * rest == scale and rest >= 0.5
    assert abs(power) <= 1 and abs(math.frexp(power)[0]) in (0, 0.5)


@on(CPU)
def test_threads_call_at_once(target):
    cases = [target.dense(200, seed=seed, causal=True) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: target.run(case, deterministic=True), cases))
    for case, result in zip(cases, results, strict=True):
        harness.assert_identical(result, target.run(case, deterministic=True))


@on(CPU)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_its_threads(target, threads):
    threads(3)
    case = target.dense(300)
    problem = Problem(case.q, case.k, case.v, 0.125)

    def run():  # not through autograd, which refuses a child once it has started a GPU's threads
        problem.stats = problem.new_stats()
        out, lse = dispatch.forward(problem, "cpu")
        return out, *dispatch.backward(dataclasses.replace(problem), "cpu", out, lse, case.d_out, None)

    def agrees():
        return all(map(torch.equal, run(), expected)) and torch.get_num_threads() == 3

    expected = run()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(0 if agrees() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert agrees()


@on(CPU)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_ctrl_c_ends_a_long_call(target, threads, direction, ctrl_c):
    """Left alone, the call would run for hours, and the test would time out. A handler that returns ends nothing."""
    threads(3)
    case = target.dense(2000, batch=1)
    expected = target.run(case, deterministic=True)
    x = case.q[:1, :1, :1, :8].expand(1, 1 << 22, 1, 8)
    problem = Problem(x, x, x, 1.0)
    problem.stats = problem.new_stats().zero_()
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        dispatch.forward(problem, "cpu") if direction == "forward" else dispatch.backward(problem, "cpu", x, x, x, None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interrupts, "LONG", 0)
        patch.setattr(interrupts, "ThreadPoolExecutor", pools := mock.Mock(wraps=ThreadPoolExecutor))
        shortcut.forget()  # a plan keeps whether it is long
        handler = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            (timer := threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT))).start()
            assert_identical(target.run(case, deterministic=True), expected)
            timer.join()
        finally:
            signal.signal(signal.SIGINT, handler)
            shortcut.forget()
    assert pools.called


@on(CPU)
def test_denormals_survive_a_call(target):
    target.run(target.dense(300))
    assert (torch.full((1 << 17,), 2.0**-126) / 4).all()  # long enough to reach the pool's threads


class Allocations(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if all(result is not x for x in args):
            self.bytes += result.nbytes
        return result


@on(CPU, CPU_BF16)
def test_memory_is_within_half_again_of_the_tensors(target, threads):
    threads(2)
    case = target.dense(32768, batch=1, heads=1, kv_heads=1)
    problem = Problem(case.q, case.k, case.v, 0.125, band=Band(-64, 0))  # scratch does not depend on the band
    with Allocations() as allocations:
        problem.stats = problem.new_stats()
        dispatch.backward(problem, "cpu", *dispatch.forward(problem, "cpu"), case.d_out, None)
    given, results = 4 * case.q.nbytes, 4 * case.q.nbytes
    assert results < allocations.bytes <= 1.5 * (given + results) - given


@on(CPU)
def test_every_vector_helper(target):
    variant_oracle.check(target, target.dense(70, 150, batch=1, dim=16), every_helper(target))


def documents(ids):
    return {"mask": lambda b, h, i, j: ids[b, i] == ids[b, j]}


@on(CPU)
def test_documents_over_every_level_of_the_tile_map(target, threads):
    """Too long for the oracle, and for a kernel that visited every tile; packing the documents gives the same."""
    threads(3)
    lengths = integers(target, 1, 150, 1000).tolist()
    packed = target.packed(lengths, heads=1, kv_heads=1, dim=8)
    dense = Case(*(x[None] for x in harness.tensors(packed)))
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    for ours, expected in zip(target.run(dense, **documents(ids)), target.run(packed), strict=True):
        torch.testing.assert_close(ours[0], expected, atol=2e-5, rtol=1e-5)


@on(CPU)
def test_chunks_that_skip_blocks_add_in_order(target, threads):
    case = target.dense(900, batch=1, heads=2, kv_heads=1, dim=16)
    settings = documents(torch.arange(900)[None] // 70 % 3) | {"deterministic": True}  # documents that come back
    threads(1)
    alone, _ = variant_oracle.check(target, case, settings)
    threads(5)
    harness.assert_identical(target.run(case, **settings), alone)


@on(CPU)
@pytest.mark.parametrize("shape", [(2, 4, 200, 200), (1, 4, 200, 200), (1, 1, 200, 200)], ids=str)
@pytest.mark.parametrize("copied", [0, 1 << 20], ids=["shared", "copied"])
def test_threads_share_a_captured_gradient(target, threads, monkeypatch, shape, copied):
    monkeypatch.setattr(variant, "_COPIED", copied)
    case, bias = target.dense(200, dim=32), normal(target, *shape)

    def gradient(count, deterministic):
        threads(count)
        return variant_oracle.check(target, case, lambda x: {"bias": x, "deterministic": deterministic}, bias)[1][0]

    gradient(4, False)
    assert harness.same_bits(gradient(4, True), gradient(1, True))


@pytest.mark.parametrize(("shape", "lines"), [((3, 4, 300, 300), 6), ((1, 4, 300, 300), 2), ((3, 1, 300, 300), 1)])
def test_a_large_gradient_is_ordered_on_as_many_threads_as_cannot_meet(shape, lines):
    q, k = torch.empty(3, 300, 4, 8), torch.empty(3, 300, 2, 8)
    problem = Problem(q, k, k, 1.0)
    options.apply(problem, bias=torch.empty(shape))
    problem.variant = problem.variant._replace(wanted=(0,))
    assert variant._lines(problem.describe(), problem.hooks(True).hooks) == lines


@on(CPU)
@pytest.mark.parametrize("queries", [1, spec.FEW_ROWS // 2, spec.FEW_ROWS // 2 + 1])
@pytest.mark.parametrize("keys", [spec.FEW_KEYS, 700])
def test_the_backward_cancels_a_huge_score_from_either_forward_kernel(target, queries, keys):
    """Each query takes one value, so dV is exact only if the backward repeats the forward's sums bit for bit."""
    case = target.dense(queries, keys, scale=1e6)
    results = target.run(case)
    torch.testing.assert_close(results.dv.sum((1, 2)), case.d_out.sum((1, 2)))


def test_without_a_compiler_it_declines_and_the_fallback_runs(monkeypatch):
    monkeypatch.setattr(cxx, "_candidates", lambda: iter(()))
    monkeypatch.setattr(cpu, "supported_isas", lambda: [spec.AVX2])
    monkeypatch.setattr(cpu, "toolchain", cpu.toolchain.__wrapped__)
    monkeypatch.setattr(dispatch, "_warned", set())
    q = torch.ones(1, 3, 1, 4)
    with pytest.raises(ValueError, match="pip install ziglang"):
        attentile.attention(q, q, q, backend="cpu")
    with pytest.warns(UserWarning, match=r"no working C\+\+ compiler"):
        torch.testing.assert_close(attentile.attention(q, q, q), q)


@on(CPU, CPU_BF16)
def test_short_sequences_on_both_sides_of_the_choice_of_kernel(target):
    """The host and the kernels must agree on it, or a sequence would be computed twice or not at all."""
    pairs = [
        (rows + x, spec.FEW_KEYS + y) for rows in (spec.FEW_ROWS // 2, spec.FEW_ROWS) for x in (0, 1) for y in (0, 1)
    ]
    shape = {"heads": 2, "kv_heads": 2, "dim": 40, "dim_v": 21}
    for queries, keys in pairs:
        target.check(target.dense(queries, keys, **shape))
        target.check(target.packed([queries, 0, queries], [keys, 5, keys], **shape))
    target.check(target.packed(*zip(*pairs, strict=True), **shape))


@on(CPU, CPU_BF16)
def test_threads_that_claim_runs_of_short_sequences_miss_none(target, threads):
    threads(3)
    target.check(target.dense(13, batch=211, heads=5, kv_heads=5, dim=24))
