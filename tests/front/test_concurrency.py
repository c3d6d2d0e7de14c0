"""Threads, CUDA streams and CUDA graphs: calls share no state, and never wait for the GPU."""

import dataclasses
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from harness import CPU, HOPPER, Target, assert_identical, capture, finish, on, python, refill
from oracle import Case, Results

from attentile.kernels.cuda import launcher


def cases_of_many_tiles(target: Target) -> list[Case]:
    options = {"heads": 8, "kv_heads": 4, "causal": True}
    return [target.dense(1000, batch=4, **options), target.packed([900, 3, 0, 1500, 700], seed=1, **options)]


def test_fresh_thread(target):
    case = target.dense(200, causal=True)
    with ThreadPoolExecutor(1) as pool:
        oracle.check(pool.submit(target.run, case).result(), case)


@pytest.mark.skipif(not torch.backends.mkl.is_available() or not hasattr(os, "fork"), reason="needs MKL and fork")
@pytest.mark.slow
def test_the_first_result_of_a_process_is_as_exact_as_later_ones():
    """MKL's threads race in its first call, in one process of forty."""
    script = """
        import os, torch, attentile
        wrong = 0
        for _ in range(200):
            if not os.fork():
                torch.set_num_threads(2)
                torch.ones(40, 1) @ torch.ones(1, 32)  # as in a model, a product and the threads have run before
                torch.ones(2**17).add(1)
                first, second = (attentile.nn.sinusoidal_positions(64, 128, dtype=torch.float64) for _ in range(2))
                os._exit(not torch.equal(first, second))
            wrong += os.wait()[1] != 0
        print(wrong)
    """
    assert finish(python(script, OMP_WAIT_POLICY="active")) == "0"


def test_threads_at_once(target):
    cases = [target.dense(100 + 50 * seed, seed=seed, causal=True) for seed in range(4)]
    run = functools.partial(target.run, deterministic=True)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(run, cases * 5))
    for index, results in enumerate(runs):
        if index < len(cases):
            oracle.check(results, cases[index])
        assert_identical(results, runs[index % len(cases)])


@on(HOPPER, CPU)
@pytest.mark.slow
def test_first_calls_of_a_process_come_from_threads(target):
    """They race to load the kernels, and on a GPU have no context yet."""
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        import harness, oracle, torch

        target = harness.{target!r}
        cases = [target.dense(300, seed=seed) for seed in range(4)]
        with ThreadPoolExecutor(4) as pool:
            for results, case in zip(pool.map(target.run, cases), cases):
                oracle.check(results, case)
        print("checked")
    """
    assert finish(python(script)) == "checked"


@on(HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["any-order", "ordered"])
def test_two_streams_at_once(target, deterministic):
    cases = cases_of_many_tiles(target)
    expected = [target.check(case, deterministic=deterministic) for case in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # lets the host queue up work on both
    runs = []
    for _ in range(8):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                runs.append((index, target.run(cases[index], deterministic=deterministic)))
    torch.cuda.synchronize()
    for index, results in runs:
        if deterministic:
            assert_identical(results, expected[index])
        else:
            assert_identical(Results(*results[:2]), Results(*expected[index][:2]))
            for ours, reference in zip(results[2:], expected[index][2:], strict=True):
                torch.testing.assert_close(ours, reference, rtol=0.01, atol=1e-4)


@on(HOPPER)
def test_work_is_ordered_on_the_current_stream(target):
    """A kernel launched on another stream would read the inputs before they are filled."""
    source, case = target.dense(seed=1), target.dense()
    target.run(case)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        refill(case, source)
        results = target.run(case)
    torch.cuda.synchronize()
    oracle.check(results, source)


@on(HOPPER)
def test_no_call_waits_for_the_gpu(target, monkeypatch):
    monkeypatch.delenv("ATTENTILE_CHECK", raising=False)
    case = target.packed([100, 0, 250], tail=3, causal=True)
    hint = target.index([250])[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = target.run(case, max_seqlen_q=hint, max_seqlen_k=hint)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    oracle.check(results, case)


@on(HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["any-order", "ordered"])
@pytest.mark.parametrize("dim", [64, 50])
def test_graph_replays_with_new_values(target, dim, deterministic):
    case = target.dense(300, dim=dim, causal=True)
    target.run(case, deterministic=deterministic)
    graph, results = capture(lambda: target.run(case, deterministic=deterministic))
    for seed in (1, 2, 3):
        refill(case, target.dense(300, dim=dim, seed=seed))
        graph.replay()
        oracle.check(results, case)


@on(HOPPER)
@pytest.mark.parametrize("check", ["0", "1"], ids=["unchecked", "ATTENTILE_CHECK"])
def test_graph_replays_with_new_lengths(target, check, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CHECK", check)
    case = target.packed([250] * 4, [250] * 4, causal=True)
    target.run(case)
    graph, results = capture(lambda: target.run(case, max_seqlen_q=250, max_seqlen_k=250))
    for lengths_q, lengths_k in [
        ([1000, 0, 0, 0], [1000, 0, 0, 0]),
        ([1, 129, 0, 300], [700, 5, 20, 0]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([250] * 4, [1, 1, 1, 997]),
    ]:
        case.cu_q.copy_(target.offsets(lengths_q))
        case.cu_k.copy_(target.offsets(lengths_k))
        graph.replay()
        oracle.check(results, case)


@on(HOPPER)
@pytest.mark.parametrize("room", [True, False], ids=["kept counters", "too many graphs"])
def test_graphs_replay_at_once(target, room, monkeypatch):
    """Captured on one stream and replayed on two, they must not share that stream's counters."""
    if not room:
        monkeypatch.setattr(launcher, "STREAM_SLOTS", 0)
    cases = cases_of_many_tiles(target)
    expected = [target.run(case, deterministic=True) for case in cases]
    graphs = [capture(functools.partial(target.run, case, deterministic=True)) for case in cases]
    torch.cuda.synchronize()
    for graph, _ in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            for _ in range(8):
                graph.replay()
    torch.cuda.synchronize()
    for (_, results), reference in zip(graphs, expected, strict=True):
        assert_identical(results, reference)


@on(HOPPER)
def test_first_call_of_a_process_is_captured(target):
    """Kernels are then loaded in the middle of the capture."""
    script = """
        import oracle, torch
        from harness import HOPPER

        cases = [HOPPER.dense(300, causal=True), HOPPER.packed([100, 250], tail=4)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            runs = [HOPPER.run(case) for case in cases]
        for _ in range(2):
            graph.replay()
            for results, case in zip(runs, cases):
                oracle.check(results, case)
        print("checked")
    """
    assert finish(python(script)) == "checked"


@on(HOPPER)
def test_a_gpu_that_is_not_the_current_one(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = dataclasses.replace(target, device="cuda:1")
    other.check(other.packed([100, 250], causal=True))
    assert torch.cuda.current_device() == 0
