"""What both back ends declare to vLLM, and how they see its FP8 pages."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf

from attentile.front.problem import FP8

FP8_NAMES = ("fp8", "fp8_e4m3")
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


class Declarations:
    """Comes before vLLM's base class, in which every feature is off."""

    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_NAMES]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Any size is right. But vLLM sizes a hybrid model's pages by this, and odd ones load in small pieces."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        """An older card may fall to the `tiled` back end, which no graph can hold."""
        return bool(capability.major >= 8)

    @classmethod
    def validate_configuration(cls, *args: Any, **asked: Any) -> list[str]:
        """Adds the reasons that depend on several settings. vLLM passes those by keyword."""
        reasons: list[str] = super().validate_configuration(*args, **asked)  # type: ignore[misc]
        if asked.get("use_mla") and "MLA not supported" in reasons:
            reasons.append("this model needs ATTENTILE_MLA")
        pages = asked.get("kv_cache_dtype")
        if pages in ("float16", "bfloat16") and getattr(torch, pages) != asked.get("dtype"):
            reasons.append("16-bit pages must have the model's dtype")
        if pages in FP8_NAMES and current_platform.fp8_dtype() != FP8:
            reasons.append("FP8 pages must be float8_e4m3fn")
        if asked.get("use_batch_invariant") and asked.get("attn_type") in ("encoder", "encoder_only"):
            reasons.append("batch invariance not supported in encoders")
        return reasons


def as_pages(cache: Tensor) -> Tensor:
    """vLLM allocates FP8 pages as bytes."""
    return cache.view(FP8) if cache.dtype == torch.uint8 else cache


def scales(pages: Tensor, k_scale: Tensor, v_scale: Tensor) -> dict[str, Any]:
    """As options. vLLM's layers have scales whatever their pages are."""
    return {"k_scale": k_scale, "v_scale": v_scale} if pages.dtype == FP8 else {}
