"""Attention as real models call it, and the same scaled down for a CPU."""

import dataclasses
from typing import Any, NamedTuple

import torch

from attentile.tools.workload import Workload

_CPU_SHARE = 8  # a CPU takes at most this part of a batch,
_CPU_FLOPS = 3e9  # and at most so many operations in a forward that masks nothing


class Call(NamedTuple):
    workload: Workload  # a bias is learned, and shared by the batch
    dropout: float = 0.0
    packed: bool = False  # whether the sequences lie end to end, with the workload's length as their mean
    trains: bool = True

    def drawn(self) -> Workload:
        """Packed sequences get their lengths, and become the documents of one row."""
        x = self.workload
        if not self.packed:
            return x
        shares = torch.empty(x.batch, device="cpu").log_normal_(-0.32, 0.8, generator=torch.Generator().manual_seed(0))
        lengths = [int(share * x.length) + 1 for share in shares.tolist()]
        return dataclasses.replace(x, batch=1, length=sum(lengths), documents=tuple(lengths))

    def scaled_down(self, dtype: str) -> "Call":
        """It gives up sequences first, then heads, and length last."""
        x = dataclasses.replace(self.workload, dtype=dtype, batch=max(self.workload.batch // _CPU_SHARE, 1))
        while 2 * x.batch ** (1 + self.packed) * x.length * x.key_length * x.heads * (x.dim + x.value_dim) > _CPU_FLOPS:
            if x.batch > 1 + self.packed:
                x = dataclasses.replace(x, batch=x.batch // 2)
            elif x.heads > 4 and x.kv_heads % 2 == 0:
                x = dataclasses.replace(x, heads=x.heads // 2, kv_heads=x.kv_heads // 2)
            elif x.keys is not None and x.keys > x.length:
                x = dataclasses.replace(x, keys=max(x.keys // 2, x.length))
            else:
                x = dataclasses.replace(x, length=x.length // 2)
        return self._replace(workload=x)


def _call(batch: int, length: int, heads: int, dim: int, **options: Any) -> Call:
    own = {name: options.pop(name) for name in Call._fields if name in options}
    defaults: dict[str, Any] = {"dtype": "bf16", "kv_heads": heads, "value_dim": dim, "causal": False}
    return Call(Workload(batch=batch, length=length, heads=heads, dim=dim, **defaults | options), **own)


# Sequences that are short, or in float32.
SHORT = {
    "video frames": _call(8192, 16, 8, 40),
    "table columns": _call(8192, 40, 6, 32),
    "Swin": _call(4096, 49, 3, 32, bias=True),
    "CLIP's text": _call(1024, 77, 8, 64, causal=True),
    "MiniLM": _call(256, 128, 12, 32),
    "BERT": _call(256, 128, 12, 64),
    "ViT": _call(256, 197, 12, 64),
    "ViT in float32": _call(64, 197, 12, 64, dtype="fp32"),
    "GPT-2 in float32": _call(8, 1024, 12, 64, causal=True, dtype="fp32"),
    "dim 128 in float32": _call(2, 4096, 8, 128, dtype="fp32"),
}
MODELS = {
    "GPT-2": _call(32, 1024, 12, 64, causal=True),
    "Llama": _call(2, 8192, 32, 128, kv_heads=8, causal=True),
    "Qwen": _call(32, 512, 16, 128, kv_heads=8, causal=True),
    "a short prompt": _call(1, 256, 32, 128, kv_heads=8, causal=True),
    "a long prompt": _call(1, 2048, 32, 128, kv_heads=8, causal=True),
    "a chunk after a cache": _call(1, 128, 32, 128, keys=32768, kv_heads=8, causal=True, trains=False),
    "one rank's chunk": _call(1, 64, 8, 128, keys=65536, kv_heads=1, causal=True, trains=False),
    "gpt-oss": _call(4, 4096, 64, 64, kv_heads=8, causal=True, window=127),
    "Gemma 3": _call(4, 4096, 16, 256, kv_heads=8, causal=True, window=1023),
    "Qwen3-Next": _call(2, 8192, 16, 256, kv_heads=2, causal=True),
    "Gemma 4": _call(1, 8192, 16, 512, kv_heads=2, causal=True),
    "DeepSeek": _call(1, 8192, 32, 192, value_dim=128, causal=True),
    "packed chats": _call(64, 300, 32, 128, kv_heads=8, causal=True, packed=True),
    "packed sentences": _call(1024, 30, 12, 64, packed=True),
    "BERT with dropout": _call(64, 512, 12, 64, dropout=0.1),
    "T5": _call(32, 512, 12, 64, bias=True),
    "DINOv2": _call(32, 1370, 16, 64),
    "SigLIP": _call(64, 729, 16, 72),
    "Perceiver": _call(2, 256, 8, 64, keys=50176),
    "Whisper": _call(16, 1500, 20, 64),
    "Stable Diffusion": _call(8, 4096, 8, 40, dtype="fp16"),
    "SDXL's text": _call(8, 4096, 10, 64, keys=77, dtype="fp16"),
    "Flux": _call(1, 4608, 24, 128),
    "a VAE": _call(1, 16384, 1, 512),
    "Wan": _call(1, 32760, 12, 128),
    "Wan's text": _call(1, 32760, 12, 128, keys=512),
    "AlphaFold's triangles": _call(384, 384, 4, 32, bias=True),
    "table rows": _call(16, 8192, 6, 32),
    **SHORT,
}
# Calls that only a CPU makes alone.
TINY = {
    "one sentence": _call(1, 12, 12, 32),
    "a small model's next token": _call(1, 1, 9, 64, keys=200, kv_heads=3, trains=False),
    "Whisper's next token": _call(1, 1, 6, 64, keys=1500, trains=False),
}
