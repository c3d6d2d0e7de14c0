"""The back end ATTENTILE, for every kind of layer but MLA.

A step needs no planning: the kernels read vLLM's own index tensors on the device. So a CUDA graph can hold any batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from attentile.compat.vllm.support import Declarations, as_pages, scales
from attentile.front.backends.triton.tiles import MAX_HEAD_DIM
from attentile.front.functional import attention_paged, attention_varlen
from attentile.front.storing import store_paged

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
# vLLM does not say whether requests share pages, and a graph could not ask. From this many on, the few microseconds
# that the kernels take to look are lost in the step, and a common prompt is read once in place of that many times.
_SHARING_REQUESTS = 32


@dataclass
class Metadata:
    """One step, in vLLM's names. A request that pads a graph's batch has no queries and no keys."""

    num_actual_tokens: int  # later rows are padding. In a graph, so are those past the last request.
    max_query_len: int  # for a graph, of any batch that it may replay
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor  # a tensor has a flag for each request
    shared_prefixes: bool


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # vLLM declares it abstract
        self._caches_prefixes = bool(vllm_config.cache_config.enable_prefix_caching)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        step = common_attn_metadata
        layout = step.query_start_loc, step.seq_lens, step.block_table_tensor, step.slot_mapping
        shares = self._caches_prefixes and step.num_reqs >= _SHARING_REQUESTS
        return Metadata(step.num_actual_tokens, step.max_query_len, *layout, step.causal, shares)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Its tensors are the ones that the drafter advances, so nothing is left to do."""


class Impl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.sinks = sinks
        self._options: dict[str, Any] = {"scale": self.scale}
        if sliding_window is not None:  # `causal` closes its right side
            self._options["window"] = sliding_window - 1, sliding_window - 1
        if logits_soft_cap:
            self._options["softcap"] = float(logits_soft_cap)
        if alibi_slopes is not None:  # vLLM builds its layers with their device as the default
            self._options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)
        if sinks is not None:
            self._options["sinks"] = sinks
        if envs.VLLM_BATCH_INVARIANT:
            # How a prompt is cut into chunks depends on the batch, and the others choose a kernel by a chunk's length.
            self._options |= {"deterministic": True, "backend": "triton"}

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Widens the sinks, as each call otherwise would. After a reload, graphs must find them at the same address."""
        if self.sinks is None or self.sinks.dtype == torch.float32:
            return
        if self._options["sinks"] is self.sinks:
            self._options["sinks"] = torch.empty_like(self.sinks, dtype=torch.float32)
        self._options["sinks"].copy_(self.sinks.detach())

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _WITHOUT_CACHE or kv_cache.numel() == 0:
            return
        k_pages, v_pages = self._split(kv_cache)
        key, value = _first(slot_mapping.shape[0], key, value)
        store_paged(key, value, k_pages, v_pages, slot_mapping, **scales(k_pages, layer._k_scale, layer._v_scale))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("ATTENTILE does not quantise its output")
        step = attn_metadata
        if step is None:  # vLLM is measuring the model's memory
            return output.zero_()
        q, out = _first(step.num_actual_tokens, query, output)
        if self.attn_type in _WITHOUT_CACHE:
            k, v = _first(step.num_actual_tokens, key, value)
            attention_varlen(q, k, v, step.query_start_loc, out=out, **self._options)
            return output
        k_pages, v_pages = self._split(kv_cache)
        options = self._options | scales(k_pages, layer._k_scale, layer._v_scale)
        options["shared_prefixes"] = step.shared_prefixes
        if isinstance(flags := step.causal, Tensor):
            options["mask"] = lambda b, h, i, j: (flags[b] == 0) | (j <= i)
        else:
            options["causal"] = flags
        if step.max_query_len == 1 and q.shape[0] == step.seq_lens.shape[0]:
            q, out = q.unsqueeze(1), out.unsqueeze(1)  # the host then knows that no kernel for prefill is needed
        else:
            options["cu_seqlens_q"] = step.query_start_loc
        attention_paged(q, k_pages, v_pages, step.block_table, step.seq_lens, out=out, **options)
        return output

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """A layer's cache is `(pages, Hk, page_size, D + Dv)`, with the strides of whichever layout vLLM chose."""
        widths = self.head_size, kv_cache.shape[3] - self.head_size
        return as_pages(kv_cache).transpose(1, 2).split_with_sizes(widths, 3)


class Backend(Declarations, AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "ATTENTILE"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 0 < head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    supports_sink = supports_sliding_window = supports_non_causal = staticmethod(lambda: True)
    supports_per_head_quant_scales = supports_batch_invariance = staticmethod(lambda: True)


def _first(rows: int, *tensors: Tensor) -> list[Tensor]:
    """A slice takes microseconds, and is seldom needed."""
    return [x if x.shape[0] == rows else x[:rows] for x in tensors]
