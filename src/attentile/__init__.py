"""Exact, IO-aware attention for PyTorch.

Planning and the kernels need no torch, so this package does not import it before one of the names below is used. Once
torch is loaded, by anyone, they all load too, since `torch.export.load` needs the operators to be registered.
"""

import importlib
from typing import TYPE_CHECKING, Any

from attentile import jit
from attentile.import_hook import after_import, after_torch

if TYPE_CHECKING:
    from attentile import approx, compat, distributed, masks, nn
    from attentile.compat.sdpa import scaled_dot_product_attention
    from attentile.front.explaining import explain
    from attentile.front.functional import attention, attention_paged, attention_varlen, merge, which_backend
    from attentile.front.selection import Selection
    from attentile.front.storing import store_paged
    from attentile.front.tracing.functions import Mask, ScoreMod
    from attentile.kvcache import CacheFull, PagedCache

__version__ = "0.1.0"
__all__ = [
    "CacheFull",
    "Mask",
    "PagedCache",
    "ScoreMod",
    "Selection",
    "approx",
    "attention",
    "attention_paged",
    "attention_varlen",
    "compat",
    "distributed",
    "explain",
    "jit",
    "masks",
    "merge",
    "nn",
    "scaled_dot_product_attention",
    "store_paged",
    "which_backend",
]
_HOMES = {  # any other name is a subpackage
    **dict.fromkeys(("attention", "attention_paged", "attention_varlen", "merge", "which_backend"), "front.functional"),
    **dict.fromkeys(("Mask", "ScoreMod"), "front.tracing.functions"),
    **dict.fromkeys(("CacheFull", "PagedCache"), "kvcache"),
    "Selection": "front.selection",
    "store_paged": "front.storing",
    "explain": "front.explaining",
    "scaled_dot_product_attention": "compat.sdpa",
}


def _load(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'attentile' has no attribute {name!r}")
    importlib.import_module("torch")
    module = importlib.import_module(f"attentile.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a checker would take any misspelt name for one of these
    __getattr__ = _load

after_torch(lambda: [_load(name) for name in __all__])
after_import("torch.distributed.tensor", lambda: importlib.import_module("attentile.distributed.dtensors"))
