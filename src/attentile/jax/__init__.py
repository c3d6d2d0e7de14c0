"""Exact, IO-aware attention for JAX. See docs/jax.md. Nothing here imports torch."""

import jax

if jax.__version_info__ < (0, 11, 2):
    raise ImportError(f"attentile.jax needs JAX 0.11.2 or newer, on Python 3.12 or newer; this is {jax.__version__}")

from attentile.jax import masks
from attentile.jax.adapters import dot_product_attention, flax_attention
from attentile.jax.functional import attention, attention_paged, attention_varlen, merge
from attentile.jax.ring import ring_attention
from attentile.jax.selection import Selection
from attentile.jax.tracing.functions import Mask

__all__ = [
    "Mask",
    "Selection",
    "attention",
    "attention_paged",
    "attention_varlen",
    "dot_product_attention",
    "flax_attention",
    "masks",
    "merge",
    "ring_attention",
]
