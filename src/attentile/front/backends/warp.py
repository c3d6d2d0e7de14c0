"""The back end for short sequences, float32, and NVIDIA cards other than Hopper. See docs/warp.md."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attentile.core.call import Call
from attentile.core.plan import Plan
from attentile.front import launching
from attentile.front.launching import describe as describe
from attentile.front.launching import spoil_rows as spoil_rows
from attentile.front.problem import Problem
from attentile.front.running import Planned, Runner
from attentile.jit import nvrtc
from attentile.kernels import warp
from attentile.kernels.warp import unit as unit

SUPPORTS = warp.SUPPORTS


def declines(call: Call, device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"it needs tensors on an NVIDIA GPU, and these are on {device}"
    return warp.declines(call, card(device)) or nvrtc.unavailable()


def leads(call: Call, device: torch.device) -> bool:
    return declines(call, device) is None and warp.leads(call, card(device))


def prepare(call: Call, device: torch.device) -> Callable[[Problem], Sequence[Tensor]]:
    return _planned(call, device)


def _planned(call: Call, device: torch.device) -> Planned:
    def planned(tf32: bool) -> Planned:
        def plan(multiprocessors: int) -> Plan:
            return warp.plan(call, card(device)._replace(multiprocessors=multiprocessors), tf32)

        return launching.OnGpu(call, device, launching.architecture(device), plan)

    return _ByPrecision(planned(False), planned(True)) if call.q.dtype == "float32" else planned(False)


@functools.cache
def card(device: torch.device) -> warp.Card:
    """The card to plan for, but for its multiprocessors, of which a context may have only some.

    Kernels are compiled for the real card, so ATTENTILE_PLAN_FOR can try the plans of a lesser one on it.
    """
    real = warp.Card(torch.cuda.get_device_capability(device), 0)
    name = os.environ.get("ATTENTILE_PLAN_FOR", "").strip()
    lesser = {"{}.{}".format(*x): warp.Card(x, 0) for x in warp.CAPABILITIES if real.can_stand_in_for(warp.Card(x, 0))}
    if name and name not in lesser:
        raise ValueError(f"ATTENTILE_PLAN_FOR must be one of {', '.join(lesser)} on this GPU; got {name!r}")
    return lesser.get(name, real)


class _ByPrecision(Planned):
    """Follows PyTorch's switch for float32 products, which may change between calls."""

    def __init__(self, exact: Planned, tf32: Planned) -> None:
        super().__init__(exact.call, exact.device)
        self._plans = exact, tf32

    def place(self) -> Hashable:
        place = self._plans[0].place()
        return place and (place, torch.backends.cuda.matmul.fp32_precision == "tf32")

    def new_runner(self, place: Any) -> Runner:
        return self._plans[place[1]].runner(place[0])
