"""Runs around each model's `forward`, which is the one place that sees all that the model's caller passed.

Many models keep `position_ids` and the like from their layers. So packed documents are found here, and reach attention
inside the mask. Here too, a model is refused if something other than its attention would mix them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from attentile.compat.transformers import anatomy, batching, documents, masking, packing, scope, search
from attentile.compat.transformers.inputs import Inputs, is_ready_made, signature
from attentile.compat.transformers.pattern import Pattern


def watch(kind: type) -> None:
    """Wraps a model class's `forward`. On any other attention, the wrapper only passes the call on."""
    forward = vars(kind).get("forward")
    if not inspect.isfunction(forward) or getattr(forward, "attentile_wrapper", None) is forward:
        return
    parameters = signature(forward)

    @functools.wraps(forward)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not masking.serves(getattr(self, "config", None)):
            return forward(self, *args, **kwargs)
        return _run(self, forward, Inputs(parameters, list(args), kwargs))

    watched.attentile_wrapper = watched  # type: ignore[attr-defined]
    kind.forward = watched  # type: ignore[attr-defined]


def _run(model: Any, forward: Callable[..., Any], inputs: Inputs) -> Any:
    outer, text = scope.current(), inputs.text()
    labels = inputs.get("labels") if inputs.get("shift_labels") is None else inputs.get("shift_labels")
    call = scope.Call(crosses=inputs.get("encoder_hidden_states") is not None, labels=labels)
    if "decoder_input_ids" in inputs.signature.named:  # its encoder and its decoder each search their own text
        _check_source(inputs, text)
        call.translates, text = True, None
    if outer is not None:
        call.translates = call.translates or outer.translates
        call.labels = outer.labels if call.labels is None else call.labels
    if call.labels is not None and anatomy.of(model).mixers:  # which may read the padding that attention would skip
        call.labels = None

    if inputs.get("read_index") is not None:
        text = None
        if inputs.get("attention_mask") is None and batching.takes_masks(inputs.cache()):
            inputs.put("attention_mask", batching.masks(model, inputs.kwargs))
    elif text is not None:
        packing.check_cache(inputs.cache())
        if text.shape[1] > 1:  # a step of decoding goes on with its row's document
            search.search(inputs, text, call, outer if outer is not None and outer.tokens is not None else None)
    if outer is not None and outer.documents is not None:
        call.inherited = call.documents is outer.documents
        call.separated = call.inherited and outer.separated
        call.withheld = outer.withheld
        for name in () if call.inherited else packing.BOUNDARIES:  # or a vision tower would take them for its own
            inputs.kwargs.pop(name, None)

    scope.THREAD.calls.append(call)
    try:
        if text is not None and call.tokens is not None:
            if any(isinstance(x, Pattern) for x in inputs.masks()):
                inputs.change_masks(lambda mask: _adopted(mask, call))
            if call.documents is not None:
                return packing.run(model, forward, inputs, text, call)
            if is_ready_made(inputs.masks()[0]):
                packing.check_ready_made(model, inputs, text)
        return forward(model, *inputs.args, **inputs.kwargs)
    finally:
        scope.THREAD.calls.pop()


def _check_source(inputs: Inputs, text: Tensor | None) -> None:
    """An encoder-decoder may drop these keywords before its encoder sees them."""
    if text is not None and any(inputs.get(x) is not None for x in ("position_ids", "seq_idx", "cu_seq_lens_q")):
        source = scope.Call()
        search.search(inputs, text, source, None)
        if source.documents is not None:
            packing.forbid(source, packing.SOURCES)


def _adopted(mask: Any, call: scope.Call) -> Any:
    """A mask that was made before the call, as `generate` does for a static cache, gets what the call has found."""
    if not isinstance(mask, Pattern) or mask.edited():
        return mask
    if mask.searched and (call.documents is None or (call.inherited and call.separated)):
        return mask
    if call.documents is not None and mask.chunks is not None and mask.documents is None:
        packing.forbid(call, "packed documents with chunks that were laid out before")
        return dataclasses.replace(mask, searched=True, settled=None)
    mask = dataclasses.replace(mask, settled=None, spelt=None)
    documents.take_up(mask, call)
    return mask
