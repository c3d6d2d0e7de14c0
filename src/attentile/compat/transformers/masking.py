"""The mask hook: turns transformers' mask function and padding into a band and spans, as far as they go."""

import dataclasses
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from attentile.compat.transformers import documents, marks, padding, scope
from attentile.compat.transformers.pattern import (
    Chunks,
    Documents,
    Layout,
    Pattern,
    key_ranges,
    listed_keys,
    readable,
    real_keys,
)
from attentile.compat.transformers.refusals import NAME, refuse
from attentile.core.band import UNBOUNDED
from attentile.core.layout import WHOLE, Spans
from attentile.front import private
from attentile.front.tracing.calling import traced

Function = Callable[..., Any]  # (b, h, i, j) -> bool, where i and j count every token since the first


@dataclasses.dataclass
class _Parts:
    """A mask function, as the conditions that must all hold."""

    lower: int = -UNBOUNDED
    upper: int = UNBOUNDED
    ids: Tensor | None = None  # (batch, q_length): rises at each packed document
    chunk: tuple[int, Function] | None = None  # the size of a chunk, and transformers' function for it
    others: tuple[Function, ...] = ()


def register() -> None:
    """Every mask of transformers starts in one function, which knows finished masks only if they are tensors."""
    from transformers import masking_utils

    prepare = getattr(masking_utils, "_preprocess_mask_arguments", None)
    if prepare is None or hasattr(prepare, "serves_attentile"):
        return

    @functools.wraps(prepare)
    def prepare_patterns(config: Any, inputs_embeds: Tensor, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(attention_mask, Pattern):
            finished = prepare(config, inputs_embeds, inputs_embeds.new_empty(0, 0, 0, 0), *args, **kwargs)
            return (finished[0], attention_mask, *finished[2:])
        call = None if torch.compiler.is_compiling() else scope.current()
        if call is not None and call.padding is not None and attention_mask is call.padding.given:
            attention_mask = call.padding.real  # which it passes on as it is, so that `_pad` knows it again
        return prepare(config, inputs_embeds, attention_mask, *args, **kwargs)

    prepare_patterns.serves_attentile = True  # type: ignore[attr-defined]
    masking_utils._preprocess_mask_arguments = prepare_patterns


def serves(config: Any) -> bool:
    return serves_name(getattr(config, "_attn_implementation", None))


def serves_name(name: object) -> bool:
    """attentile may go by another name too, such as that of a wrapper that watches attention."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    return isinstance(name, str) and (
        name == NAME or ALL_MASK_ATTENTION_FUNCTIONS._global_mapping.get(name) is describe
    )


def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Function,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Pattern | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    local_size: int | None = None,
    **_: object,
) -> Pattern:
    """The offsets are the numbers of tokens before the first query and before the first key."""
    if isinstance(attention_mask, Pattern):
        return attention_mask
    call, parts = scope.current(), _Parts()
    packed = call is not None and call.documents is not None and call.tokens == (batch_size, q_length)
    if packed and torch.compiler.is_dynamo_compiling() and not use_vmap and _is_chunk_size(config, local_size):
        parts.upper, parts.chunk = 0, (local_size or 0, mask_function)
    else:
        _split(mask_function, parts)
    origin = q_offset - kv_offset  # a new tensor: a static cache's own grows in place before attention runs
    relative = parts.lower != -UNBOUNDED or parts.upper != UNBOUNDED or len(parts.others) > 0
    shape, layout = (batch_size, 1, q_length, kv_length), Layout(parts.lower, parts.upper)
    pattern = Pattern(shape, torch.device(device), layout, origin, relative, parts.upper == 0, dtype=dtype)
    if parts.ids is not None:
        pattern.documents = Documents(marks.changes(parts.ids))
    if call is not None:
        documents.take_up(pattern, call)
        # An encoder-decoder may add losses of its own, such as that of a router, which count the padding too.
        if isinstance(call.labels, Tensor) and call.labels.shape == (batch_size, q_length) and not call.translates:
            pattern.labels = call.labels

    known = None if call is None else call.padding
    keys = WHOLE if attention_mask is None else _pad(pattern, attention_mask, kv_offset, known)
    queries = WHOLE
    if relative and (keys.lengths is not None or isinstance(origin, Tensor) or origin != kv_length - q_length):
        if isinstance(origin, Tensor):
            positions = (torch.zeros(batch_size, dtype=torch.int32, device=device) + origin).int()
        else:
            positions = torch.full((batch_size,), origin, dtype=torch.int32, device=device)
        queries = Spans(None, None, None, positions)
        if keys.lengths is None and pattern.causal:  # so that a static cache's empty slots get no share of the work
            keys = Spans(None, None, (positions + q_length).clamp(0, kv_length))
    pattern.layout = pattern.layout.placed(queries, keys)

    others = parts.others
    if parts.chunk is not None:
        size, function = parts.chunk
        first = torch.zeros(batch_size, dtype=torch.long, device=device) - kv_offset
        if pattern.documents is None:
            others += (function,)
        elif attention_mask is not None:
            first = first + (attention_mask.cumsum(1) == 0).sum(1)
        pattern.chunks = Chunks(size, first)
    pattern.spell_out = functools.partial(_spell_out, parts.lower, parts.upper, others, kv_offset, use_vmap)
    if others:
        _require(pattern, others, kv_offset, use_vmap)
    return pattern


def _is_chunk_size(config: Any, size: int | None) -> bool:
    """torch.compile cannot look into a mask function, so it has to tell chunks from a window by their size."""
    return size == getattr(config, "attention_chunk_size", 0) and size not in (
        None,
        getattr(config, "sliding_window", 0),
    )


def _split(function: Function, parts: _Parts) -> None:
    """transformers builds a mask function as a tree of closures. What is not recognised here still holds, slower."""
    # From the submodule, since older compilers cannot import the lazy package.
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if function is causal_mask_function:
        parts.upper = min(parts.upper, 0)
        return
    if function is bidirectional_mask_function:
        return
    # torch.compile cannot look into a closure.
    factory, captured = (None, {}) if torch.compiler.is_dynamo_compiling() else _closure(function)
    if factory == "and_masks":
        for part in captured["mask_functions"]:
            _split(part, parts)
    elif factory == "sliding_window_overlay":
        parts.lower = max(parts.lower, 1 - captured["sliding_window"])
    elif factory == "sliding_window_bidirectional_overlay":
        parts.lower = max(parts.lower, -captured["sliding_window"])
        parts.upper = min(parts.upper, captured["sliding_window"])
    elif factory == "chunked_overlay" and parts.chunk is None:
        parts.chunk = captured["chunk_size"], function
    elif factory == "packed_sequence_mask_function" and parts.ids is None and _rises(captured):
        parts.ids = captured["packed_sequence_mask"]
    elif factory == "remap_positions_for_packed_sequence":
        # It comes with documents, within which positions and indices differ by a constant: a band stays the same.
        inner = _Parts(parts.lower, parts.upper)
        _split(captured["mask_function"], inner)
        parts.lower, parts.upper = inner.lower, inner.upper
        if inner.others or inner.ids is not None or parts.chunk is not None:
            parts.others += (function,)
        elif inner.chunk is not None:
            parts.chunk = inner.chunk[0], function
    else:
        parts.others += (function,)


def _rises(captured: dict[str, Any]) -> bool:
    """transformers' own ids do. A model's may give one id to tokens that lie apart."""
    ids = captured["packed_sequence_mask"]
    return readable(ids) and bool((ids.diff() >= 0).all())


def _closure(function: Function) -> tuple[str | None, dict[str, Any]]:
    """The function of transformers that made this one, if we know it, and the variables that it captured."""
    factory = _factories().get(getattr(function, "__code__", None))
    if factory is None:
        return None, {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return factory, {name: cell.cell_contents for name, cell in cells}


@functools.cache
def _factories() -> dict[CodeType | None, str]:
    from transformers import masking_utils

    arguments = {
        "and_masks": 0,
        "sliding_window_overlay": 1,
        "sliding_window_bidirectional_overlay": 1,
        "chunked_overlay": 2,
        "packed_sequence_mask_function": 1,
        "remap_positions_for_packed_sequence": 2,
    }
    known = [name for name in arguments if hasattr(masking_utils, name)]
    return {getattr(masking_utils, name)(*[None] * arguments[name]).__code__: name for name in known}


def _pad(pattern: Pattern, attention_mask: Tensor, kv_offset: int, known: padding.Padding | None) -> Spans:
    """The keys from each row's first real token to its last. Only gaps between those need a mask function."""
    batch, _, _, kv_length = pattern.shape
    if attention_mask.ndim != 2 or attention_mask.shape[0] not in (1, batch):
        refuse(f"an attention_mask of shape {tuple(attention_mask.shape)} for a batch of {batch}")
    if kv_length == 0:
        return WHOLE
    keys, gaps = None, True
    if readable(attention_mask) and attention_mask.numel() and batch:
        # The model's call may have read it already.
        values = known.values if known and attention_mask is known.real else padding.read(attention_mask.bool())[0]
        extents = padding.extents(values, attention_mask.shape[1], range(kv_offset, kv_offset + kv_length))
        if min(extents.lengths) == kv_length and not extents.gaps:
            return WHOLE
        keys, gaps = extents.spans(batch, attention_mask.device), extents.gaps
    real = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    if real.shape[1] < kv_length:  # a static cache's empty slots
        real = torch.nn.functional.pad(real, (0, kv_length - real.shape[1]))
    pattern.real = real = real.expand(batch, -1)
    if gaps:
        pattern.layout = pattern.layout.requiring(real_keys(real))
    if keys is not None:
        return keys
    counts = real.cumsum(1, dtype=torch.int32)
    return Spans(None, None, (counts < counts[:, -1:]).sum(1, dtype=torch.int32) + 1)


def _require(pattern: Pattern, functions: tuple[Function, ...], kv_offset: int, use_vmap: bool) -> None:
    """Adds conditions that are no band. `use_vmap` marks a model's own functions, which may be any PyTorch code."""
    from transformers.masking_utils import and_masks

    if not torch.compiler.is_dynamo_compiling():
        function = and_masks(*functions)
        try:
            recipe = traced(
                lambda b, h, i, j: function(b, h.new_zeros(()), i + kv_offset, j + kv_offset), pattern.device, False
            )
        except TypeError:  # it does more than compute with single elements
            pass
        else:
            pattern.layout = pattern.layout.requiring(recipe)
            return
    kept = _evaluate(pattern, functions, kv_offset, use_vmap)
    if use_vmap or not torch.compiler.is_dynamo_compiling():
        pattern.layout = pattern.layout.requiring(listed_keys(kept))
    else:
        pattern.layout = _as_ranges(pattern.layout, kept[:, 0])


def _evaluate(pattern: Pattern, functions: tuple[Function, ...], kv_offset: int, use_vmap: bool) -> Tensor:
    from transformers.masking_utils import and_masks, sdpa_mask

    batch, _, q_length, kv_length = pattern.shape
    kept: Tensor = sdpa_mask(
        batch_size=batch,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=pattern.origin + kv_offset,
        kv_offset=kv_offset,
        mask_function=and_masks(*functions),
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=pattern.device,
    )
    return kept


def _spell_out(
    lower: int, upper: int, functions: tuple[Function, ...], kv_offset: int, use_vmap: bool, pattern: Pattern
) -> Tensor:
    _, _, q_length, kv_length = pattern.shape
    keys = torch.arange(kv_length, device=pattern.device)
    queries = (torch.arange(q_length, device=pattern.device) + pattern.origin)[:, None]
    kept = (keys >= queries + lower) & (keys <= queries + upper)
    if pattern.real is not None:
        kept = kept & pattern.real[:, None, None]
    if pattern.documents is not None:
        kept = kept & documents.as_booleans(pattern, pattern.documents)
    return kept & _evaluate(pattern, functions, kv_offset, use_vmap) if functions else kept


def _as_ranges(layout: Layout, kept: Tensor) -> Layout:
    """transformers' own masks keep one run of keys a query. Inductor finds the runs without storing `kept`."""
    _, q_length, kv_length = kept.shape
    columns = torch.arange(kv_length, dtype=torch.int32, device=kept.device)
    starts, ends = torch.where(kept, columns, kv_length).amin(2), torch.where(kept, columns + 1, 0).amax(2)
    whole = kept.sum(2, dtype=torch.int32) == (ends - starts).clamp(min=0)
    # No quotes: Inductor pastes the message into C++ and Triton as it is.
    private.assert_async(whole.all(), "attentile cannot compile a mask with gaps between the keys of a query")
    # Whether it is causal is known only on the device. So there is a causal band, placed there just as far as needed.
    reach = (ends - torch.arange(1, q_length + 1, dtype=torch.int32, device=kept.device)).amax(1)
    return Layout(-UNBOUNDED, 0, Spans(None, None, None, reach), layout.keys, layout.mask).requiring(
        key_ranges(starts, ends)
    )
