"""The public functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor

from attentile.front import arguments, batches, ops, options, outputs
from attentile.front.arguments import Window
from attentile.front.shortcut import shortcut

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | int, *, return_lse: Literal[False] = False, **keywords: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | int, *, return_lse: Literal[True], **keywords: Any
) -> tuple[Tensor, Tensor]: ...
@functools.partial(shortcut, growing=1)  # type: ignore[misc]
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    mask: "Tensor | Callable[..., Tensor] | BlockMask | None" = None,
    score_mod: Callable[..., Tensor] | None = None,
    dropout_p: float = 0.0,
    precision: str | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact softmax attention, in memory linear in the lengths.

    Query `i` stands at position `p = i + Lk - Lq`, so the last query lines up with the last key. A row that keeps no
    key gives output 0, LSE -inf and zero gradients.

    Args:
        q: `(B, Lq, H, D)`, float16, bfloat16, float32, float64 or float8_e4m3fn, with any strides.
        k: `(B, Lk, Hk, D)`. Head `h` reads key head `h // (H // Hk)`.
        v: `(B, Lk, Hk, Dv)`; or the int `Dv`, if the values are the keys' first columns, as in latent attention.
        causal: keep key `j` only if `j <= p`.
        window: `(left, right)`; keep `j` only if `p - left <= j <= p + right`. None or negative leaves a side open.
        scale: multiplies `q . k`; `D ** -0.5` by default. May be zero or negative.
        softcap: replaces each score `s` by `softcap * tanh(s / softcap)`.
        alibi_slopes: `(H,)` or `(B, H)`; then subtracts `slope * |p - j|`.
        sinks: `(H,)`; one more logit for each head, in the softmax's denominator alone.
        bias: broadcasts to `(B, H, Lq, Lk)`; added after ALiBi.
        mask: true keeps. A boolean tensor that broadcasts as `bias` does, a function `mask(b, h, i, j)`, a `Mask`, or
            FlexAttention's `BlockMask`.
        score_mod: a function `score_mod(s, b, h, i, j)` or a `ScoreMod`; applied after `bias`.
        dropout_p: the chance that a probability is zeroed, drawn from PyTorch's generator for the device.
        precision: "fp8" rounds 16-bit q, k and v to FP8 inside the call, which is less exact, and faster for wide
            heads. It needs a Hopper GPU. Gradients pass straight through the rounding; there are no other derivatives.
        q_scale, k_scale, v_scale: multiply q, k and v of float8_e4m3fn; a scalar, `(Hk,)` or `(B, Hk)`. Such inputs
            give a bfloat16 output, and have no gradients.
        deterministic: make gradients repeat bit for bit. Implied by `torch.use_deterministic_algorithms(True)`.
        return_lse: also return each row's log-sum-exp, `(B, H, Lq)`, float32 (float64 for float64). Differentiable.
        out: gets the output, and is returned. It must not overlap an input, and the call then has no gradients.
        backend: "hopper", "warp", "triton", "cpu" or "tiled"; by default the first that accepts the call.

    Returns:
        The output, `(B, Lq, H, Dv)`, or `(output, lse)`.

    Raises:
        ValueError, TypeError: a wrong shape, type, device or option, or a call that no back end, or not the named one,
            can run.
    """
    values, tied = arguments.values(k, v)
    problem = batches.dense(q, k, values, causal, window, scale, deterministic, True)
    problem.tied = tied
    arguments.check_flag("return_lse", return_lse)
    options.apply_precision(problem, q.dtype, precision, (q_scale, k_scale, v_scale))
    options.apply(
        problem, softcap, alibi_slopes, sinks, bias, mask, score_mod, dropout_p, may_list=backend in (None, "cpu")
    )
    results = ops.attend_into(out, problem, backend, packed=False)
    return results if return_lse else results[0]


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **keywords: Any,
) -> Tensor: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    return_lse: Literal[True],
    **keywords: Any,
) -> tuple[Tensor, Tensor]: ...
@shortcut  # type: ignore[misc]
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Callable[..., Tensor] | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    dropout_p: float = 0.0,
    precision: str | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over sequences of different lengths, packed end to end. Options apply to each sequence alone.

    Args:
        q: `(Tq, H, D)`. Rows past `cu_seqlens_q[-1]` get zero output and zero gradient.
        k: `(Tk, Hk, D)`.
        v: `(Tk, Hk, Dv)`, or the int `Dv`.
        cu_seqlens_q: `(B + 1,)`, int32 or int64, rising from 0: sequence `b` has rows `[b]` to `[b + 1]`. Bad values
            raise ValueError. On a GPU their rows are NaN, and it is the next call that raises.
        cu_seqlens_k: the same for keys; `cu_seqlens_q` by default.
        max_seqlen_q, max_seqlen_k: optional hints. A wrong one does no harm.

    Returns:
        The output, `(Tq, H, Dv)`, or `(output, lse)` with the LSE `(H, Tq)`.
    """
    values, tied = arguments.values(k, v)
    problem = batches.packed(q, k, values, cu_seqlens_q, cu_seqlens_k, causal, window, scale, deterministic, True)
    problem.tied = tied
    arguments.check_hint("max_seqlen_q", max_seqlen_q)
    arguments.check_hint("max_seqlen_k", max_seqlen_k)
    arguments.check_flag("return_lse", return_lse)
    options.apply_precision(problem, q.dtype, precision, (q_scale, k_scale, v_scale))
    options.apply(problem, softcap, alibi_slopes, sinks, None, mask, score_mod, dropout_p)
    results = ops.attend_into(out, problem, backend, packed=True)
    return results if return_lse else results[0]


@overload
def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    return_lse: Literal[False] = False,
    **keywords: Any,
) -> Tensor: ...
@overload
def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    return_lse: Literal[True],
    **keywords: Any,
) -> tuple[Tensor, Tensor]: ...
@shortcut  # type: ignore[misc]
def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    evicted: Tensor | None = None,
    shared_prefixes: bool = False,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Callable[..., Tensor] | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    dropout_p: float = 0.0,
    precision: str | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over keys and values that lie in pages. It has no gradients.

    A sequence's queries are its newest tokens. Mask and score functions get absolute positions as `i` and `j`.

    Args:
        q: `(B, Lq, H, D)`, or `(Tq, H, D)` with `cu_seqlens_q`. If float8_e4m3fn, as the pages may be, the output
            is bfloat16.
        k_pages: `(pages, page_size, Hk, D)`, of q's dtype or float8_e4m3fn. Unused slots may hold anything.
        v_pages: `(pages, page_size, Hk, Dv)`. For MLA, a view of the first columns of `k_pages`.
        page_table: `(B, max_pages)`, int32 or int64. Key `n` of sequence `b` is slot `n % page_size` of page
            `page_table[b, n // page_size]`. Entries past a sequence's last page are never read.
        lengths: `(B,)`, each sequence's keys, the newest included. Bad values here or in `page_table` raise ValueError.
            On a GPU that sequence's rows are NaN, and it is the next call that raises.
        cu_seqlens_q: as in `attention_varlen`.
        evicted: `(B,)`, how many tokens came before each sequence's key 0. They count in positions, not in `lengths`.
        shared_prefixes: neighbouring sequences whose tables begin with the same pages may read those once. The kernels
            compare the tables, so this is safe whether or not any do.
        q_scale, k_scale, v_scale: multiply FP8 queries and pages; a scalar, `(Hk,)` or `(B, Hk)`.
        deterministic: without dropout, also gives a sequence the same bits in any batch, on the tuned back ends.

    Returns:
        The output, or `(output, lse)`, laid out as by `attention` or `attention_varlen`.
    """
    layout = page_table, lengths, cu_seqlens_q, evicted
    problem = batches.paged(q, k_pages, v_pages, *layout, causal, window, scale, deterministic)
    arguments.check_flag("shared_prefixes", shared_prefixes)
    problem.shared_prefixes = shared_prefixes
    arguments.check_flag("return_lse", return_lse)
    options.apply_precision(problem, q.dtype, precision, (q_scale, k_scale, v_scale))
    options.apply(problem, softcap, alibi_slopes, sinks, None, mask, score_mod, dropout_p, absolute=True)
    results = ops.attend_into(out, problem, backend, packed=cu_seqlens_q is not None)
    return results if return_lse else results[0]


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Combines the results of the same queries over disjoint sets of keys into the result over all of them.

    Args:
        outs: outputs of `attention` or of `attention_varlen`, as a list or stacked on dim 0.
        lses: their log-sum-exps. A row whose LSE is -inf adds nothing, whatever its output holds.

    Returns:
        `(output, lse)`, summed in float32 (float64 for float64). Differentiable in both arguments.
    """
    return ops.merge(*arguments.parts(outs, lses))


_OPTIONS = frozenset(inspect.signature(attention).parameters)


def which_backend(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    **keywords: Any,
) -> str:
    """The name of the back end that `attention` would use for these arguments. Raises what `attention` would."""
    values, tied = arguments.values(k, v)
    problem = batches.dense(q, k, values, causal, window, scale, deterministic, True)
    problem.tied = tied
    arguments.check_flag("return_lse", return_lse)
    for name in keywords:
        if name not in _OPTIONS:
            raise TypeError(f"which_backend() got {name!r}, which is not an option of attention()")
    scales = keywords.pop("q_scale", None), keywords.pop("k_scale", None), keywords.pop("v_scale", None)
    options.apply_precision(problem, q.dtype, keywords.pop("precision", None), scales)
    options.apply(problem, **keywords, draw=False)
    if out is not None:
        outputs.check(out, problem, packed=False)
    return ops.backend_name(problem, backend)
