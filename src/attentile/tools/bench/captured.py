"""The queries, keys and values of a real model, from running it or from a file."""

import contextlib
from collections.abc import Callable, Collection
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import attentile
from attentile.tools import hub
from attentile.tools.errors import ToolError, one_line

Operands = tuple[Tensor, Tensor, Tensor]  # each (batch, length, heads, dim), for the default scale


class _Done(Exception):
    """Ends the model's forward pass early."""


@torch.no_grad()
def capture(
    name: str, length: int, device: torch.device, choose: Callable[[int], Collection[int]]
) -> dict[str, Operands]:
    """What some layers attend with, on the Python Language Reference, for at most the model's context.

    Args:
        name: a Hugging Face name or folder.
        choose: gives the layers, from their number.
    """
    transformers = hub.transformers()
    seen: list[Operands | None] = []

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any) -> tuple[Tensor, None]:
        dim = query.shape[-1]
        factor = (options.get("scaling") or dim**-0.5) * dim**0.5  # the model's scale goes into the queries
        operands = (query * factor).transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        seen.append(operands if len(seen) in layers else None)
        if len(seen) > max(layers):
            raise _Done
        left = (options.get("sliding_window") or 0) - 1
        return attentile.attention(*operands, causal=module.is_causal, window=(left, left)), None

    transformers.AttentionInterface.register("attentile_capture", attend)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, attn_implementation="attentile_capture", trust_remote_code=False
        ).to(device)
    except (OSError, ValueError, KeyError) as error:
        raise ToolError(f"the model {name!r} did not load: {one_line(error)}") from error
    layers = choose(_attending_layers(model.config))
    length = min(length, getattr(model.config, "max_position_embeddings", length), tokenizer.model_max_length)
    text = " ".join(" ".join(topics[x] for x in ("objects", "types", "specialnames", "compound")).split())
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :length]
    with contextlib.suppress(_Done):
        model(ids.to(device))
    if not any(seen):
        raise ToolError(f"the model {name!r} never calls transformers' attention interface")
    return {f"layer {index}": x for index, x in enumerate(seen) if x is not None}


def _attending_layers(config: Any) -> int:
    """Hybrid models list their layers' types, of which some are recurrent."""
    kinds = getattr(config, "layer_types", None) or ()
    return sum("attention" in x and "linear" not in x for x in kinds) or int(config.num_hidden_layers)


def load(file: str, device: torch.device) -> dict[str, Operands]:
    """From `torch.save({label: (q, k, v), ...}, file)`. No code in the file is run."""
    need = f"{file} must hold a dict from labels to (q, k, v), each (batch, length, heads, dim), saved by torch.save"
    try:
        content = torch.load(file, map_location=device, weights_only=True)
    except Exception as error:  # its type depends on what the bytes happen to be
        raise ToolError(f"{need}; reading it raised {type(error).__name__}") from error
    if not isinstance(content, dict) or not content or not all(map(_are_operands, content.values())):
        raise ToolError(need)
    return {str(label): (q.detach(), k.detach(), v.detach()) for label, (q, k, v) in content.items()}


def _are_operands(value: object) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 3:
        return False
    return all(isinstance(x, Tensor) and x.dim() == 4 and x.is_floating_point() and x.numel() for x in value)
