"""The attention hook: builds one layer's Problem."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile.compat._handover import has_lead, pytorch_leads
from attentile.compat.transformers import anatomy, choices, documents, marks, pages
from attentile.compat.transformers.pattern import Documents, Layout, Pattern, readable, real_keys
from attentile.compat.transformers.refusals import refuse
from attentile.core.band import UNBOUNDED, Band
from attentile.core.layout import Spans
from attentile.front import batches, operands, ops, options
from attentile.front.problem import Problem
from attentile.front.shortcut import shortcut
from attentile.front.tracing.functions import from_recipe

# Keywords that layers name, and that cannot change attention's result.
_IRRELEVANT = frozenset(
    {
        "cache_position",
        "max_length_k",
        "max_length_q",
        "max_seqlen_k",
        "max_seqlen_q",
        "output_hidden_states",
        "position_embeddings",
        "use_cache",
    }
)
# The fields of a Problem that SDPA has no way to say, with their defaults. A new field is one of them.
_BEYOND_SDPA = tuple(
    (x.name, x.default)
    for x in dataclasses.fields(Problem)
    if x.name not in ("q", "k", "v", "scale", "band", "queries", "keys", "dropout_p", "seed")
)


class _Marks(NamedTuple):
    """The keywords by which a layer may be told of documents."""

    position_ids: Tensor | None
    seq_idx: Tensor | None
    cu_seq_lens_q: Tensor | None
    cu_seq_lens_k: Tensor | None


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    deterministic: bool = False,
    read_index: object = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    token_counts: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Takes `(batch, heads, length, dim)` and returns `(batch, length, heads, dim)`.

    As in eager attention, a mask overrules `is_causal` and `sliding_window`.
    """
    for name, setting in others.items():
        if setting is not None and name not in _IRRELEVANT and anatomy.means_keyword(type(module), name):
            refuse(f"an argument that it does not know ({name})")
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "_output_attentions", False)
    if output_attentions:
        refuse("output_attentions, since it never forms the attention matrix")

    if isinstance(key, pages.Unread) and position_bias is sinks is indices is block_indices is None:
        settings = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "deterministic": deterministic}
        out = pages.attend(query, key, value, attention_mask, dropout_p=dropout if module.training else 0.0, **settings)
        if out is not None:
            return out, None
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries, which every row of the batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    batch, _, q_length, _ = query.shape
    shape = (batch, 1, q_length, key.shape[2])
    mask: Any = None
    bias, layout = position_bias, Layout()
    told = _Marks(position_ids, seq_idx, cu_seq_lens_q, cu_seq_lens_k)
    if read_index is not None:  # generate_batch, whose mask has all that these could say
        if attention_mask is None:
            refuse("generate_batch on a model that keeps its mask from its attention layers")
        told = _Marks(None, None, None, None)
    if isinstance(attention_mask, Pattern) and attention_mask.edited():
        attention_mask = attention_mask.tensor()

    if indices is not None or block_indices is not None:
        choices.check(module, indices, block_indices, read_index is not None)
        if block_indices is not None:
            layout, mask = choices.blocks(module, block_indices, attention_mask, token_counts, shape)
        elif indices is not None:
            mask, added = choices.tokens(indices, attention_mask)
            bias = bias if added is None else added if bias is None else bias + added
    elif attention_mask is None or isinstance(attention_mask, Pattern):
        if attention_mask is None:
            pattern = _unmasked(module, shape, query.device, is_causal, sliding_window, cu_seq_lens_q is not None)
        else:
            pattern = _fitted(attention_mask, shape, query.device)
        layout = pattern.layout
        offsets_given = cu_seq_lens_q is not None or cu_seq_lens_k is not None
        if q_length > 1 or bias is not None or pattern.documents is not None or offsets_given:
            marked = told.position_ids is not None or told.seq_idx is not None
            if marked and not (pattern.relative or _is_self_attention(module, shape)):
                told = _Marks(None, None, told.cu_seq_lens_q, told.cu_seq_lens_k)
            layout = _settle(pattern, told, bias is not None, module.training)
        mask = None if layout.mask is None else from_recipe(layout.mask)
    elif len(attention_mask.shape) != 4:
        refuse(f"an attention mask of shape {tuple(attention_mask.shape)} that the model made itself")
    else:
        mask = _within_documents(attention_mask, told, shape, query.device)
        if isinstance(attention_mask, Tensor) and attention_mask.is_floating_point():
            bias = attention_mask if bias is None else bias + attention_mask
        else:
            mask = attention_mask if mask is None else mask & attention_mask

    rate, absolute = dropout if module.training else 0.0, isinstance(attention_mask, Pattern)
    scalars = layout.lower, layout.upper, scaling, deterministic, rate, softcap, absolute, sinks is not None
    results = _attend(query, key, value, s_aux, bias, mask, scalars, *layout.queries, *layout.keys)
    return results if sinks is None else _with_sinks(results[0], results[1], sinks), None


@functools.partial(shortcut, growing=2)
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    mask: Any,
    scalars: tuple[Any, ...],
    *spans: Tensor | None,
) -> Any:
    """Its arguments are flat, so that every layer after the first takes the shortcut."""
    lower, upper, scale, deterministic, rate, softcap, absolute, return_lse = scalars
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    problem = batches.dense(q, k, v, False, None, scale, deterministic)
    problem.band = Band(lower, upper)
    problem.queries, problem.keys = operands.spans_of(*spans[:4]), operands.spans_of(*spans[4:])
    flattened = problem.queries.offsets is not None
    if flattened:
        problem.q, problem.k, problem.v = (x.flatten(0, 1).unsqueeze(0) for x in (problem.q, problem.k, problem.v))
    if mask is not None or bias is not None or softcap is not None or sinks is not None or rate != 0:
        options.apply(problem, softcap, None, sinks, bias, mask, None, rate, absolute=absolute)
    if not return_lse and not has_lead(query) and (theirs := _by_pytorch(problem)) is not None:
        return theirs
    out, lse = ops.attend(problem, None)
    if flattened:
        out = out.view(*q.shape[:2], *out.shape[2:])
    return (out, lse) if return_lse else out


def _by_pytorch(problem: Problem) -> Tensor | None:
    """The output of PyTorch's fused kernel, if the problem is plain and one takes it."""
    rows, columns, (lower, upper) = problem.q.shape[1], problem.k.shape[1], problem.band
    asks = [getattr(problem, x) is not None if y is None else getattr(problem, x) != y for x, y in _BEYOND_SDPA]
    if any(asks) or not problem.dense or lower > -columns:
        return None
    causal = bool(upper < rows - 1)
    if causal and (upper != 0 or rows != columns):
        return None
    q, k, v = (x.transpose(1, 2) for x in (problem.q, problem.k, problem.v))
    grouped, rate = bool(problem.group > 1), problem.dropout_p
    if grouped and not pytorch_leads(q, k, v, rate, causal, True):  # as on a V100
        k, v, grouped = k.repeat_interleave(problem.group, 1), v.repeat_interleave(problem.group, 1), False
    if not pytorch_leads(q, k, v, rate, causal, grouped):
        return None
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return sdpa(q, k, v, None, rate, causal, scale=problem.scale, enable_gqa=grouped).transpose(1, 2).contiguous()


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Sinks that differ from query to query, `(batch, heads, length, 1)`, each take their share of the output."""
    batch, length, heads, _ = out.shape
    if sinks.shape != (batch, heads, length, 1):
        refuse(f"sinks of shape {tuple(sinks.shape)}, where (batch, heads, queries, 1) is {(batch, heads, length, 1)}")
    share = torch.sigmoid(lse.mT.reshape(batch, length, heads, 1) - sinks.transpose(1, 2))
    return (out * share).to(out.dtype)


def _within_documents(mask: Any, told: _Marks, shape: tuple[int, int, int, int], device: torch.device) -> Any:
    """For a layer with a ready-made mask. Its `position_ids` mark nothing, since in a tree of drafts they fall too."""
    if told.cu_seq_lens_q is None and told.cu_seq_lens_k is None and told.seq_idx is None:
        return None
    if shape[2] != shape[3] or not isinstance(mask, Tensor):
        refuse("cu_seq_lens or seq_idx beside a ready-made attention mask that is a BlockMask or is not square")
    pattern = Pattern(shape, device, Layout(), relative=True, searched=True)
    found = _documents(pattern, told, read=False)
    return None if found is None else documents.as_booleans(pattern, found)


def _unmasked(
    module: torch.nn.Module,
    shape: tuple[int, int, int, int],
    device: torch.device,
    is_causal: bool | None,
    window: int | None,
    packed: bool,
) -> Pattern:
    """Eager attention sees every key. With sdpa, a causal layer may leave its mask out and rely on its flag."""
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if not causal or not anatomy.means_is_causal(type(module)):
        return Pattern(shape, device, Layout(), searched=True)
    if window is not None and not (isinstance(window, int) and window > 0):
        refuse(f"a sliding_window of {window} in a model that builds no mask")
    if not packed and shape[2] not in (1, shape[3]):
        refuse("several tokens after a cache in a model that builds no mask")
    return Pattern(shape, device, Layout(-UNBOUNDED if window is None else 1 - window, 0), relative=True)


def _fitted(pattern: Pattern, shape: tuple[int, int, int, int], device: torch.device) -> Pattern:
    """A mask of another shape serves only if it says nothing about the sizes that differ."""
    if pattern.device != device:
        pattern = pattern.to(device)
    made = pattern.shape
    if made[0] == shape[0] and made[2] == shape[2] and made[3] == shape[3]:
        return pattern
    layout, unpacked = pattern.layout, pattern.documents is None
    batch_fits = made[0] == shape[0] or (layout.only_band() and unpacked)
    queries_fit = made[2] == shape[2] or (not pattern.relative and unpacked)
    keys_fit = made[3] == shape[3] or (not pattern.relative and unpacked and layout.only_band())
    if not (batch_fits and queries_fit and keys_fit):
        refuse(f"a mask made for {made} in a layer whose (batch, 1, queries, keys) is {shape}")
    return Pattern(shape, device, layout, pattern.origin, pattern.relative, pattern.causal, pattern.real, searched=True)


def _is_self_attention(module: torch.nn.Module, shape: tuple[int, int, int, int]) -> bool:
    """Of a bidirectional layer. A cross attention may be handed the decoder's positions, which are not its keys'."""
    config = getattr(module, "config", None)
    decodes = any(getattr(config, name, False) for name in ("is_encoder_decoder", "is_decoder", "add_cross_attention"))
    return shape[2] == shape[3] and not decodes and "Cross" not in type(module).__name__


def _settle(pattern: Pattern, told: _Marks, biased: bool, training: bool) -> Layout:
    """Only the first layer that shares a pattern does the work, which may wait for the GPU."""
    if torch.compiler.is_compiling():
        return _layout(pattern, told, biased, training)
    given = (*told, biased, training)
    if pattern.settled is None or not all(map(operator.is_, pattern.settled[0], given)):
        pattern.settled = given, _layout(pattern, told, biased, training)
    return pattern.settled[1]


def _documents(pattern: Pattern, told: _Marks, read: bool = True) -> Documents | None:
    """Those of the mask, or else those of the keywords, for a layer whose mask was not made in a call of its model."""
    batch, _, q_length, kv_length = pattern.shape
    if pattern.searched and pattern.documents is not None:
        return pattern.documents
    if told.cu_seq_lens_q is not None or told.cu_seq_lens_k is not None:
        found = marks.by_offsets(told.cu_seq_lens_q, told.cu_seq_lens_k, pattern.device)
        if q_length != kv_length and found.keys is found.queries:
            refuse(f"cu_seq_lens for {q_length} queries and {kv_length} keys, as with a cache that is not empty")
    else:
        positions = None if pattern.searched else told.position_ids
        positions = positions if positions is not None and positions.dim() == 2 else None
        rows = marks.Rows(batch, q_length, pattern.device, pattern.origin, pattern.real)
        begins = None if q_length < 2 else marks.by_tokens(rows, positions, told.seq_idx)
        if begins is None or (read and readable(begins) and not begins.any()):
            return pattern.documents
        found = Documents(begins)
    if pattern.chunks is not None and pattern.documents is None:
        marks.forbid(marks.beginnings(found, batch, q_length), "packed documents with chunks that were laid out before")
        return None
    return documents.joined(pattern.documents, found)


def _layout(pattern: Pattern, told: _Marks, biased: bool, training: bool) -> Layout:
    found = _documents(pattern, told)
    layout = pattern.layout if found is None else documents.separate(pattern, found, biased)
    queries, keys = layout.queries, layout.keys
    if pattern.real is None or keys.lengths is None:
        return layout
    ends = keys.lengths if keys.skips is None else keys.skips + keys.lengths
    # No real token of a causal model depends on the padding after it, so that is skipped if the loss leaves it out.
    if training and pattern.causal and pattern.labels is not None:
        counts = torch.arange(1, pattern.shape[2] + 1, dtype=torch.int32, device=pattern.device)
        labelled = torch.where(pattern.labels.to(pattern.device) != -100, counts, 0).amax(1)
        needed = torch.maximum(ends - pattern.origin, labelled).clamp(max=pattern.shape[2])
        queries = Spans(None, None, needed, queries.positions)
    if biased and keys.skips is not None:  # a bias counts its columns from the first key in use
        return layout.placed(queries, Spans(None, None, ends)).requiring(real_keys(pattern.real))
    return layout.placed(queries, keys)
