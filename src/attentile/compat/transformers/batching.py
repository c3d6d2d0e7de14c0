"""Continuous batching (`generate_batch`), which packs many requests into one row, and keeps their keys in pages."""

import functools
from typing import Any

import torch
from torch import Tensor

from attentile.compat.transformers import anatomy, attending, documents, pages
from attentile.compat.transformers.pattern import Documents, Layout, Pattern
from attentile.compat.transformers.refusals import NAME, refuse
from attentile.core.band import UNBOUNDED

_PAGED = f"paged|{NAME}"


def register() -> None:
    """transformers rejects a name that is not its own here, or swaps it for flash attention, and offers no hook."""
    import transformers
    from transformers.generation.continuous_batching import continuous_api

    manager = continuous_api.ContinuousBatchingManager
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    if switch is None or hasattr(switch, "serves_attentile"):
        return
    # Older releases have a second function for each implementation, which must update the cache itself.
    separate_function = "paged|sdpa" in transformers.AttentionInterface()
    if separate_function:
        transformers.AttentionInterface.register(_PAGED, _update_and_attend)

    @functools.wraps(switch)
    def keep_attentile(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)
            return
        _check(model)
        if separate_function:
            model.set_attn_implementation(_PAGED)
            self._original_attn_impl = NAME

    keep_attentile.serves_attentile = True  # type: ignore[attr-defined]
    manager.switch_to_cb_friendly_attn = keep_attentile


def _check(model: Any) -> None:
    """Each step packs the tokens of many requests into one row, and the pages hold only keys and values."""
    from transformers import PreTrainedModel

    config = model.config.get_text_config()
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        refuse("chunked attention in generate_batch")
    for part in model.modules():
        if not isinstance(part, PreTrainedModel) or type(part.config) is not type(config):
            continue
        body, named = anatomy.of(part), anatomy.arguments(type(part))
        if body.stack and body.mixers:
            refuse(
                f"generate_batch with a state that its pages lack ({type(part.get_submodule(body.mixers[0])).__name__})"
            )
        if body.stack and body.position_table and "position_ids" not in named:
            refuse("generate_batch on a model that counts positions along the row, and takes no position_ids")


def takes_masks(cache: Any) -> bool:
    """In older releases, `_update_and_attend` makes each layer's mask."""
    return hasattr(cache, "cache_allocators")


def masks(model: Any, keywords: dict[str, Any]) -> Pattern | dict[str, Pattern]:
    """What transformers makes for sdpa: a mask for each type of layer. Some models name their window nowhere else.

    It also replaces the cache among the keywords by one that gathers no keys for full attention.
    """
    found, length = {}, keywords["input_ids"].shape[1]
    for kind, pool in keywords["cache"].cache_allocators.items():
        if kind not in ("full_attention", "sliding_attention"):
            refuse(f"generate_batch with layers of the type {kind}")
        kv_length = keywords["read_index"][pool.index].shape[0] or length
        offsets = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"][kind]
        window = pool.sliding_window if kind == "sliding_attention" else None
        found[kind] = _mask(length, kv_length, *offsets, window, model.dtype)
    if "full_attention" in found:
        keywords["cache"] = pages.in_place(keywords, found["full_attention"])
    return found if len(found) > 1 else next(iter(found.values()))


def _mask(q_length: int, kv_length: int, queries: Tensor, keys: Tensor, window: int | None, dtype: Any) -> Pattern:
    layout = Layout(-UNBOUNDED if window is None else 1 - window, 0)
    pattern = Pattern((1, 1, q_length, kv_length), queries.device, layout, 0, True, True, dtype=dtype)
    pattern.documents, pattern.searched, pattern.spell_out = Documents(None, queries, keys), True, _spell_out
    return pattern


def _spell_out(pattern: Pattern) -> Tensor:
    """The last query of a request lies at its last key."""
    assert pattern.documents is not None and pattern.documents.queries is not None
    _, _, q_length, kv_length = pattern.shape
    offsets, rows = pattern.documents.queries.long(), torch.arange(q_length, device=pattern.device)
    later = offsets[torch.searchsorted(offsets, rows, right=True).clamp(max=offsets.shape[0] - 1)] - rows
    positions = documents.ranges(pattern, pattern.documents)[1] - later
    distances = torch.arange(kv_length, device=pattern.device) - positions[:, None, :, None]
    return documents.as_booleans(pattern, pattern.documents) & (distances <= 0) & (distances >= pattern.layout.lower)


def _update_and_attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cache: Any,
    read_index: list[Tensor],
    write_index: list[Tensor],
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    **keywords: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        refuse("generate_batch on a model that makes a mask of its own")
    window = cache.sliding_windows[module.layer_idx]  # 1 for full attention
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["full_attention" if window == 1 else "sliding_attention"]
    gathered = cache.update(key, value, module.layer_idx, read_index, write_index)  # (tokens, heads, dim)
    key, value = (x.transpose(0, 1).unsqueeze(0) for x in gathered)
    lengths = query.shape[2], key.shape[2]
    mask = _mask(*lengths, cu_seq_lens_q, cu_seq_lens_k, None if window == 1 else window, query.dtype)
    return attending.attend(module, query, key, value, mask, **keywords)
