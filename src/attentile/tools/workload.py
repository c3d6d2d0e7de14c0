"""An attention call to measure: its shape, its inputs and its arithmetic."""

import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Pass = Literal["forward", "backward", "forward+backward"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
RESULTS: dict[Pass, tuple[str, ...]] = {
    "forward": ("out",),
    "backward": ("dq", "dk", "dv"),
    "forward+backward": ("out", "dq", "dk", "dv"),
}


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor


@dataclass(frozen=True)
class Workload:
    dtype: str
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    causal: bool
    window: int | None = None  # keys kept before a query's own; implies causal
    keys: int | None = None  # if not `length`; a causal mask then lines up the last query with the last key
    documents: tuple[int, ...] = ()  # their lengths, the same in each sequence
    softcap: float | None = None
    bias: bool = False

    def __str__(self) -> str:
        length = f"{self.length}" if self.keys is None else f"{self.length}/{self.keys}"
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        dim = f"{self.dim}" if self.dim == self.value_dim else f"{self.dim}/{self.value_dim}"
        mask = f"window {self.window}" if self.window is not None else "causal" if self.causal else "full"
        mask = f"{len(self.documents)} documents" if self.documents else mask
        extras = (f", softcap {self.softcap:g}" if self.softcap else "") + (", bias" if self.bias else "")
        return f"{self.dtype} ({self.batch}, {length}, {heads}, {dim}) {mask}{extras}"

    @property
    def key_length(self) -> int:
        return self.length if self.keys is None else self.keys

    def flops(self, which: Pass) -> float:
        """Counts kept scores only. As is the custom, a causal mask keeps exactly half."""
        kept = sum(x**2 for x in self.documents) or self.length * self.key_length
        dropped = min(kept, self.length**2) / 2 if self.causal else 0.0
        if self.window is not None:
            dropped += max(self.length - self.window, 0) ** 2 / 2
        scores = self.batch * self.heads * (kept - dropped)
        forward, backward = self.dim + self.value_dim, 3 * self.dim + 2 * self.value_dim
        return 2 * scores * {"forward": forward, "backward": backward, "forward+backward": forward + backward}[which]

    def bytes(self, which: Pass) -> int:
        """Each tensor crosses the memory bus once a pass: q, k, v and out, and backward their gradients too."""
        rows = self.batch * (self.length * self.heads + self.key_length * self.kv_heads)
        tensors, bias = rows * (self.dim + self.value_dim), self.bias * self.heads * self.length * self.key_length
        passes = {"forward": tensors + bias, "backward": 2 * tensors + bias, "forward+backward": 3 * tensors + 2 * bias}
        return passes[which] * DTYPES[self.dtype].itemsize

    def inputs(self, device: torch.device) -> Inputs:
        """Gaussian, and the same at every call."""
        generator = torch.Generator(device).manual_seed(0)

        def draw(length: int, heads: int, dim: int) -> Tensor:
            shape = (self.batch, length, heads, dim)
            return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[self.dtype])

        q, k = draw(self.length, self.heads, self.dim), draw(self.key_length, self.kv_heads, self.dim)
        v = draw(self.key_length, self.kv_heads, self.value_dim)
        return Inputs(q, k, v, draw(self.length, self.heads, self.value_dim))

    def bias_tensor(self, device: torch.device) -> Tensor:
        """(1, heads, length, keys): Gaussian, and the same at every call."""
        shape, generator = (1, self.heads, self.length, self.key_length), torch.Generator(device).manual_seed(1)
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[self.dtype])

    def document_ids(self, device: torch.device) -> Tensor:
        """(length,): the document of each token."""
        ends = torch.tensor(list(itertools.accumulate(self.documents)), device=device)
        return torch.bucketize(torch.arange(self.length, device=device), ends, right=True, out_int32=True)
