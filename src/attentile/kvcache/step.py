"""One forward pass over a cache: it stores each layer's new tokens, and attends."""

from array import array
from typing import Any, Protocol

import torch
from torch import Tensor

from attentile.front import arguments, ops, storing
from attentile.front.arguments import DTYPES, Window, describe
from attentile.front.batches import refuse_gradients
from attentile.front.functional import attention_paged
from attentile.front.problem import FP8
from attentile.front.selection import Selection
from attentile.kvcache import trees
from attentile.kvcache.indices import Shape
from attentile.kvcache.progress import Progress, Replays, share

_OWNED = ("cu_seqlens_q", "evicted", "k_scale", "v_scale")  # options of attention_paged that the cache sets


class Pool(Protocol):
    """What a step needs of its `PagedCache`."""

    layers: int
    kv_heads: int
    head_dim: int
    value_dim: int
    latent: bool
    dtype: torch.dtype
    device: torch.device
    window: tuple[int, int] | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    k: Tensor

    @property
    def v(self) -> Tensor: ...


def _store(
    k_pool: Tensor,
    v_pool: Tensor | None,
    marks: Tensor,
    layer: int,
    slots: Tensor,
    k: Tensor,
    v: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    """Stores for a compiled or recorded graph.

    An operator's body runs at every call of the graph, so the step's checks do, and nothing is compiled again when the
    step changes. Inductor also leaves its writes in place, while it turns a write through views into a copy of a layer.
    """
    progress, pages = Progress.find(marks), (k_pool[layer], None if v_pool is None else v_pool[layer])
    with progress.queue.lock:
        progress.store(layer, marks, slots, lambda: storing.store(k, v, *pages, slots, k_scale, v_scale, spare=True))


_store_op = torch.library.custom_op("attentile::store", _store, mutates_args=("k_pool", "v_pool", "marks"))


class Step:
    """What `PagedCache.extend` returns. It serves every layer, until one of its sequences is changed again.

    Attributes:
        cache: the `PagedCache` that it belongs to.
        positions: `(T,)`, int64: each new token's position in its sequence, evicted tokens included. In a tree,
            it is the first node's plus the token's depth.
        cu_seqlens: `(B + 1,)`, int64: sequence `b` has the rows from `[b]` up to `[b + 1]`.
    """

    def __init__(
        self, cache: Pool, shape: Shape, vectors: Tensor, table: Tensor, marks: "array[int]", progress: Progress
    ) -> None:
        self.cache: Any = cache
        self._pool, self._shape, self._vectors, self._table = cache, shape, vectors, table
        parts = vectors.split_with_sizes(shape.vector_sizes)
        _, self._slots, self._lengths, self.positions, self.cu_seqlens, self._evicted, self._trees = parts
        self._marks, self._marks_tensor, self._progress = marks, share(marks), progress
        self._replays: Replays | None = None  # only a static step has them
        self._shares = False  # whether its sequences share enough pages for `shared_prefixes` to pay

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
            options: the rest of those of `attention_paged`. A `Selection` is `(Hs, T, K)`, and names keys by their
                positions.

        Returns:
            The output, `(T, H, Dv)`, or with `return_lse` also the LSE, `(H, T)`.

        Raises:
            ValueError: the step is over, or the layer never stored an earlier token of one of its sequences.
        """
        cache = self._pool
        self._check(layer, q, k, v, options)
        options = {"causal": True, "window": self._window(window), **options}
        if nodes := self._shape.nodes:
            options = trees.masked(options, self._trees.view(self._shape.sequences, -1), nodes)
        if cache.k_scale is not None and cache.v_scale is not None:
            options["k_scale"], options["v_scale"] = cache.k_scale[layer], cache.v_scale[layer]
        if cache.window is not None:
            options["evicted"] = self._evicted
        if cache.dtype != FP8:  # autocast may have left them in another type
            k, v = k.to(cache.dtype), None if v is None else v.to(cache.dtype)
        slots, scales = self._slots, (options.get("k_scale"), None if v is None else options.get("v_scale"))

        if not ops.is_direct(k, v):
            _store_op(cache.k, None if v is None else cache.v, self._marks_tensor, layer, slots, k, v, *scales)
            return self._read(q, cache.k[layer], cache.v[layer], options)
        if self._shares:  # not in a graph, which must serve any step
            options.setdefault("shared_prefixes", True)
        k_pages, v_pages = cache.k[layer], cache.v[layer]
        pages = k_pages, None if v is None else v_pages
        with self._progress.queue.lock:  # until the pages have been read, no other thread may give them away
            self._progress.store(
                layer, self._marks, slots, lambda: storing.store(k, v, *pages, slots, *scales, spare=True)
            )
            return self._read(q, k_pages, v_pages, options)

    def _read(self, q: Tensor, k_pages: Tensor, v_pages: Tensor, options: dict[str, Any]) -> Any:
        batch, tokens, _, even, _ = self._shape
        if not even:
            return attention_paged(
                q, k_pages, v_pages, self._table, self._lengths, cu_seqlens_q=self.cu_seqlens, **options
            )
        q = torch.unflatten(q, 0, (batch, tokens // batch))
        if isinstance(selection := options.get("mask"), Selection):
            by_sequence = torch.unflatten(selection.indices, 1, (batch, tokens // batch)).transpose(0, 1)
            options["mask"] = selection.with_indices(by_sequence)
        result = attention_paged(q, k_pages, v_pages, self._table, self._lengths, **options)
        if isinstance(result, Tensor):
            return result.flatten(0, 1)
        return result[0].flatten(0, 1), result[1].transpose(0, 1).flatten(1).contiguous()

    def _check(self, layer: int, q: Tensor, k: Tensor, v: Tensor | None, options: dict[str, Any]) -> None:
        cache, tokens = self._pool, self._shape.tokens
        if not arguments.is_integer(layer):
            raise TypeError(f"layer must be an int, got {describe(layer)}")
        if not 0 <= layer < cache.layers:
            raise ValueError(f"layer must be from 0 to {cache.layers - 1}, got {layer}")
        for name in _OWNED:
            if name in options:
                raise TypeError(f"attend() got {name!r}, which comes from the cache")
        if isinstance(mask := options.get("mask"), Selection) and mask.indices.shape[1:-1] != (tokens,):
            need, given_shape = f"(Hs, new tokens, K), here (Hs, {tokens}, K)", tuple(mask.indices.shape)
            raise ValueError(f"the Selection's indices must be {need}; got shape {given_shape}")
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
        widest = self._pool.window
        if window is not None and widest is not None and arguments.reaches(window)[0] > widest[0]:
            raise ValueError(f"window must lie within the cache's, {widest}, which evicts older keys; got {window}")
        return widest if window is None else window
