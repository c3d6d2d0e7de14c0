"""One forward pass over a cache: where its new tokens go, and which pages its queries read."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attentile import arguments
from attentile.arguments import DTYPES, Window, describe
from attentile.functional import attention_paged
from attentile.kvcache.allocator import Holding
from attentile.paging import refuse_gradients
from attentile.problem import FP8

if TYPE_CHECKING:
    from attentile.kvcache.cache import PagedCache

_FP8_MAX = torch.finfo(FP8).max
_OWNED = ("cu_seqlens_q", "evicted", "k_scale", "v_scale")  # options of attention_paged that the cache sets


def _write(pool: Tensor, layer: int, slots: Tensor, x: Tensor) -> None:
    pool[layer].flatten(0, 1).index_put_((slots,), x)


# Inductor would turn a write through views into a copy of the layer's pages. An operator's it leaves in place.
_write_op = torch.library.custom_op("attentile::write_pages", _write, mutates_args=("pool",))


class Shape(NamedTuple):
    sequences: int
    tokens: int
    width: int  # pages to a sequence
    even: bool  # whether all sequences have as many queries. The host then knows which kernel they need.


class Step:
    """What `PagedCache.extend` returns. It serves every layer, until one of its sequences is changed again.

    Attributes:
        cache: the cache that it belongs to.
        positions: `(T,)`, int64: each new token's position in its sequence, evicted tokens included.
        cu_seqlens: `(B + 1,)`, int64: sequence `b` has the rows from `[b]` up to `[b + 1]`.
    """

    def __init__(self, cache: "PagedCache", shape: Shape, indices: Tensor, static: bool) -> None:
        """`indices` is laid out as by `encode`."""
        self.cache = cache
        self._shape, self._indices, self._static, self._stale = shape, indices, static, False
        batch, tokens, width, _ = shape
        parts = torch.split(indices, [tokens, tokens, batch + 1, batch, batch, batch * width])
        self.positions, self._slots, self.cu_seqlens, self._lengths, self._evicted = parts[:5]
        self._table = parts[5].view(batch, width)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor | None = None, *, window: Window | None = None, **options: Any
    ) -> Any:
        """Stores the new tokens' keys and values, then attends causally over each sequence.

        Args:
            layer: whose pages to use.
            q: `(T, H, D)`, packed in the order given to `extend`.
            k: `(T, Hk, D)`.
            v: `(T, Hk, Dv)`. A latent cache takes none: its values are the first columns of `k`.
            window: the cache's by default. It may be narrower, but not wider.
            options: the rest of those of `attention_paged`.

        Returns:
            The output, `(T, H, Dv)`, or with `return_lse` also the LSE, `(H, T)`.
        """
        cache, (batch, tokens, _, even) = self.cache, self._shape
        self._check(layer, q, k, v, options)
        options = {"causal": True, "window": self._window(window), **options}
        if cache.k_scale is not None and cache.v_scale is not None:
            options["k_scale"], options["v_scale"] = cache.k_scale[layer], cache.v_scale[layer]
        if cache.window is not None:
            options["evicted"] = self._evicted
        self._store(cache.k, layer, k, options.get("k_scale"))
        if v is not None:
            self._store(cache.v, layer, v, options.get("v_scale"))

        k_pages, v_pages = cache.k[layer], cache.v[layer]
        if not even:
            return attention_paged(
                q, k_pages, v_pages, self._table, self._lengths, cu_seqlens_q=self.cu_seqlens, **options
            )
        q = torch.unflatten(q, 0, (batch, tokens // batch))
        result = attention_paged(q, k_pages, v_pages, self._table, self._lengths, **options)
        if isinstance(result, Tensor):
            return result.flatten(0, 1)
        return result[0].flatten(0, 1), result[1].transpose(0, 1).flatten(1).contiguous()

    def _store(self, pool: Tensor, layer: int, x: Tensor, scale: Tensor | None) -> None:
        if scale is not None:  # e4m3 has no infinity: what is too large would become NaN
            x = (x / scale[:, None]).clamp_(-_FP8_MAX, _FP8_MAX)
        (_write_op if torch.compiler.is_compiling() else _write)(pool, layer, self._slots, x.to(pool.dtype))

    def _check(self, layer: int, q: Tensor, k: Tensor, v: Tensor | None, options: dict[str, Any]) -> None:
        cache, tokens = self.cache, self._shape.tokens
        if self._stale:
            raise ValueError("this step is over: one of its sequences has been changed, shared or freed since")
        if not arguments.is_integer(layer):
            raise TypeError(f"layer must be an int, got {describe(layer)}")
        if not 0 <= layer < cache.layers:
            raise ValueError(f"layer must be from 0 to {cache.layers - 1}, got {layer}")
        for name in _OWNED:
            if name in options:
                raise TypeError(f"attend() got {name!r}, which comes from the cache")
        if cache.latent and v is not None:
            raise ValueError(f"v must be None: this latent cache's values are the first {cache.value_dim} columns of k")
        given = [("q", q, cache.head_dim), ("k", k, cache.head_dim), ("v", v, cache.value_dim)]
        converts = cache.dtype == FP8 or arguments.autocasts(cache.device)
        for name, x, dim in given[:2] if cache.latent else given:
            if not isinstance(x, Tensor) or x.dtype not in DTYPES or not (converts or x.dtype == cache.dtype):
                need = "16-, 32- or 64-bit floats" if converts else f"the cache's {cache.dtype}"
                raise TypeError(f"{name} must be a tensor of {need}, got {describe(x)}")
            heads = x.shape[1] if name == "q" and x.dim() == 3 else cache.kv_heads
            if x.shape != (tokens, heads, dim):
                need = f"({tokens}, {'H' if name == 'q' else heads}, {dim})"
                raise ValueError(f"{name} must be (new tokens, heads, dim), here {need}; got {tuple(x.shape)}")
            if x.device != cache.device:
                raise ValueError(f"{name} is on {x.device}, but must be on the cache's device, {cache.device}")
            refuse_gradients(name, x)

    def _window(self, window: Window | None) -> Window | None:
        widest = self.cache.window
        if window is not None and widest is not None and arguments.reaches(window)[0] > widest[0]:
            raise ValueError(f"window must lie within the cache's, {widest}, which evicts older keys; got {window}")
        return widest if window is None else window

    def _refill(self, indices: Tensor, width: int) -> None:
        """A static step's table may be far wider than what is in use, so only `width` columns of it are sent."""
        start = self._indices.numel() - self._table.numel()
        self._indices[:start] = indices[:start]
        self._table[:, :width] = indices[start:].view(self._shape.sequences, width)
        self._stale = False


def encode(grown: Sequence[tuple[Holding, int]], shape: Shape, page_size: int, spare_page: int) -> "array[int]":
    """A step's index tensors, end to end, so that one copy takes them to the device.

    Args:
        grown: each sequence, already extended, and its count of new tokens.
        shape: may be larger than they need. The other sequences are empty, and the other rows go to `spare_page`.
    """
    batch, tokens, width, _ = shape
    positions, slots, ends = array("q"), array("q"), array("q", [0])
    lengths, evicted, table = _zeros(batch), _zeros(batch), _zeros(batch * width)
    for b, (holding, count) in enumerate(grown):
        pages, held = holding.pages, holding.length - holding.evicted
        positions.extend(range(holding.length - count, holding.length))
        slots.extend([pages[n // page_size] * page_size + n % page_size for n in range(held - count, held)])
        ends.append(len(slots))
        lengths[b], evicted[b] = held, holding.evicted
        table[b * width : b * width + len(pages)] = pages
    ends.extend([len(slots)] * (batch - len(grown)))
    padding = tokens - len(slots)
    slots.extend([spare_page * page_size] * padding)
    return positions + _zeros(padding) + slots + ends + lengths + evicted + table


def upload(values: "array[int]", device: torch.device) -> Tensor:
    """Does not wait for a GPU."""
    x = torch.frombuffer(values, dtype=torch.int64)
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device, copy=True)


def _zeros(count: int) -> "array[int]":
    return array("q", bytes(8 * count))
