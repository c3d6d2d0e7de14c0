"""The back end for Hopper GPUs. See docs/hopper.md."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attentile.core.call import Call
from attentile.core.plan import Plan
from attentile.front import softmax_stats
from attentile.front.launching import OnGpu
from attentile.front.launching import describe as describe
from attentile.front.launching import spoil_rows as spoil_rows
from attentile.front.problem import Problem
from attentile.front.running import Planned
from attentile.jit import nvrtc
from attentile.kernels import hopper
from attentile.kernels.hopper import unit as unit

SUPPORTS = hopper.SUPPORTS


def declines(call: Call, device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it needs tensors on a CUDA device, and these are on {device}"
    return hopper.declines(call) or _device_declines(device)


def prepare(call: Call, device: torch.device) -> Callable[[Problem], Sequence[Tensor]]:
    if call.quantize and call.d_out is not None:
        return functools.partial(_fp8_backward, _planned(call, device, hopper.plan_rounding))
    return _planned(call, device, hopper.plan)


def _planned(call: Call, device: torch.device, plan: Callable[[Call, hopper.Gpu], Plan]) -> Planned:
    return OnGpu(call, device, hopper.ARCHITECTURE, lambda multiprocessors: plan(call, hopper.Gpu(multiprocessors)))


def _fp8_backward(rounding: Planned, problem: Problem) -> Sequence[Tensor]:
    """The 16-bit backward, of the values that the forward rounded to."""
    assert problem.stats is not None
    q, k, v = rounding(problem)
    widths = [x.shape[3] for x in (problem.q, problem.k, problem.v)]
    totals = problem.totals if widths == [x.shape[3] for x in (q, k, v)] else ()
    rounded = dataclasses.replace(problem, q=q, k=k, v=v, quantize=False, totals=totals)
    # FP8 products keep 14 bits of a score, which a huge one shows.
    rounded.stats = softmax_stats.refined(_run, rounded, problem.stats, same_keys=True)
    gradients = _run(rounded)
    cropped = (x if x.shape[3] == n else x[..., :n].contiguous() for x, n in zip(gradients, widths, strict=False))
    return *cropped, *gradients[3:]


def _run(problem: Problem) -> Sequence[Tensor]:
    return _prepared(problem.describe(), problem.q.device)(problem)


_prepared = functools.lru_cache(maxsize=256)(prepare)


@functools.cache
def _device_declines(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return f"it needs an NVIDIA GPU of compute capability 9.0, and this is {torch.cuda.get_device_name(device)}"
    return nvrtc.unavailable()
