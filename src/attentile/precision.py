"""Checks `precision` and the scales of FP8 tensors, and puts them on a Problem."""

import torch
from torch import Tensor

from attentile import arguments
from attentile.arguments import DTYPES, FLOAT32_MAX, describe
from attentile.problem import FP8, Problem

Scale = Tensor | float | None
Scales = tuple[Scale, Scale, Scale]  # of q, k and v


def apply(problem: Problem, q_dtype: torch.dtype, precision: str | None, scales: Scales) -> None:
    """Set the problem's spans first. `q_dtype` is that of the caller's q, which paged attention has since widened."""
    if precision is not None:
        _check_precision(problem, precision)
        problem.quantize = True
    q_scale, k_scale, v_scale = scales
    if q_scale is not None and q_dtype != FP8:
        raise ValueError(f"q_scale is for a q of float8_e4m3fn, and must be None with {q_dtype}")
    if problem.k.dtype == FP8:
        set_scales(problem, scales, "scale")
    elif k_scale is not None or v_scale is not None:
        name, holder = "v_scale" if k_scale is None else "k_scale", "inputs" if problem.page_table is None else "pages"
        raise ValueError(f"{name} is for {holder} of float8_e4m3fn, and must be None with {problem.k.dtype}")


def set_scales(problem: Problem, scales: Scales, noun: str) -> None:
    """For FP8 keys and values. Wider queries have no scale of their own in a Problem, so it joins that of the keys."""
    q_scale = _per_head(problem, "q", noun, scales[0])
    problem.k_scale = _per_head(problem, "k", noun, scales[1])
    problem.v_scale = _per_head(problem, "v", noun, scales[2])
    if problem.q.dtype == FP8:
        problem.q_scale = q_scale
    elif q_scale is not None:
        problem.k_scale = q_scale if problem.k_scale is None else q_scale * problem.k_scale


def _check_precision(problem: Problem, precision: str) -> None:
    if not isinstance(precision, str) or precision != "fp8":
        raise ValueError(f"precision must be None or 'fp8', got {describe(precision)}")
    if problem.k.dtype == FP8:
        given = "q, k and v are" if problem.page_table is None else "the pages are"
        raise ValueError(f"precision='fp8' quantises 16-bit inputs; {given} float8_e4m3fn already, so it must be None")
    if problem.q.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"precision='fp8' needs q, k and v of float16 or bfloat16, got {problem.q.dtype}")


def _per_head(problem: Problem, side: str, noun: str, scale: Scale) -> Tensor | None:
    """`(B, Hk)`, float32."""
    if scale is None:
        return None
    name, device, full = f"{side}_{noun}", problem.q.device, (problem.batch, problem.k.shape[2])
    if not isinstance(scale, Tensor) and arguments.is_number(scale):
        if not abs(scale) <= FLOAT32_MAX:
            raise ValueError(f"{name} must be finite in float32, got {scale}")
        return torch.full((), float(scale), dtype=torch.float32, device=device).expand(full)
    if not isinstance(scale, Tensor) or scale.dtype not in DTYPES or scale.is_nested or scale.layout != torch.strided:
        raise TypeError(f"{name} must be a number or a dense tensor of floats, got {describe(scale)}")
    if scale.shape != full[2 - scale.dim() :] and scale.shape != (1,):
        raise ValueError(f"{name} must be a scalar, (Hk,) or (B, Hk), here {full[1:]} or {full}; got {describe(scale)}")
    arguments.check_device(name, scale, device)
    if scale.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but FP8 tensors have no gradients: call it under torch.no_grad()")
    return scale.float().resolve_neg().expand(full)
