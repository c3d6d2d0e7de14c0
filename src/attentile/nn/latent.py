"""Multi-head latent attention (DeepSeek-AI, 2024).

A token's keys and values, for all heads, are linear in one short latent vector. Rotation would break that, so position
lives in a few more features, which the heads' keys share.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile.front.arguments import describe
from attentile.front.functional import attention
from attentile.front.selection import Selection
from attentile.kvcache import Step
from attentile.nn import checks
from attentile.nn.multihead import adopt, check_step
from attentile.nn.positions import RotaryEmbedding, check_rope

_DEEPSEEK = ("DeepseekV2Attention", "DeepseekV3Attention")
_FIXED_ROPES = ("default", "linear", "yarn", "llama3")  # the others change their rates with the length


class LatentAttention(torch.nn.Module):
    """Self-attention whose cache holds `kv_rank + rope.dim` numbers a token. Weights are named as in DeepSeek's.

    Args:
        embed_dim: the width of the input and the output.
        heads: query heads.
        kv_rank: the width of the latent vector.
        q_rank: the width that queries pass through; None projects them directly.
        head_dim: the features of a query or key that carry no position.
        value_dim: the features of a value; `head_dim` by default.
        rope: turns the features that do; `RotaryEmbedding(64, interleaved=True)` by default.
        bias: whether the projections from the input and to the output have one; as in DeepSeek, `q_proj` never does.
        scale: `(head_dim + rope.dim) ** -0.5` by default.
        dropout: of the weights, in training mode.
        norm_eps: of the latent vectors' RMS norms.
    """

    def __init__(
        self,
        embed_dim: int,
        heads: int,
        *,
        kv_rank: int = 512,
        q_rank: int | None = None,
        head_dim: int = 128,
        value_dim: int | None = None,
        rope: RotaryEmbedding | None = None,
        bias: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        value_dim = head_dim if value_dim is None else value_dim
        checks.counts(embed_dim=embed_dim, heads=heads, kv_rank=kv_rank, head_dim=head_dim, value_dim=value_dim)
        self.embed_dim, self.heads, self.kv_rank, self.q_rank = embed_dim, heads, kv_rank, q_rank
        self.head_dim, self.value_dim, self.dropout = head_dim, value_dim, checks.fraction("dropout", dropout)
        self.rope = RotaryEmbedding(64, interleaved=True) if rope is None else rope
        check_rope(self.rope)
        query_dim = head_dim + self.rope.dim
        self.scale = query_dim**-0.5 if scale is None else scale

        linear = functools.partial(torch.nn.Linear, bias=False, device=device, dtype=dtype)
        norm = functools.partial(torch.nn.RMSNorm, eps=norm_eps, device=device, dtype=dtype)
        if q_rank is None:
            self.q_proj = linear(embed_dim, heads * query_dim)
        else:
            checks.counts(q_rank=q_rank)
            self.q_a_proj = linear(embed_dim, q_rank, bias=bias)
            self.q_a_layernorm = norm(q_rank)
            self.q_b_proj = linear(q_rank, heads * query_dim)
        self.kv_a_proj_with_mqa = linear(embed_dim, kv_rank + self.rope.dim, bias=bias)
        self.kv_a_layernorm = norm(kv_rank)
        self.kv_b_proj = linear(kv_rank, heads * (head_dim + value_dim))
        self.o_proj = linear(heads * value_dim, embed_dim, bias=bias)

    @classmethod
    def from_transformers(cls, module: Any) -> "LatentAttention":
        """A layer with a copy of the weights, and the rope, of a `DeepseekV2Attention` or a `DeepseekV3Attention`."""
        if type(module).__name__ not in _DEEPSEEK or not type(module).__module__.startswith("transformers.models."):
            raise TypeError(f"module must be transformers' own {' or '.join(_DEEPSEEK)}, got {describe(module)}")
        config, state = module.config, module.state_dict(keep_vars=True)
        for name, x in state.items():
            if not x.is_floating_point() or x.element_size() < 2:
                raise TypeError(f"module's {name} is {x.dtype}; dequantise the model first")
        layer = cls(
            config.hidden_size,
            config.num_attention_heads,
            kv_rank=config.kv_lora_rank,
            q_rank=config.q_lora_rank,
            head_dim=config.qk_nope_head_dim,
            value_dim=config.v_head_dim,
            rope=_rope(config, interleaved=type(module).__name__ == _DEEPSEEK[0] or bool(config.rope_interleave)),
            bias=config.attention_bias,
            scale=module.scaling,
            dropout=config.attention_dropout,
            norm_eps=module.kv_a_layernorm.variance_epsilon,
            device="meta",
        )
        adopt(layer, state)
        return layer.train(module.training)

    def forward(
        self,
        x: Tensor,
        *,
        causal: bool = False,
        key_mask: Tensor | None = None,
        positions: Tensor | None = None,
        mask: Any = None,
    ) -> Tensor:
        """The expanded form, with keys and values for each head. Arguments are as in `MultiHeadAttention`.

        With a `Selection` that has one list for each query and all heads, it is the absorbed form, as in `decode`. The
        heads then share each chosen key, which is read once for them all.
        """
        checks.floats("x", x, batch=None, length=None, embed_dim=self.embed_dim)
        checks.key_mask(key_mask, x)
        latent, k_turned = self._latents(checks.clear_padding(x, key_mask), positions)
        options = {"causal": causal, **self._options(), **checks.masking(mask, None, key_mask)}
        if isinstance(mask, Selection) and mask.indices.shape[-3] == mask.query_block == 1 and self._absorbs():
            keys = torch.cat([latent[:, :, None], k_turned], -1)
            return self._absorbed(x, positions, lambda q: attention(q, keys, self.kv_rank, **options))
        k, v = self.kv_b_proj(latent).unflatten(-1, (self.heads, -1)).split([self.head_dim, self.value_dim], -1)
        k = torch.cat([k, k_turned.expand(-1, -1, self.heads, -1)], -1)
        out = attention(torch.cat(self._queries(x, positions), -1), k, v, **options)
        joined: Tensor = self.o_proj(out.flatten(-2))
        return joined

    def decode(self, x: Tensor, step: Step, layer: int = 0, **options: Any) -> Tensor:
        """The absorbed form: `kv_b_proj` is applied to queries and outputs, so all heads read the cached latents.

        Arguments are as in `MultiHeadAttention.decode`. The cache needs `kv_heads=1`, `head_dim=kv_rank + rope.dim`,
        `value_dim=kv_rank` and `latent=True`.
        """
        width = self.kv_rank + self.rope.dim
        check_step(x, step, self.embed_dim, kv_heads=1, head_dim=width, value_dim=self.kv_rank, latent=True)
        if not self._absorbs():
            kind = type(self.kv_b_proj).__name__
            raise TypeError(f"kv_b_proj is a {kind}, but decoding needs its plain weight; merge adapters first")
        latent, k_turned = self._latents(x, step.positions)
        keys, window = torch.cat([latent[:, None], k_turned], -1), (None, None)  # None would mean the cache's
        return self._absorbed(
            x, step.positions, lambda q: step.attend(layer, q, keys, window=window, **self._options(), **options)
        )

    def extra_repr(self) -> str:
        return f"heads={self.heads}, head_dim={self.head_dim}, value_dim={self.value_dim}, dropout={self.dropout}"

    def _options(self) -> dict[str, Any]:
        return {"scale": self.scale, "dropout_p": self.dropout if self.training else 0.0}

    def _absorbs(self) -> bool:
        return type(self.kv_b_proj).forward is torch.nn.Linear.forward

    def _absorbed(self, x: Tensor, positions: Tensor | None, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """`attend` takes queries of `(..., H, kv_rank + rope.dim)`, and gives `(..., H, kv_rank)`."""
        weight = torch.unflatten(self.kv_b_proj.weight, 0, (self.heads, -1))
        to_keys, to_values = torch.split(weight, [self.head_dim, self.value_dim], 1)
        plain, turned = self._queries(x, positions)
        mixed = attend(torch.cat([torch.einsum("...hd,hdr->...hr", plain, to_keys), turned], -1))
        out: Tensor = self.o_proj(torch.einsum("...hr,hdr->...hd", mixed, to_values).flatten(-2))
        return out

    def _queries(self, x: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """`(..., H, head_dim)` and `(..., H, rope.dim)`."""
        q = self.q_proj(x) if self.q_rank is None else self.q_b_proj(_normalise(self.q_a_layernorm, self.q_a_proj(x)))
        plain, turning = q.unflatten(-1, (self.heads, -1)).split([self.head_dim, self.rope.dim], -1)
        return plain, self.rope(turning, positions)

    def _latents(self, x: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """`(..., kv_rank)` and `(..., 1, rope.dim)`."""
        latent, turning = self.kv_a_proj_with_mqa(x).split([self.kv_rank, self.rope.dim], -1)
        return _normalise(self.kv_a_layernorm, latent), self.rope(turning.unsqueeze(-2), positions)


def _normalise(norm: torch.nn.RMSNorm, x: Tensor) -> Tensor:
    """Under autocast, the weight is wider than `x`."""
    out: Tensor = norm(x.to(norm.weight.dtype))
    return out.to(x.dtype)


def _rope(config: Any, interleaved: bool) -> RotaryEmbedding:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind, dim = config.rope_parameters["rope_type"], config.qk_rope_head_dim
    if kind not in _FIXED_ROPES:
        raise ValueError(f"module's rope_type is {kind!r}, but must be one of {_FIXED_ROPES}")
    if kind == "default":
        return RotaryEmbedding(dim, base=config.rope_parameters["rope_theta"], interleaved=interleaved)
    with torch.device("cpu"):
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
    return RotaryEmbedding(dim, frequencies=frequencies, gain=gain, interleaved=interleaved)
