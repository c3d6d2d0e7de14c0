"""CUDA contexts and streams other than PyTorch's usual ones. Each test has a process of its own to change them in."""

import pytest
from harness import HOPPER, TRITON, finish, on, python


@on(HOPPER, TRITON)
def test_a_green_context(target):
    """The inputs are written late, in that context, so a kernel that ran in another would miss them."""
    script = f"""
        import harness, oracle, torch
        from harness import refill
        from torch.cuda.green_contexts import GreenContext

        target = harness.{target!r}
        case, source = (target.dense(1000, causal=True, seed=seed) for seed in (0, 1))
        for _ in range(3):
            target.run(case), target.run(harness.forward_only(case))
        torch.autograd.set_multithreading_enabled(False)  # autograd's own threads stay in the primary context
        context = GreenContext.create(num_sms=16, device_id=0)
        torch.cuda.synchronize()
        context.set_context()
        target.run(case), target.run(harness.forward_only(case))
        torch.cuda._sleep(300_000_000)
        refill(case, source)
        results = target.run(harness.forward_only(case)), target.run(case)
        torch.cuda.synchronize()
        context.pop_context()
        torch.cuda.synchronize()
        for x in (*results, target.run(case)):
            oracle.check(x, source)
    """
    finish(python(script))


@on(HOPPER)
@pytest.mark.parametrize("shape", ["2000, batch=1, heads=20", "1, 20000, batch=1"], ids=["tile counters", "scratch"])
def test_two_threads_on_their_default_streams(target, shape):
    """Both streams have one handle. Each thread's kernels are held back, so that they overlap the other's."""
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        import harness, torch

        target = harness.{target!r}
        cases = [harness.forward_only(target.dense({shape}, seed=seed)) for seed in (0, 1)]
        expected = [target.run(x).out for x in cases]
        torch.cuda.synchronize()

        def work(case):
            with torch.cuda.stream(torch.cuda.ExternalStream(2)):
                torch.cuda._sleep(100_000_000)
                outs = [target.run(case).out for _ in range(20)]
                torch.cuda.current_stream().synchronize()
                return outs

        with ThreadPoolExecutor(2) as pool:
            runs = list(pool.map(work, cases))
        print(sum(not torch.equal(x, right) for outs, right in zip(runs, expected) for x in outs))
    """
    assert finish(python(script)) == "0"


@on(HOPPER, TRITON)
def test_the_first_call_with_index_tensors_can_be_captured(target):
    """It allocates the pinned memory that faults are reported in."""
    script = f"""
        import harness, oracle, torch
        from harness import capture

        target = harness.{target!r}
        case = harness.forward_only(target.packed([100, 50]))
        graph, results = capture(lambda: target.run(case))
        graph.replay()
        oracle.check(results, case)
    """
    finish(python(script))
