"""Lets continuous batching's layers of full attention read their pages in place.

A layer stores its new tokens with `cache.update`, which would also gather all the step's keys and values into a copy.
It gets `Unread` tensors instead. Most layers pass those straight to attention, which then goes to the pages. Whatever
else a layer does with one gathers it after all.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile.compat.transformers.pattern import Pattern
from attentile.front import private
from attentile.front.functional import attention_paged


class _Step(NamedTuple):
    mask: Pattern  # causal within each request
    rows: Tensor  # of the pool, for each key
    table: Tensor
    lengths: Tensor
    offsets: Tensor | None  # of the queries; None if each request has one


class Unread(Tensor):
    """`(1, heads, keys, dim)`. Its own memory is a single NaN."""

    step: _Step
    pages: Tensor
    gathered: Tensor | None = None

    def read(self) -> Tensor:
        if self.gathered is None:
            self.gathered = self.pages.flatten(0, 1).index_select(0, self.step.rows).transpose(0, 1).unsqueeze(0)
        return self.gathered

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) in (Tensor.shape, Tensor.dtype, Tensor.device):
            with private.without_subclass_functions():
                return function(*args)
        args, kwargs = private.tree_map_only(Unread, Unread.read, (args, kwargs or {}))
        return function(*args, **kwargs)


def in_place(keywords: dict[str, Any], mask: Pattern) -> Any:
    """The cache to give the model, for a step with these keywords and this mask of full attention."""
    cache = keywords["cache"]
    pool = cache.cache_allocators["full_attention"]
    rows, size = keywords["read_index"][pool.index], pool.tokens_per_page
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or rows.shape[0] == 0 or not pool.supports_block_table:
        return cache
    starts, longest = keywords["cu_seq_lens_k"]["full_attention"], keywords["max_length_k"]["full_attention"]
    # A page's number follows from the row of its first key. Entries past a request's end are never read.
    firsts = starts[:-1, None] + torch.arange(0, longest, size, device=rows.device)
    table = rows[firsts.clamp(max=rows.shape[0] - 1)] // size
    decodes = keywords["max_length_q"] == 1 and mask.shape[2] == table.shape[0]
    step = _Step(mask, rows, table, starts.diff(), None if decodes else keywords["cu_seq_lens_q"])
    nan = torch.full((), torch.nan, dtype=pool.cache_dtype, device=rows.device)

    def unread(pages: Tensor) -> Unread:
        x = nan.expand(1, pages.shape[2], rows.shape[0], pages.shape[3]).as_subclass(Unread)
        x.step, x.pages = step, pages
        return x

    def update(key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        if cache.layer_to_allocator[layer_idx] is not pool:
            return cache.update(key_states, value_states, layer_idx, kwargs)
        given = kwargs["read_index"]
        kwargs["read_index"] = [rows[:0]] * len(given)  # with nothing to read, it only stores
        cache.update(key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = given
        return tuple(map(unread, pool.get_cache_for_block_table(layer_idx)))

    stand_in = copy.copy(cache)
    stand_in.update = update
    return stand_in


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor | None:
    """The output, `(1, queries, heads, dim)`, or None unless the layer has left its keys, values and mask alone."""
    if not (isinstance(key, Unread) and isinstance(value, Unread) and key.gathered is value.gathered is None):
        return None
    step = key.step
    if mask is not step.mask or mask.edited() or query.shape[0] != 1:
        return None
    q, layout = query[0].transpose(0, 1), (key.pages, value.pages, step.table, step.lengths)
    if step.offsets is None:
        return attention_paged(q.unsqueeze(1), *layout, **options).transpose(0, 1)  # type: ignore[no-any-return]
    return attention_paged(q, *layout, cu_seqlens_q=step.offsets, causal=True, **options).unsqueeze(0)  # type: ignore[no-any-return]
