"""`store_paged`: writes tokens to their slots in pages. A GPU does it in one kernel, and all else in plain PyTorch."""

import functools

import torch
from torch import Tensor

from attentile.front import arguments, batches, faults, indexing, ops, private
from attentile.front.arguments import DTYPES, FLOAT32_MAX, describe
from attentile.front.problem import FP8

_FP8_MAX = torch.finfo(FP8).max
_SKIP = -1
_FAULT = faults.Fault(ValueError, "slots[{}] was neither -1 nor a slot of the pool")


def store_paged(
    k: Tensor,
    v: Tensor | None,
    k_pages: Tensor,
    v_pages: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes tokens' keys and values to the pages that `attention_paged` reads. It never waits for a GPU.

    Args:
        k: `(T, Hk, D)`, of the pages' dtype. For pages of float8_e4m3fn, it may be any float.
        v: `(T, Hk, Dv)`. It and `v_pages` are None if the values are part of the keys, as in MLA.
        k_pages: `(pages, page_size, Hk, D)`, with any strides.
        v_pages: `(pages, page_size, Hk, Dv)`.
        slots: `(T,)`, int32 or int64: `page * page_size + offset` for each token, or -1 to skip it. No two tokens may
            have one slot. Bad values raise ValueError. A GPU skips those tokens, and it is the next call that raises.
        k_scale, v_scale: a scalar or `(Hk,)`; 1 by default. FP8 pages get `k / k_scale`, saturated at +-448.
    """
    if (v is None) != (v_pages is None):
        raise ValueError("v and v_pages must both be tensors, or both be None")
    k, k_scale = _checked("k", k, k_pages, k_scale)
    if v is not None and v_pages is not None:
        v, v_scale = _checked("v", v, v_pages, v_scale)
        if v_pages.device != k.device or v_pages.dtype != k_pages.dtype or v_pages.shape[:3] != k_pages.shape[:3]:
            need = "the device, the dtype, the pages, the page size and the heads of k_pages"
            raise ValueError(f"v_pages must have {need}, which is {describe(k_pages)}; got {describe(v_pages)}")
    elif v_scale is not None:
        raise ValueError("v_scale must be None without v")
    if not isinstance(slots, Tensor) or slots.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"slots must be an int32 or int64 tensor, got {describe(slots)}")
    if slots.device != k.device:
        raise ValueError(f"slots is on {slots.device}, but must be on k's device, {k.device}")
    for name, x in (("k", k), ("v", v)):
        if x is not None and not (slots.dim() == 1 and arguments.agree(slots.shape[0], x.shape[0])):
            raise ValueError(f"slots must be (T,), with {name}'s T of {x.shape[0]}; got shape {tuple(slots.shape)}")
    tensors = k, v, k_pages, v_pages, slots.resolve_neg(), k_scale, v_scale
    (_check_and_store if ops.is_direct(*tensors) else _operator)(*tensors)


def _checked(name: str, x: Tensor, pages: Tensor, scale: Tensor | float | None) -> tuple[Tensor, Tensor | None]:
    """The rows in a dtype that `store` takes, and the scale in float32."""
    arguments.check_tensor(name, x, arguments.PACKED)
    arguments.check_tensor(f"{name}_pages", pages, batches.PAGES)
    device, (_, heads, dim) = x.device, x.shape
    if pages.device != device:
        raise ValueError(f"{name}_pages is on {pages.device}, but must be on {name}'s device, {device}")
    if pages.shape[2] != heads or pages.shape[3] != dim:
        shapes = f"{name} {tuple(x.shape)} and {name}_pages {tuple(pages.shape)}"
        raise ValueError(f"{name} must have the heads and the dim of {name}_pages; got {shapes}")
    if pages.dtype not in DTYPES and pages.dtype != FP8:
        raise TypeError(f"{name}_pages must be float16, bfloat16, float32, float64 or float8_e4m3fn, got {pages.dtype}")
    if torch.is_grad_enabled() and any(isinstance(y, Tensor) and y.requires_grad for y in (x, pages, scale)):
        raise ValueError("a tensor requires grad, but store_paged has no gradients: call it under torch.no_grad()")
    quantizes = pages.dtype == FP8 and x.dtype in DTYPES
    if x.dtype != pages.dtype and not quantizes:
        if x.dtype not in DTYPES or not arguments.autocasts(device):
            raise TypeError(f"{name} must have the dtype of {name}_pages, {pages.dtype}; got {x.dtype}")
        x = x.to(pages.dtype)
    if scale is None:
        return x, None
    if not quantizes:
        raise ValueError(f"{name}_scale is for rounding to float8_e4m3fn, and must be None if {name} is stored as is")
    return x, _scale(f"{name}_scale", scale, heads, device)


def _scale(name: str, scale: Tensor | float, heads: int, device: torch.device) -> Tensor:
    if not isinstance(scale, Tensor) and arguments.is_number(scale):
        if not 1 / FLOAT32_MAX <= abs(scale) <= FLOAT32_MAX:
            raise ValueError(f"{name} must be finite and not 0 in float32, got {scale}")
        return torch.full((), float(scale), dtype=torch.float32, device=device)
    if not isinstance(scale, Tensor) or scale.dtype not in DTYPES:
        raise TypeError(f"{name} must be a number or a tensor of floats, got {describe(scale)}")
    if scale.shape not in ((), (1,), (heads,)) or scale.device != device:
        raise ValueError(f"{name} must be a scalar or ({heads},), on {device}; got {describe(scale)} on {scale.device}")
    return scale.float().resolve_neg()


def _check_and_store(
    k: Tensor,
    v: Tensor | None,
    k_pages: Tensor,
    v_pages: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    faults.raise_reported()
    count = k_pages.shape[0] * k_pages.shape[1]
    if indexing.checking(slots) and len(bad := ((slots < _SKIP) | (slots >= count)).nonzero()):
        token = int(bad[0])
        raise ValueError(f"slots[{token}] is {int(slots[token])}, but must be -1, or from 0 to {count - 1}")
    store(k, v, k_pages, v_pages, slots, k_scale, v_scale)


_operator = torch.library.custom_op("attentile::store_paged", _check_and_store, mutates_args=("k_pages", "v_pages"))


def store(
    k: Tensor,
    v: Tensor | None,
    k_pages: Tensor,
    v_pages: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    *,
    spare: bool = False,
) -> None:
    """`store_paged` on checked arguments.

    With `spare`, the pages are contiguous, no slot is bad, and skipped tokens may go to the last slot. The plain form
    is then much shorter.
    """
    if slots.shape[0] == 0:
        return
    if k.dtype == FP8:
        k, k_pages = _bits(k), _bits(k_pages)
    if v is not None and v_pages is not None and v.dtype == FP8:
        v, v_pages = _bits(v), _bits(v_pages)
    writes = [(k, k_pages, k_scale)] if v is None or v_pages is None else [(k, k_pages, k_scale), (v, v_pages, v_scale)]
    if k_pages.numel() and all(x.dtype != torch.float64 and indexing.on_triton(pages) for x, pages, _ in writes):
        from attentile.front import transfer_kernel

        k, v = _apart(k, k_pages, v_pages), None if v is None else _apart(v, k_pages, v_pages)
        tensors = transfer_kernel.Tensors(k, k_pages, v, v_pages, slots, k_scale, v_scale)
        transfer_kernel.launch(tensors, _code())
        private.mark_changed([pages for _, pages, _ in writes])
    elif spare:
        for x, pages, scale in writes:
            pages.flatten(0, 1).index_put_((slots,), _as_stored(x, pages, scale))
    else:
        count = k_pages.shape[0] * k_pages.shape[1]
        if not indexing.checking(slots):
            indexing.report((slots < _SKIP) | (slots >= count), _code())
        if count:
            put([(_as_stored(*x), x[1]) for x in writes], slots, (slots >= 0) & (slots < count))


def put(writes: list[tuple[Tensor, Tensor]], slots: Tensor, valid: Tensor) -> None:
    """The plain form: writes the valid rows of each tensor to its pages, of which there must be some."""
    # Selecting the valid rows would wait for the device. So the others repeat the write of a valid one, or, if there is
    # none, write back what they find.
    rows = torch.where(valid, torch.arange(valid.shape[0], device=valid.device), valid.int().argmax())
    any_valid, size = valid.any(), writes[0][1].shape[1]
    slots = torch.where(any_valid, slots[rows], 0)
    places = slots // size, slots % size
    writes = [(_bits(x), _bits(pages)) for x, pages in writes]
    for x, pages in [(torch.where(any_valid, x[rows], pages[0, 0]), pages) for x, pages in writes]:
        pages.index_put_(places, x)


def _bits(x: Tensor) -> Tensor:
    """Few operations take FP8."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def _as_stored(x: Tensor, pages: Tensor, scale: Tensor | None) -> Tensor:
    if x.dtype == pages.dtype:
        return x
    x = x.float() if scale is None else x.float() / scale.reshape(-1, 1)
    return x.clamp(-_FP8_MAX, _FP8_MAX).to(FP8)  # e4m3 has no infinity: what is too large would become NaN


def _apart(x: Tensor, *pools: Tensor | None) -> Tensor:
    """The rows as the kernel can read them: not lazily negated, and not in the memory that it writes."""
    start = x.untyped_storage().data_ptr()
    shared = any(pool is not None and pool.untyped_storage().data_ptr() == start for pool in pools)
    return x.clone() if shared or x.is_neg() else x


@functools.cache
def _code() -> int:
    return faults.code(_FAULT)
