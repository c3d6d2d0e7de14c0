"""Checks the arguments of `attention_paged`, and turns them into a Problem."""

import torch
from torch import Tensor

from attentile import arguments
from attentile.arguments import DTYPES, Window
from attentile.problem import FP8, Problem, Spans

_PAGES = ("pages", "page size", "heads", "dim")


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
    problem = arguments.banded(q, k, v, causal, window, scale, deterministic)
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
    arguments.check_tensor("k_pages", k, _PAGES)
    arguments.check_tensor("v_pages", v, _PAGES)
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
        f"read as ({', '.join(_PAGES)})"
    )


def _per_sequence(name: str, x: Tensor, dims: int, batch: int, device: torch.device) -> Tensor:
    arguments.check_indices(name, x, device)
    if x.dim() != dims or x.shape[0] != batch:
        need = "(B,)" if dims == 1 else "(B, max_pages)"
        raise ValueError(f"{name} must be {need}, with the queries' B of {batch}; got shape {tuple(x.shape)}")
    return x
