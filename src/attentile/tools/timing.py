"""Side-by-side timing.

A GPU's clock follows its power draw, and a CPU is shared: a contender that is timed in short bursts, or always first,
looks better than it is. So contenders take turns in shuffled order, and only ratios within one race mean much.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from attentile.tools.machine import synchronize

Call = Callable[[], object]

_BLOCK_SECONDS = 0.02


def race(calls: Mapping[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    """Median seconds a call. Each call must have run before, so that none of them compiles here."""
    gpu = device.type == "cuda"
    elapsed, least = (_gpu_seconds, 2) if gpu else (_wall_seconds, 1)
    repeats = {}
    for name, call in calls.items():
        if gpu:
            _repeat(call, 2)
        repeats[name] = max(least, round(_BLOCK_SECONDS / elapsed(call, 3 if gpu else 1)))

    def block(name: str) -> float:
        if gpu:  # an unmeasured block brings the clock to where this contender holds it
            _repeat(calls[name], repeats[name])
        return elapsed(calls[name], repeats[name])

    return take_turns(list(calls), block, rounds)


def fastest(call: Call, device: torch.device, rounds: int) -> float:
    """The least seconds that a call took, the host's share included."""

    def wait() -> None:
        call()
        synchronize(device)

    synchronize(device)
    return min(_wall_seconds(wait, 1) for _ in range(rounds))


def host_race(calls: Mapping[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    """Median seconds until a call returns, without waiting for the device."""

    def block(name: str) -> float:
        _repeat(calls[name], 10)
        synchronize(device)
        return _wall_seconds(calls[name], 100)  # too few to fill the launch queue, which would make the host wait

    return take_turns(list(calls), block, rounds)


def kernel_seconds(call: Call, repeats: int = 1) -> dict[str, list[float]]:
    """For each GPU kernel that calls made back to back launch, how long each of its launches took, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _repeat(call, repeats)
        torch.cuda.synchronize()
    launches: dict[str, list[float]] = {}
    for event in sorted(profile.events() or (), key=lambda x: x.time_range.start):
        if event.device_type.name == "CUDA":
            launches.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1e6)
    return launches


def take_turns(names: list[str], block: Callable[[str], float], rounds: int) -> dict[str, float]:
    """The median of what `block` gives for each name."""
    samples: dict[str, list[float]] = {name: [] for name in names}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            samples[name].append(block(name))
    return {name: statistics.median(times) for name, times in samples.items()}


def _repeat(call: Call, repeats: int) -> None:
    for _ in range(repeats):
        call()


def _wall_seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    _repeat(call, repeats)
    return (time.perf_counter() - start) / repeats


def _gpu_seconds(call: Call, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()
    _repeat(call, repeats)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats
