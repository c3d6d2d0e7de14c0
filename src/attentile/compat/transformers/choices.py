"""Models that choose each query's keys, and hand attention the lists as `indices` or `block_indices`."""

from typing import Any

import torch
from torch import Tensor

from attentile.compat.transformers import anatomy, masking
from attentile.compat.transformers.pattern import Layout, Pattern
from attentile.compat.transformers.refusals import refuse
from attentile.core.band import UNBOUNDED
from attentile.core.layout import WHOLE, Spans
from attentile.front.selection import Selection


def prepare(model: torch.nn.Module) -> None:
    """A chosen block may hold padding. A layer that chooses blocks knows where that is, and does not tell attention."""
    for module in model.modules():
        chooses = anatomy.calls_interface(type(module)) and anatomy.means_keyword(type(module), "block_indices")
        if chooses and getattr(module, "indexer", None) is not None and not hasattr(module, "_attentile_counts"):
            module.register_forward_pre_hook(_pass_counts, with_kwargs=True)
            module.__dict__["_attentile_counts"] = True


def _pass_counts(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    return (args, kwargs | {"token_counts": kwargs.get("attention_mask")}) if masking.serves(module.config) else None


def check(module: torch.nn.Module, indices: Tensor | None, block_indices: Tensor | None, batched: bool) -> None:
    name = "indices" if block_indices is None else "block_indices"
    if not anatomy.means_keyword(type(module), name):  # the model's caller passed it, and eager attention ignores it
        refuse(f"an argument that the layer does not know ({name})")
    if indices is not None and block_indices is not None:
        refuse("indices together with block_indices")
    if batched:
        refuse("generate_batch on a model that chooses its keys")


def tokens(indices: Tensor, attention_mask: Any) -> tuple[Selection, Tensor | None]:
    """The Selection of `(batch, queries, K)` keys, and a bias.

    transformers' own models have applied causality and padding to the lists, and spell them out again as the mask.
    That is honoured all the same, since another model's may say more. It is read at the chosen keys alone.
    """
    if not isinstance(indices, Tensor) or indices.dim() != 3 or indices.is_floating_point():
        refuse("indices that are not (batch, queries, keys chosen) integers")
    mask = attention_mask.tensor() if isinstance(attention_mask, Pattern) else attention_mask
    if mask is not None and len(mask.shape) != 4:
        refuse(f"indices beside an attention mask of shape {tuple(mask.shape)}")
    selection = Selection(indices[:, None])
    if isinstance(mask, Tensor) and mask.is_floating_point():
        return selection, mask
    return selection if mask is None else selection & mask, None


def blocks(
    module: Any, indices: Tensor, attention_mask: Any, counts: Tensor | None, shape: tuple[int, int, int, int]
) -> tuple[Layout, Selection]:
    """The Layout, and the Selection of `(batch, Hk, queries, K)` blocks without their padding.

    Older releases of transformers pass the model's mask on. Newer ones have `counts`, `(batch, slots + 1)`: how many
    real tokens lie before each slot of the cache. It ends at the last query, so the slots that a static cache has not
    filled stand at its front, and count down from -1.
    """
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is not None and attention_mask is not None and len(attention_mask.shape) == 4:
        return _under_mask(Selection(indices, key_block=size), attention_mask, shape)
    if size is None or attention_mask is not None or not isinstance(counts, Tensor) or counts.dim() != 2:
        refuse("block_indices from a layer that is not laid out as MiniMax-M3's is")
    unfilled, (_, _, queries, keys) = -counts[:, :1], shape
    slots = (torch.arange(keys, device=counts.device) + unfilled).clamp(max=counts.shape[1] - 2)
    real = counts.diff().gather(1, slots) > 0
    positions = Spans(None, None, None, counts.shape[1] - 1 - queries - unfilled[:, 0])
    return Layout(-UNBOUNDED, 0, positions), Selection(indices, key_block=size) & real[:, None, None]


def _under_mask(selection: Selection, mask: Any, shape: tuple[int, int, int, int]) -> tuple[Layout, Selection]:
    """As in the model's eager attention, a mask of floats keeps the keys where it is 0."""
    if isinstance(mask, Pattern):
        plain = mask.documents is None and mask.layout.mask is None
        if plain and mask.shape == shape and mask.device == selection.indices.device:
            # Padding is no span here, since a list may not name a block past its sequence's end.
            layout = mask.layout.placed(mask.layout.queries, WHOLE)
            return layout, selection if mask.real is None else selection & mask.real[:, None, None]
        mask = mask.tensor().to(selection.indices.device)
    return Layout(), selection & (mask == 0 if isinstance(mask, Tensor) and mask.is_floating_point() else mask)
