"""Searches the arguments of a model's call for packed documents, and for padding in the same wait for the GPU."""

import torch
from torch import Tensor

from attentile.compat.transformers import marks, padding, scope
from attentile.compat.transformers.inputs import Inputs
from attentile.compat.transformers.pattern import Documents, readable


def search(inputs: Inputs, text: Tensor, call: scope.Call, outer: scope.Call | None) -> None:
    """Fills in `call`. `outer` is the call around it, if that has searched its own text."""
    call.tokens = text.shape[0], text.shape[1]
    mask, positions, seq_idx = inputs.get("attention_mask"), inputs.get("position_ids"), inputs.get("seq_idx")
    call.position_ids, call.seq_idx = positions, seq_idx
    if not isinstance(positions, Tensor) or not (positions.dim() == 2 or positions.shape[:-2] in ((1,), (3,), (4,))):
        positions = None
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        mask = None
    if outer is not None:
        call.padding = outer.padding
        if outer.documents is not None:
            call.documents = outer.documents if outer.tokens == call.tokens else None
            return
        # Only the marks that the outer model has made itself are left. Its positions in three dims follow images.
        if positions is not None and (positions is outer.position_ids or positions.dim() == 3):
            positions = None
        mask, seq_idx = None, None if seq_idx is outer.seq_idx else seq_idx

    if inputs.has_foreign_masks():  # Positions fall in padding and in a tree of drafts too. The mask alone says which.
        positions = None
    queries, keys = inputs.get("cu_seq_lens_q"), inputs.get("cu_seq_lens_k")
    if queries is not None or keys is not None:
        call.documents = marks.by_offsets(queries, keys, text.device)
        positions = seq_idx = None
    if mask is None and positions is None and seq_idx is None and call.documents is None:
        return

    rows = inputs.rows(text)
    mask = None if rows.real is None else mask
    ids = None if mask is None or mask.dtype == torch.bool else mask.to(rows.device)
    begins = marks.by_tokens(rows, positions, seq_idx)
    unmasked = inputs.get("attention_mask") is None
    if readable(text):
        values = _read(
            begins=begins,
            numbers=None if ids is None else ids > 1,
            real=None if mask is None else rows.real,
            jumps=positions.to(rows.device).diff() > 1 if unmasked and positions is not None else None,
        )
        found = {name for name, x in values.items() if 1 in x}
        begins, ids = begins if "begins" in found else None, ids if "numbers" in found else None
        if mask is not None and rows.real is not None:
            call.padding = padding.Padding(mask, rows.real, values["real"])
        if unmasked and "jumps" not in found and (begins is not None or call.documents is not None):
            _supply_mask(inputs, rows, call)
    elif ids is not None and begins is None and call.documents is None:
        # Otherwise every graph with a padding mask would have to make its own positions.
        marks.forbid(ids > 1, "documents that are marked by the attention_mask alone, in a compiled model")
        ids = None

    if ids is not None:
        begins = marks.by_ids(rows, ids) if begins is None else begins | marks.by_ids(rows, ids)
        inputs.put("attention_mask", (ids != 0).to(ids.dtype))  # some models add up their mask, or multiply by it
        if call.padding is not None:
            call.padding.given = inputs.get("attention_mask")
    if begins is not None and call.documents is None:
        call.documents = Documents(begins)


def _read(**booleans: Tensor | None) -> dict[str, bytes]:
    given = {name: x for name, x in booleans.items() if x is not None}
    return dict(zip(given, padding.read(*given.values()), strict=True)) if given else {}


def _supply_mask(inputs: Inputs, rows: marks.Rows, call: scope.Call) -> None:
    """Some models make a mask, which must carry the documents, only if they are given an `attention_mask`.

    With one, transformers also does not wait for the GPU to look for them again. It would find more only at jumps.
    """
    if "attention_mask" in inputs.signature.named and isinstance(rows.past, int) and rows.past == 0:
        ones = torch.ones(rows.batch, rows.length, dtype=torch.long, device=rows.device)
        inputs.put("attention_mask", ones)
        call.padding = padding.Padding(ones, ones.bool(), bytes([1]) * ones.numel())
