"""Checks the tensors of a dense, packed or paged batch, and starts its Problem."""

import math

import torch
from torch import Tensor

from attentile.core.band import UNBOUNDED, Band
from attentile.core.layout import Spans
from attentile.front import arguments, private
from attentile.front.arguments import DENSE, DTYPES, FLOAT32_MAX, PACKED, Window, describe
from attentile.front.problem import FP8, Problem

PAGES = ("pages", "page size", "heads", "dim")


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: Window | None,
    scale: float | None,
    deterministic: bool,
    fp8: bool = False,
) -> Problem:
    """With `fp8`, the tensors may also be float8_e4m3fn."""
    q, k, v = _operands(q, k, v, DENSE, fp8)
    return banded(q, k, v, causal, window, scale, deterministic)


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    causal: bool,
    window: Window | None,
    scale: float | None,
    deterministic: bool,
    fp8: bool = False,
) -> Problem:
    q, k, v = _operands(q, k, v, PACKED, fp8)
    problem = banded(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), causal, window, scale, deterministic)
    problem.queries = problem.keys = Spans(arguments.offsets("cu_seqlens_q", cu_seqlens_q, q.device))
    if cu_seqlens_k is not None:
        problem.keys = Spans(arguments.offsets("cu_seqlens_k", cu_seqlens_k, q.device))
        if cu_seqlens_k.shape[0] != cu_seqlens_q.shape[0]:
            raise ValueError(
                f"cu_seqlens_k has {cu_seqlens_k.shape[0]} entries, but needs cu_seqlens_q's {cu_seqlens_q.shape[0]}"
            )
    return problem


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    evicted: Tensor | None,
    causal: bool,
    window: Window | None,
    scale: float | None,
    deterministic: bool,
) -> Problem:
    q = queries(q, k, v, cu_seqlens_q is not None)
    device = q.device
    problem = banded(q, k, v, causal, window, scale, deterministic)
    if cu_seqlens_q is not None:
        problem.queries = Spans(arguments.offsets("cu_seqlens_q", cu_seqlens_q, device))
    batch = problem.batch
    problem.page_table = _per_sequence("page_table", page_table, 2, batch, device)
    if evicted is not None:
        _per_sequence("evicted", evicted, 1, batch, device)
    problem.keys = Spans(None, None, _per_sequence("lengths", lengths, 1, batch, device), evicted)
    return problem


def refuse_gradients(name: str, x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but paged attention has no gradients: call it under torch.no_grad()")


def queries(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> Tensor:
    """Checks all three, and gives q four dims. A q of FP8 becomes bfloat16, which holds it exactly."""
    arguments.check_tensor("q", q, arguments.PACKED if packed else arguments.DENSE)
    arguments.check_tensor("k_pages", k, PAGES)
    arguments.check_tensor("v_pages", v, PAGES)
    device, dtype = q.device, k.dtype
    arguments.check_device("k_pages", k, device)
    arguments.check_device("v_pages", v, device)
    if q.dtype in DTYPES[:3] and arguments.autocasts(device):  # pages stay as they are: a cache is too much to copy
        q = q.to(dtype if dtype in DTYPES else torch.get_autocast_dtype(device.type))
    if q.dtype == FP8:
        if dtype != FP8 or v.dtype != FP8:
            raise TypeError(f"a q of float8_e4m3fn needs k_pages and v_pages of the same, got {dtype} and {v.dtype}")
        q = q.to(torch.bfloat16)
    if q.dtype not in DTYPES:
        raise TypeError(f"q must be float16, bfloat16, float32 or float64, or float8_e4m3fn, got {q.dtype}")
    if v.dtype != dtype or (dtype != q.dtype and dtype != FP8):
        raise TypeError(
            f"k_pages and v_pages must both be q's {q.dtype}, or both float8_e4m3fn; got {dtype} and {v.dtype}"
        )
    pages, slots, kv_heads, dim = k.shape
    *_, heads, query_dim = q.shape
    value_pages, value_slots, value_heads, _ = v.shape
    if dim != query_dim:
        need = "k_pages must have the head dim of q"
    elif value_pages != pages or value_slots != slots or value_heads != kv_heads:
        need = "v_pages must have the pages, the page size and the heads of k_pages"
    elif heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        need = "the heads of q must be a multiple of the heads of k_pages"
    elif slots == 0:
        need = "a page must have at least one slot"
    else:
        return q.unsqueeze(0) if packed else q
    raise ValueError(
        f"{need}; got q {tuple(q.shape)}, and k_pages {tuple(k.shape)} and v_pages {tuple(v.shape)}, "
        f"read as ({', '.join(PAGES)})"
    )


def _per_sequence(name: str, x: Tensor, dims: int, batch: int, device: torch.device) -> Tensor:
    arguments.check_indices(name, x, device)
    if x.dim() != dims or x.shape[0] != batch:
        need = "(B,)" if dims == 1 else "(B, max_pages)"
        raise ValueError(f"{name} must be {need}, with the queries' B of {batch}; got shape {tuple(x.shape)}")
    return x


def _operands(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...], fp8: bool) -> tuple[Tensor, Tensor, Tensor]:
    arguments.check_tensor("q", q, axes)
    arguments.check_tensor("k", k, axes)
    arguments.check_tensor("v", v, axes)
    device = q.device
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must be on one device, got q on {device}, k on {k.device} and v on {v.device}")
    if private.any_autocast():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    dtype = q.dtype
    if dtype not in DTYPES and not (fp8 and dtype == FP8):
        raise TypeError(f"q must be float16, bfloat16, float32 or float64{', or float8_e4m3fn' * fp8}, got {dtype}")
    if k.dtype != dtype or v.dtype != dtype:
        raise TypeError(f"q, k and v must have one dtype, got q {dtype}, k {k.dtype} and v {v.dtype}")
    _check_shapes((*q.shape,), (*k.shape,), (*v.shape,), axes)  # a tuple is quicker to index than a torch.Size
    return q, k, v


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], axes: tuple[str, ...]) -> None:
    if len(axes) == 4 and (k[0] != q[0] or v[0] != q[0]):
        need = "q, k and v must have the same batch size"
    elif k[-1] != q[-1]:
        need = "k must have the head dim of q"
    elif v[-3] != k[-3] or v[-2] != k[-2]:
        need = "v must have the length and the heads of k"
    elif q[-2] != k[-2] and (k[-2] == 0 or q[-2] % k[-2] != 0):
        need = "the heads of q must be a multiple of the heads of k"
    else:
        return
    raise ValueError(f"{need}; got q {q}, k {k} and v {v}, read as {arguments.axis_names(axes)}")


def _autocast(x: Tensor) -> Tensor:
    """PyTorch's rule for its own attention: every floating type but float64 takes the autocast type."""
    return (
        x.to(torch.get_autocast_dtype(x.device.type)) if x.dtype in DTYPES[:3] and arguments.autocasts(x.device) else x
    )


def banded(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: Window | None, scale: float | None, deterministic: bool
) -> Problem:
    arguments.check_flag("causal", causal)
    arguments.check_flag("deterministic", deterministic)
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else arguments.reaches(window)
    if scale is None and isinstance(q.shape[3], Tensor):
        # torch.jit.trace keeps the default scale as a constant. With this, the trace raises at another head dim.
        q = torch.unflatten(q, 3, (int(q.shape[3]),))
    return Problem(q, k, v, _scale(scale, q), Band(-left, 0 if causal else right), deterministic=bool(deterministic))


def _scale(scale: float | None, q: Tensor) -> float:
    if scale is None:
        return 1.0 / math.sqrt(q.shape[3] or 1)
    if not arguments.is_number(scale):
        raise TypeError(f"scale must be a Python number or None, got {describe(scale)}")
    if not abs(scale) < FLOAT32_MAX / 2:  # kernels multiply it by log2(e)
        raise ValueError(f"scale must be finite in float32, got {scale}")
    return float(scale)
