"""Checks the options that change scores, masks, probabilities and precision, and puts them on a Problem."""

import math
from typing import Any

import torch
from torch import Tensor

from attentile.front import block_lists, dropout
from attentile.front.arguments import DTYPES, FLOAT32_MAX, agree, broadcasts, check_device, describe, is_number, surely
from attentile.front.problem import FP8, Problem
from attentile.front.selection import Selection
from attentile.front.tracing import library, scalars
from attentile.front.tracing.functions import recipe
from attentile.variants import Variant

Scale = Tensor | float | None
Scales = tuple[Scale, Scale, Scale]  # of q, k and v
_RELATIVE, _ABSOLUTE = Variant(), Variant("absolute/")


def apply(
    problem: Problem,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Any = None,
    score_mod: Any = None,
    dropout_p: float = 0.0,
    *,
    absolute: bool = False,
    draw: bool = True,
    may_list: bool = False,
) -> None:
    """Set the problem's spans first. `bias` and tensor masks count rows and columns from each sequence's first in use.

    Args:
        absolute: a user's functions get positions, where they otherwise get rows and columns.
        draw: whether to draw a seed for dropout. Without one, the problem can be looked at but not run.
        may_list: whether a BlockMask may become a Selection, as it may if the `cpu` back end is free to run it.
    """
    variant = plain = _ABSOLUTE if absolute else _RELATIVE
    if softcap is not None:
        variant = variant.then(library.step(library.softcap, floats=(_softcap(softcap),)), "score/")
    if alibi_slopes is not None:
        variant = variant.then(_alibi(problem, alibi_slopes), "score/")
    if bias is not None:
        variant = variant.then(_broadcast(problem, "bias", _floats(problem, "bias", bias)), "score/")
    if score_mod is not None:
        variant = variant.then(_function(problem, "score_mod", score_mod), "score/")
    if mask is not None:
        for part in _select(problem, mask) if isinstance(mask, Selection) else (mask,):
            if (kept := _mask(problem, part, may_list)) is not None:
                variant = variant.then(kept, "keep/")
    if variant.text != plain.text:
        problem.variant = variant
    if sinks is not None:
        problem.sinks = _sinks(problem, sinks)
    if not is_number(dropout_p):
        raise TypeError(f"dropout_p must be a Python number, got {describe(dropout_p)}")
    if dropout_p != 0:
        if not 0 < dropout_p <= 1:
            raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
        problem.dropout_p = float(dropout_p)
        problem.seed = dropout.draw_seed(problem.q) if draw else None


def apply_precision(problem: Problem, q_dtype: torch.dtype, precision: str | None, scales: Scales) -> None:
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


def _softcap(softcap: float) -> float:
    if not is_number(softcap):
        raise TypeError(f"softcap must be a Python number or None, got {describe(softcap)}")
    if not 1e-30 < softcap < 1e30:
        raise ValueError(f"softcap must be positive and finite, from 1e-30 to 1e30, or None for no cap; got {softcap}")
    return float(softcap)


def _on_device(problem: Problem, name: str, x: Tensor) -> Tensor:
    check_device(name, x, problem.q.device)
    return x


def _floats(problem: Problem, name: str, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense float16, bfloat16, float32 or float64 tensor, got {describe(x)}")
    if type(x) is not Tensor and hasattr(x, "seq_len_kv"):  # its memory holds no values
        raise TypeError(f"{name} is a CausalBias, which only SDPA understands: pass causal=True")
    return _on_device(problem, name, x)


def _alibi(problem: Problem, slopes: Tensor) -> Variant:
    shape, heads = tuple(_floats(problem, "alibi_slopes", slopes).shape), problem.q.shape[2]
    if shape != (heads,) and shape != (problem.batch, heads):
        raise ValueError(
            f"alibi_slopes must be (H,) or (B, H), here ({heads},) or {(problem.batch, heads)}; got {shape}"
        )
    return library.step(library.alibi, tensors=(slopes if len(shape) == 2 else slopes[None],))


def _sinks(problem: Problem, sinks: Tensor) -> Tensor:
    if tuple(_floats(problem, "sinks", sinks).shape) != (problem.q.shape[2],):
        raise ValueError(f"sinks must be (H,), here ({problem.q.shape[2]},); got {tuple(sinks.shape)}")
    return sinks.to(problem.lse_dtype).resolve_neg().contiguous()


def _scores_shape(problem: Problem, name: str) -> tuple[int, int, int, int]:
    if problem.queries.offsets is not None or problem.keys.offsets is not None or problem.page_table is not None:
        raise TypeError(f"{name} needs a batch of equal lengths; packed sequences and pages take a function")
    return problem.q.shape[0], problem.q.shape[2], problem.q.shape[1], problem.k.shape[1]


def _broadcast(problem: Problem, name: str, x: Tensor) -> Variant:
    """A bias or a mask, indexed only along the dims in which it varies."""
    full, given = _scores_shape(problem, f"a tensor as {name}"), tuple(x.shape)
    if not broadcasts(given, full):
        raise ValueError(f"{name} must broadcast to (B, H, Lq, Lk), here {full}; got shape {given}")
    function = library.bias if name == "bias" else library.element
    # A dim of size 1 here may be longer when a trace runs.
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return library.step(function, "bhqk", tensors=(x.expand(full),))
    if len(given) < 4:
        x = x[(None,) * (4 - len(given))]
    # Each element of an expanded tensor has a gradient of its own, so only one that needs none may be narrowed.
    strides = (1, 1, 1, 1) if x.requires_grad or torch.compiler.is_compiling() or name == "bias" else x.stride()
    dims = ""
    for letter, size, stride in zip("bhqk", x.shape, strides, strict=True):
        always = name == "bias" and letter in "bh"  # they cost nothing, and a batch of 1 then needs no other kernel
        dims += letter if always or not (surely(size == 1) or surely(stride == 0)) else "_"
    return library.step(function, dims, tensors=(x,))


def _mask(problem: Problem, mask: Any, may_list: bool) -> Variant | None:
    if isinstance(mask, Tensor):
        if mask.dtype != torch.bool or mask.is_nested or mask.layout != torch.strided:
            raise TypeError(f"a tensor as mask must be dense and boolean (bias takes floats), got {describe(mask)}")
        return _broadcast(problem, "mask", _on_device(problem, "mask", mask))
    if not callable(mask):
        if hasattr(mask, "kv_indices"):
            return _block_mask(problem, mask, may_list)
        raise TypeError(
            f"mask must be a boolean tensor, a function f(b, h, i, j), a Selection or a BlockMask, got {describe(mask)}"
        )
    return _function(problem, "mask", mask)


def _select(problem: Problem, selection: Selection) -> tuple[Any, ...]:
    """Puts its lists on the problem, and returns the masks that are joined to it."""
    indices, packed = _on_device(problem, "mask", selection.indices), problem.queries.offsets is not None
    (entries, _, heads, _), whole = problem.q.shape, indices[None] if indices.dim() == 3 else indices
    if not (
        packed == (indices.dim() == 3)
        and (surely(whole.shape[0] == 1) or agree(whole.shape[0], entries))
        and whole.shape[1] in (1, problem.k.shape[2], heads)
        and agree(whole.shape[2], selection.count(problem))
    ):
        raise selection.misfit(problem)
    problem.selection = whole.resolve_neg()
    problem.query_block, problem.key_block = selection.query_block, selection.key_block
    return selection.masks


def _block_mask(problem: Problem, mask: Any, may_list: bool) -> Variant | None:
    """FlexAttention's BlockMask: its full blocks, and its partial blocks where its `mask_mod` holds.

    With `may_list`, its blocks may become the problem's Selection. The result is None if they then say it all.
    """
    batch, heads, rows, columns = _scores_shape(problem, "a BlockMask")
    given = (*mask.kv_indices.shape[:-2], *mask.seq_lengths)
    if len(given) != 4 or given[0] not in (1, batch) or given[1] not in (1, heads) or given[2:] != (rows, columns):
        raise ValueError(f"mask is a BlockMask for {given}, but (B, H, Lq, Lk) is {(batch, heads, rows, columns)}")
    _on_device(problem, "mask", mask.kv_indices)
    count = math.ceil(columns / mask.BLOCK_SIZE[1])

    def table(counts: Tensor, indices: Tensor) -> Tensor:
        """Its last column stands for no block."""
        used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = torch.where(used & (indices >= 0), indices, count).clamp(max=count).long()
        return used.new_zeros(*indices.shape[:-1], count + 1).scatter(-1, places, True)

    def listed(blocks: Tensor) -> Variant:
        return library.step(library.block_mask, integers=tuple(mask.BLOCK_SIZE), tensors=(blocks,))

    function = _function(problem, "mask", mask.mask_mod)
    if rows != columns and library.reads_query_position(function.text):
        raise ValueError(
            f"mask is a BlockMask of a stock mask, for {rows} queries and {columns} keys. FlexAttention chose its "
            "blocks with the first query at the first key, where a stock mask lines up the last ones. Pass the stock "
            "mask itself as mask"
        )
    partial = table(mask.kv_num_blocks, mask.kv_indices)
    full = None if mask.full_kv_indices is None else table(mask.full_kv_num_blocks, mask.full_kv_indices)
    if may_list and block_lists.select(problem, mask, partial, full) and block_lists.has_whole_blocks(mask, partial):
        return None
    variant = listed(partial).then(function, "&/")
    return variant if full is None else variant.then(listed(full), "|/")


def _function(problem: Problem, name: str, function: Any) -> Variant:
    """The recipe of a mask or score function, with its tensors checked and on q's device."""
    variant = recipe(function, problem.q.device, name == "score_mod").variant
    if not variant.tensors:
        return variant
    q, device, tensors = problem.q, problem.q.device, []
    for x in variant.tensors:
        if x.device != device:
            x = _on_device(problem, f"a tensor that {name} reads", scalars.placed(x, device))
        if x.numel() == 0 and 0 not in q.shape[:3] and problem.key_rows != 0:
            raise ValueError(f"{name} reads a tensor of shape {tuple(x.shape)}, which needs at least one element")
        tensors.append(x.detach() if name == "mask" and x.requires_grad else x)
    return Variant(variant.text, variant.integers, variant.floats, tuple(tensors))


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
    if not isinstance(scale, Tensor) and is_number(scale):
        if not abs(scale) <= FLOAT32_MAX:
            raise ValueError(f"{name} must be finite in float32, got {scale}")
        return torch.full((), float(scale), dtype=torch.float32, device=device).expand(full)
    if not isinstance(scale, Tensor) or scale.dtype not in DTYPES or scale.is_nested or scale.layout != torch.strided:
        raise TypeError(f"{name} must be a number or a dense tensor of floats, got {describe(scale)}")
    if scale.shape != full[2 - scale.dim() :] and scale.shape != (1,):
        raise ValueError(f"{name} must be a scalar, (Hk,) or (B, Hk), here {full[1:]} or {full}; got {describe(scale)}")
    check_device(name, scale, device)
    if scale.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but FP8 tensors have no gradients: call it under torch.no_grad()")
    return scale.float().resolve_neg().expand(full)
