"""Between padded batches, `(B, L, ...)`, and packed ones, `(T, ...)`. Unpadding waits for the device, to learn T."""

import torch
from torch import Tensor

from attentile.compat._flash.indices import check_range, raise_reported, vetted
from attentile.compat._tracing import traced_whole
from attentile.front import ops
from attentile.front.arguments import describe
from attentile.front.indexing import checking


@traced_whole("flash_attn.index_first_axis")
def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows at `indices`. On a GPU, a bad index gives a row of NaN, or of zeros if `input` holds no floats."""
    size = input.shape[0]
    places = _places(indices, size, False)
    if checking(input):
        return input.index_select(0, places)
    bad = (places == size).view(-1, *[1] * (input.dim() - 1))
    rows = input.index_select(0, places.clamp(max=size - 1))
    return rows.masked_fill_(bad, torch.nan if rows.is_floating_point() else 0)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows, and the whole input."""
    return index_first_axis(input, indices), input


@traced_whole("flash_attn.index_put_first_axis")
def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, zero but for `values` at `indices`. On a GPU, a row with a bad index is left out."""
    places, spare = _places(indices, first_axis_dim, True), not checking(values)
    rows = values.new_zeros(first_axis_dim + spare, *values.shape[1:]).index_put_((places,), values)
    return rows[:first_axis_dim] if spare else rows


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for padding."""
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that either `(B, L)` mask marks. Those of `unused_mask` take room, but are not attended to.

    Returns:
        The packed tokens, their indices in the flattened batch, `cu_seqlens`, the longest length, and each sequence's
        count of tokens in `attention_mask`.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for batch entries that each hold several sequences.

    Row `b` of `attention_mask_in_length`, `(B, L)`, has the lengths of entry `b`'s sequences, then zeros.
    """
    lengths = attention_mask_in_length
    totals = lengths.sum(1)
    if ops.is_direct(lengths) and lengths.numel():  # one copy to the host, which this function waits for in any case
        extremes = torch.stack([lengths.amin(1), totals], 1).flatten().cpu()
        check_range("each length in attention_mask_in_length, and the sum of a row's,", extremes, lengths.shape[1])
    kept = torch.arange(lengths.shape[1], device=lengths.device) < totals[:, None]
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _places(indices: Tensor, size: int, wraps: bool) -> Tensor:
    if not isinstance(indices, Tensor) or indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be a vector of int32 or int64, got {describe(indices)}")
    return vetted("indices", indices, size, wraps)


def _pack(x: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    raise_reported()
    if kept.shape != x.shape[:2]:
        raise ValueError(f"the mask must be (batch, length), here {tuple(x.shape[:2])}; got shape {tuple(kept.shape)}")
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    packed = x.flatten(0, 1).index_select(0, indices)
    return packed, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
