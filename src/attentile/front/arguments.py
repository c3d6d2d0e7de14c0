"""Checks of single arguments, which every entry point shares."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile.core.band import UNBOUNDED
from attentile.front import private

Window = Sequence[int | None]

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
DENSE, PACKED = ("batch", "length", "heads", "dim"), ("tokens", "heads", "dim")
# By name, since not every release's compiler can trace `torch.amp.is_autocast_available`.
_AUTOCAST_DEVICES = ("cuda", "cpu", "xpu", "mps", "hpu", "xla", "mtia")
FLOAT32_MAX = torch.finfo(torch.float32).max


def check_tensor(name: str, x: Tensor, axes: tuple[str, ...]) -> None:
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense torch.Tensor, got {describe(x)}")
    if x.dim() != len(axes):
        raise ValueError(f"{name} must have {len(axes)} dims, {axis_names(axes)}, got shape {tuple(x.shape)}")


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but must be on q's device, {device}")


def check_indices(name: str, x: Tensor, device: torch.device) -> None:
    if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {describe(x)}")
    check_device(name, x, device)


def check_flag(name: str, value: bool) -> None:
    if value is True or value is False:
        return
    # NumPy's bool is no numbers.Integral, and the core does not import NumPy.
    if not ((isinstance(value, numbers.Integral) and value in (0, 1)) or type(value).__name__ in ("bool", "bool_")):
        raise TypeError(f"{name} must be True or False, got {describe(value)}")


def check_hint(name: str, value: int | Tensor | None) -> None:
    """The kernels find lengths on the device, so a hint's value is not needed, and a tensor's is never read."""
    if isinstance(value, Tensor):
        if value.dim() == 0 and value.dtype in (torch.int32, torch.int64):
            return
    elif value is None or is_integer(value):
        if value is not None and value < 0:
            raise ValueError(f"{name} must not be negative, got {value}")
        return
    raise TypeError(f"{name} must be an int or a 0-d int32 or int64 tensor, got {describe(value)}")


def parts(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The arguments of `merge` as two lists."""
    outs, lses = _tensor_list("outs", outs), _tensor_list("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"lses has {len(lses)} parts, but needs one for each of the {len(outs)} in outs")
    first = outs[0]
    if first.dim() not in (3, 4):
        raise ValueError(f"outs[0] must be {axis_names(DENSE)} or {axis_names(PACKED)}, got shape {tuple(first.shape)}")
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for name, tensors, shape in (("outs", outs, tuple(first.shape)), ("lses", lses, lse_shape)):
        for index, x in enumerate(tensors):
            if tuple(x.shape) != shape:
                raise ValueError(f"{name}[{index}] has shape {tuple(x.shape)}, but outs[0] calls for {shape}")
            if x.dtype not in DTYPES:
                raise TypeError(f"{name}[{index}] must be float16, bfloat16, float32 or float64, got {x.dtype}")
            if x.device != first.device:
                raise ValueError(f"{name}[{index}] is on {x.device}, but must be on outs[0]'s device, {first.device}")
    return outs, lses


def autocasts(device: torch.device) -> bool:
    if not private.any_autocast():
        return False
    return device.type in _AUTOCAST_DEVICES and torch.is_autocast_enabled(device.type)


def reaches(window: Window) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2 or not all(x is None or is_integer(x) for x in window):
        raise TypeError(f"window must be a pair (left, right), each an int or None, got {describe(window)}")
    return _reach(window[0]), _reach(window[1])


def _reach(side: int | None) -> int:
    if side is None or side < 0 or side >= UNBOUNDED:
        return UNBOUNDED
    return side if isinstance(side, (int, torch.SymInt)) else int(side)  # int() would fix a symbolic size


def offsets(name: str, x: Tensor, device: torch.device) -> Tensor:
    check_indices(name, x, device)
    if x.dim() != 1 or x.shape[0] == 0:
        raise ValueError(f"{name} must have shape (sequences + 1,), got {tuple(x.shape)}")
    return x


def _tensor_list(name: str, tensors: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(tensors, Tensor) and tensors.dim() > 0:
        tensors = tensors.unbind()
    if not isinstance(tensors, (list, tuple)) or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"{name} must be a list of tensors, or tensors stacked on dim 0, got {describe(tensors)}")
    if len(tensors) == 0:
        raise ValueError(f"{name} is empty, but needs at least one part")
    return list(tensors)


def values(k: Tensor, v: Any) -> tuple[Tensor, bool]:
    """The values that `v` stands for, and whether the keys' gradient is the only place that theirs can go to."""
    if isinstance(v, Tensor) or not (is_integer(v) and isinstance(k, Tensor) and k.dim() > 0):
        return v, v is k
    if not 0 < v <= k.shape[-1]:
        raise ValueError(f"v must be a tensor, or a number of k's first columns from 1 to {k.shape[-1]}; got {v}")
    return k[..., :v], True


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, (float, int, torch.SymFloat, numbers.Real)) and not isinstance(value, bool)


def surely(condition: Any) -> bool:
    """For a condition on sizes that may be symbolic, or depend on data: whether it holds whatever their values."""
    if condition is True or condition is False:
        return condition
    if not (torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)  # torch.jit.trace gives sizes as tensors
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def agree(size: int, other: int) -> bool:
    """Whether two sizes are equal. Where tracing cannot tell, they are taken to be, and the graph checks that."""
    if surely(size == other):
        return True
    if surely(size != other):
        return False
    private.check(size == other)  # type: ignore[no-untyped-call]
    return True


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    for size, need in zip(shape[::-1], full[::-1], strict=False):
        if (size == need) is not True and not (surely(size == 1) or agree(size, need)):
            return False
    return len(shape) <= len(full)


def axis_names(axes: tuple[str, ...]) -> str:
    return f"({', '.join(axes)})"


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"{type(value).__name__} {value!r:.60}"
    if value.is_nested or value.layout != torch.strided:
        return "a nested tensor" if value.is_nested else f"a {value.layout} tensor"
    return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
