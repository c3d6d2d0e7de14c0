"""Runs plans on tensors: allocates their buffers, makes their copies, and gives the launches their addresses."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from attentile.core.call import Call
from attentile.core.plan import Add, Buffer, Copy, Plan, Sum
from attentile.front import private
from attentile.front.problem import TYPES, Problem

Launch = Callable[[dict[str, int], Sequence[int] | None], None]  # takes addresses by name, and a Stretch's sizes


class Runner:
    """One plan, on one device."""

    def __init__(self, plan: Plan, device: torch.device, launch: Launch) -> None:
        self.plan, self.device, self.launch, self.empty = plan, device, launch, private.allocator(device)
        self._before = [(x.name, x.array.shape, x.array.strides, TYPES[x.array.dtype], _work(x)) for x in plan.before]

    def __call__(self, tensors: dict[str, Tensor], **numbers: int) -> list[Tensor]:
        """`tensors` are the call's own, by name. `numbers` fill any other holes."""
        return self.run(tensors, {name: x.data_ptr() for name, x in tensors.items()} | numbers, None)

    def run(self, tensors: dict[str, Tensor], addresses: dict[str, int], sizes: Sequence[int] | None) -> list[Tensor]:
        """It adds the plan's own arrays to both. Of the call's tensors it needs only those that a step reads."""
        for name, shape, strides, dtype, work in self._before:
            x = tensors[name] = self.empty(shape, strides, dtype)
            addresses[name] = x.data_ptr()
            if work is not None:
                work(x, tensors)
        self.launch(addresses, sizes)
        for step in self.plan.after:
            self._finish(step, tensors)
        return [tensors[name] for name in self.plan.results]

    def _finish(self, step: Copy | Add | Sum, tensors: dict[str, Tensor]) -> None:
        if isinstance(step, Copy):
            tensors[step.name] = self.empty(step.array.shape, step.array.strides, TYPES[step.array.dtype])
            _copy(step, tensors[step.name], tensors)
        elif isinstance(step, Add):
            tensors[step.total].add_(tensors[step.part])
        else:  # unlike sum, cumsum adds in one order on any number of threads
            total = tensors[step.total].view(-1)
            total.copy_(tensors[step.rows][:, : len(total)].cumsum(0)[-1])


class Planned:
    """Runs the problems that one Call describes. It keeps a Runner for each place that they have run in."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.call, self.device = call, device
        self.runner = functools.lru_cache(maxsize=8)(self.new_runner)

    def place(self) -> Hashable:
        """All that decides the plan beside the call and its tensors' values, or None if no call may be repeated."""
        raise NotImplementedError

    def new_runner(self, place: Hashable) -> Runner:
        raise NotImplementedError

    def plan(self, problem: Problem) -> Plan:
        return self.runner(self.place()).plan

    def repeater(self, problem: Problem) -> tuple[Runner, Sequence[Tensor]] | None:
        """A Runner that does all of this problem's work, if any can, and the tensors whose values it was made for."""
        return self.runner(self.place()), ()

    def __call__(self, problem: Problem) -> Sequence[Tensor]:
        return self.runner(self.place())(problem.arrays())


def _work(step: Buffer | Copy) -> Callable[[Tensor, dict[str, Tensor]], object] | None:
    if isinstance(step, Copy):
        return functools.partial(_copy, step)
    fill = step.fill
    return None if fill is None else lambda x, _: x.fill_(fill)


def _copy(step: Copy, to: Tensor, tensors: dict[str, Tensor]) -> None:
    source = tensors[step.source].detach()
    if source.shape[-1:] > to.shape[-1:]:
        source = source[..., : to.shape[-1]]
    elif source.shape[-1:] < to.shape[-1:]:
        to = to.zero_()[..., : source.shape[-1]]
    to.copy_(source) if step.factor == 1 else torch.mul(source, step.factor, out=to)
