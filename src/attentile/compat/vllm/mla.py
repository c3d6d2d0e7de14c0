"""MLA: the back end ATTENTILE_MLA decodes on latent pages, and ATTENTILE among those for prefill runs expanded heads.

vLLM's common classes do the rest: they divide a batch between the two, absorb the projections, and merge chunks.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from attentile.compat.vllm.support import DTYPES, Declarations, as_pages, scales
from attentile.front.functional import attention_paged, attention_varlen
from attentile.front.storing import store_paged


class Builder(MLACommonMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # the common classes plan a prefill on the host
    query_len_support = QueryLenSupport.UNIFORM


class Impl(MLACommonImpl):  # type: ignore[misc]
    supports_pcp = False

    def __init__(self, **settings: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if settings.get(name):
                raise NotImplementedError(f"ATTENTILE_MLA takes no {name}")
        super().__init__(**settings)
        self.supports_quant_query_input = False  # the kernels would only widen it again

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """The latent and the rotary part of a key lie side by side, and are stored as a key and a value would be."""
        if kv_cache.numel() == 0:
            return
        pages, slots = as_pages(kv_cache).unsqueeze(2), slot_mapping.flatten()
        latent, rotary = (x[: slots.shape[0]].flatten(1).unsqueeze(1) for x in (kv_c_normed, k_pe))
        left, right = pages.split_with_sizes((latent.shape[2], rotary.shape[2]), 3)
        store_paged(latent, rotary, left, right, slots, **scales(pages, k_scale, k_scale))

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q = q if isinstance(q, Tensor) else torch.cat(q, -1)
        step, pages = attn_metadata.decode, as_pages(kv_c_and_k_pe_cache).unsqueeze(2)
        out = attention_paged(
            torch.unflatten(q, 0, (attn_metadata.num_decodes, -1)),
            *(pages, pages[..., : self.kv_lora_rank], step.block_table, step.seq_lens),
            causal=True,
            scale=self.scale,
            **scales(pages, layer._k_scale, layer._k_scale),
        )
        return out.flatten(0, 1), None


class Backend(Declarations, MLACommonBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "ATTENTILE_MLA"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class Prefill(MLAPrefillBackend):  # type: ignore[misc]
    supported_dtypes = DTYPES

    @staticmethod
    def get_name() -> str:
        return "ATTENTILE"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("ATTENTILE does not quantise its output")
        options: dict[str, Any] = {"causal": True, "scale": self.scale, "return_lse": return_softmax_lse, "out": out}
        return attention_varlen(q, k, v, self._prefill_metadata.query_start_loc, **options)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        offsets = chunk.query_start_loc, chunk.cu_seq_lens
        return attention_varlen(q, k, v, *offsets, scale=self.scale, return_lse=True, out=out)
