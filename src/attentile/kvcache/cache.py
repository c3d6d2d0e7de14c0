"""PagedCache: the pages' tensors, and the steps that fill them."""

import functools
from array import array
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attentile.core.layout import MAX_POSITION
from attentile.front import arguments, faults
from attentile.front.arguments import DTYPES, Window, describe
from attentile.front.problem import FP8
from attentile.kvcache import checks, trees
from attentile.kvcache.allocator import Allocator, Copies
from attentile.kvcache.device import queue_for
from attentile.kvcache.holding import Holding, Tree, refresh, shared_pages
from attentile.kvcache.indices import Packed, Shape, Tables, pack
from attentile.kvcache.progress import Gap, Progress, Replays, refuse_gaps
from attentile.kvcache.step import Step

_LEAST_SAVED = 128 << 20  # bytes of a layer's reads, from which shared prefixes are worth their launches


class PagedCache:
    """The keys and values of many sequences, in one pool of pages.

    A sequence is an int. One that was freed, or belongs to another cache, raises ValueError. So does a layer that would
    read a token that it never stored. Calls from several threads or streams take turns.

    Args:
        layers, kv_heads, head_dim: of the model.
        pages: the size of the pool. A page holds `page_size` tokens in every layer.
        value_dim: `head_dim` by default.
        latent: store keys alone; values are their first `value_dim` columns, as in MLA.
        dtype: of the pages. With `float8_e4m3fn`, keys and values are divided by their scales and rounded when stored.
        window: `(left, 0)`, as in `attention`. Pages that fall out of it return to the pool.
        k_scale, v_scale: for FP8: a number, `(layers,)` or `(layers, kv_heads)`; 1 by default.

    Attributes:
        k, v: `(layers, pages + 1, page_size, kv_heads, dim)`. The last page takes the padding of static steps.
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        pages: int,
        page_size: int = 16,
        value_dim: int | None = None,
        latent: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        window: Window | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
    ) -> None:
        self.layers, self.kv_heads = checks.count("layers", layers, 1), checks.count("kv_heads", kv_heads, 1)
        self.pages, self.page_size = checks.count("pages", pages, 1), checks.count("page_size", page_size, 1)
        self.head_dim = checks.count("head_dim", head_dim, 1)
        self.value_dim = self.head_dim if value_dim is None else checks.count("value_dim", value_dim, 1)
        arguments.check_flag("latent", latent)
        if latent and self.value_dim > self.head_dim:
            raise ValueError(f"value_dim must be at most head_dim, {head_dim}, in a latent cache; got {value_dim}")
        if latent and v_scale is not None:
            raise ValueError("v_scale must be None in a latent cache, whose values are stored with k_scale")
        if dtype not in (*DTYPES, FP8):
            raise TypeError(f"dtype must be float16, bfloat16, float32, float64 or float8_e4m3fn, got {dtype!r}")
        self.latent, self.dtype, self.window = bool(latent), dtype, checks.rolling_window(window)

        with torch.inference_mode(False):  # or the cache could be written in inference mode alone
            self.device = torch.empty(0, device=device).device
            self.k_scale = self._scale("k_scale", k_scale)
            self.v_scale = self.k_scale if latent else self._scale("v_scale", v_scale)
            shape = self.layers, self.pages + 1, self.page_size, self.kv_heads
            self.k = torch.empty(*shape, self.head_dim, dtype=dtype, device=self.device)
            self._v = None if latent else self.k.new_empty(*shape, self.value_dim)
            self._pools = (self.k,) if self._v is None else (self.k, self._v)
            self._pools_as_words = [_as_words(x) for x in self._pools]
        self._allocator = Allocator(self.pages, self.page_size, None if self.window is None else self.window[0])
        self._queue = queue_for(self.device)
        self._tables = Tables(self._queue)

    @property
    def v(self) -> Tensor:
        return self.k[..., : self.value_dim] if self._v is None else self._v

    @property
    def free_pages(self) -> int:
        """Pages that no sequence holds. Remembered ones count: they are given up when needed."""
        with self._queue.lock:
            return self._allocator.free_pages

    @property
    def unused_slots(self) -> int:
        """Slots of held pages that no token has reached yet."""
        with self._queue.lock:
            return self._allocator.unused_slots

    def length(self, sequence: int) -> int:
        """Its tokens, evicted ones included."""
        return self._allocator[sequence].length

    def stored(self, sequence: int) -> int:
        """How many of its first tokens every layer has stored. After a failed forward pass, `truncate` to this.

        It is 0 if a window has evicted what the token after them would need. It waits for the GPU if a graph's replay
        is yet to be confirmed.
        """
        with self._queue.lock:
            self._begin("stored")
            refresh([self._allocator[sequence]], wait=True)
            return self._allocator.stored(sequence)

    def add(self, prompt: Sequence[int] | Tensor = (), *, salt: checks.Salt = None) -> int:
        """A new sequence. It is empty, unless remembered pages hold the start of `prompt`; `length` then tells.

        Args:
            prompt: its token ids. The last is never reused, since its logits are needed.
            salt: it shares remembered pages only with sequences of an equal salt. Name in it whatever else its keys
                depend on, such as an adapter or an image, and the tenant. Forks and `remember` inherit it.
        """
        tokens, text = checks.token_ids("prompt", prompt), checks.salt_text(salt)
        with self._queue.lock:
            return self._allocator.add(tokens, text)

    def remember(self, sequence: int, tokens: Sequence[int] | Tensor) -> None:
        """Offers the sequence's full pages to later calls of `add` with its salt, even after it is freed.

        It waits for the GPU if a graph's replay is yet to be confirmed.

        Args:
            tokens: its token ids from the start. Any past its length are ignored.

        Raises:
            ValueError: a layer has not stored those pages, or the ids differ from those that it was given before.
        """
        ids = checks.token_ids("tokens", tokens)
        with self._queue.lock:
            self._begin("remember")
            refresh([self._allocator[sequence]], wait=True)
            self._allocator.remember(sequence, ids)

    def fork(self, sequence: int) -> int:
        """A new sequence with the same tokens. The two share pages, and one that writes to a shared page copies it."""
        with self._queue.lock:
            self._begin("fork")
            return self._allocator.fork(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens. With a window, the tokens of the latest step can always be taken back."""
        with self._queue.lock:
            self._begin("truncate")
            self._allocator.truncate(sequence, checks.count("length", length, 0))

    def keep(self, branches: Mapping[int, Sequence[int] | Tensor]) -> None:
        """Keeps one branch of each sequence's tree, as its next tokens, and drops the other nodes.

        It waits for the GPU if a graph's replay is yet to be confirmed. Ctrl-C may drop a whole tree.

        Args:
            branches: for each sequence, the nodes from a root down, by their numbers in the tree. It may be empty.
        """
        chosen = checks.node_lists("branches", branches)
        with self._queue.lock:
            self._begin("keep")
            for sequence, nodes in chosen.items():
                trees.check_branch(sequence, self._allocator[sequence].tree, nodes)
            refresh([self._allocator[sequence] for sequence in chosen], wait=True)
            self._allocator.keep(chosen, functools.partial(self._copy, self._pools_as_words))

    def free(self, sequence: int) -> None:
        """Returns the pages that no other sequence holds. In a static step, the sequence's rows become padding."""
        with self._queue.lock:
            self._begin("free")
            self._allocator.free(sequence)

    def extend(
        self,
        counts: Mapping[int, int],
        *,
        parents: Mapping[int, Sequence[int] | Tensor] | None = None,
        into: Step | None = None,
    ) -> Step:
        """Makes room for new tokens, whose keys and values the step's `attend` then stores, layer by layer.

        It never waits for the GPU. If it is interrupted, by Ctrl-C for one, all the sequences gain their tokens
        or none does.

        Args:
            counts: how many tokens each sequence gains. Tensors are packed in this order.
            parents: for the sequences whose new tokens are a speculative tree, each one's parent: an earlier node, or
                -1 for a root. Nodes are numbered from 0, and later steps may add more, until `keep` ends the tree.
            into: a `static_step` to fill and return, in place of a new step.

        Raises:
            CacheFull: there are too few free pages. Nothing has changed.
            ValueError: a graph of `into` would read a token that was never stored. Nothing has changed.
        """
        faults.raise_reported()  # a loop that replays a graph makes no other call
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must be a dict from sequences to numbers of tokens, got {describe(counts)}")
        counts = {sequence: checks.count("each of counts", count, 0) for sequence, count in counts.items()}
        new_nodes = {} if parents is None else checks.node_lists("parents", parents)
        if into is not None and (not isinstance(into, Step) or into._replays is None or into.cache is not self):
            raise ValueError(f"into must come from this cache's static_step(), got {describe(into)}")
        with self._queue.lock:
            self._begin("extend")
            grown = self._grown_trees(counts, new_nodes)
            shape, gaps, earlier = self._plan(counts, grown, into)
            for progress in earlier:
                progress.end()
            return self._grow(counts, grown, shape, gaps, into)

    def static_step(self, *, sequences: int, max_length: int, tokens: int | None = None, nodes: int = 0) -> Step:
        """A step whose tensors never move, to capture in a CUDA graph. `extend(..., into=step)` fills it.

        It starts with no sequence, so running it stores nothing. Rows that a fill leaves over are padding.

        Args:
            sequences: the most that it takes.
            max_length: the most tokens that one of them holds. With a window, `left` plus its new tokens is enough.
            tokens: the most new tokens, shared among the sequences in any way. By default each gains exactly one.
            nodes: the most that a sequence's tree has.
        """
        batch = checks.count("sequences", sequences, 1)
        width = -(-checks.count("max_length", max_length, 1) // self.page_size) + (self.window is not None)
        rows = batch if tokens is None else checks.count("tokens", tokens, 1)
        shape = Shape(batch, rows, width, tokens is None, checks.count("nodes", nodes, 0))
        with self._queue.lock, torch.inference_mode(False):
            self._begin("static_step")
            vectors = torch.zeros(sum(shape.vector_sizes), dtype=torch.int64, device=self.device)
            table, marks = vectors.new_zeros(batch, width), self._new_marks()
            step = Step(self, shape, vectors, table, marks, Progress(self._queue, marks, {}, None))
            step._replays = Replays(vectors[: sum(shape.vector_sizes[:3])], table, shape.tokens, self.layers)
            return self.extend({}, into=step)

    def _begin(self, name: str) -> None:
        if self._queue.is_capturing():
            raise RuntimeError(f"{name}() runs on the host, so call it outside the graph, and capture only attend()")
        self._queue.join()

    def _grown_trees(self, counts: dict[int, int], parents: dict[int, Tree]) -> dict[int, Tree]:
        """The whole tree of each sequence in `parents`, with its new nodes. No other may end in one."""
        if strays := parents.keys() - counts.keys():
            raise ValueError(f"parents names sequence {strays.pop()!r}, but counts does not")
        for sequence in counts:
            if sequence not in parents:
                self._allocator.without_tree(sequence)
        return {x: trees.grown(x, self._allocator[x].tree, nodes, counts[x]) for x, nodes in parents.items()}

    def _plan(
        self, counts: dict[int, int], grown: dict[int, Tree], into: Step | None
    ) -> tuple[Shape, list[Gap], set[Progress]]:
        """Makes the checks of `extend`. Gives the step's shape and gaps, and the earlier steps that it ends."""
        holdings = [self._allocator[sequence] for sequence in counts]
        growing = list(zip(holdings, counts.values(), strict=True))
        if any(holding.length + count > MAX_POSITION for holding, count in growing):
            raise ValueError(f"counts would take a sequence past the limit of {MAX_POSITION} tokens")
        earlier, gaps = refresh(holdings), []
        if any(progress.missing for progress in earlier):
            gaps = [Gap(x, *gap) for x, count in counts.items() if count for gap in self._allocator[x].gaps()]
        width = max(map(self._allocator.pages_after, holdings, counts.values()), default=0)
        nodes = max(map(len, grown.values()), default=0)
        shape = Shape(len(counts), sum(counts.values()), width, len(set(counts.values())) == 1, nodes)
        if into is not None and into._replays is not None:
            refuse_gaps(gaps, into._replays.captured)  # a replay cannot check
            _check_fit(shape, into._shape)
            shape = into._shape
            earlier.add(into._progress)
        self._allocator.check_room(growing)
        return shape, gaps, earlier

    def _sharing_pays(self, holdings: list[Holding]) -> bool:
        """Whether reading shared prefixes once saves a layer more than finding them costs."""
        width = self.head_dim + self.value_dim
        return shared_pages(holdings) * self.page_size * self.kv_heads * width * self.dtype.itemsize >= _LEAST_SAVED

    def _grow(
        self, counts: dict[int, int], grown: dict[int, Tree], shape: Shape, gaps: list[Gap], into: Step | None
    ) -> Step:
        """The part of `extend` that changes the cache."""
        lengths = {sequence: self._allocator[sequence].length for sequence in counts}
        marks, replays = (self._new_marks(), None) if into is None else (into._marks, into._replays)
        progress = Progress(self._queue, marks, counts, replays)
        try:
            self._allocator.extend(counts, progress, functools.partial(self._copy, self._pools), grown)
            extended = [(self._allocator[sequence], count) for sequence, count in counts.items()]
            packed = pack(extended, shape, self.page_size, progress.serial, self._queue)
            if into is None:
                step = Step(self, shape, packed.vectors, self._table(packed, shape, progress), marks, progress)
                step._shares = self._sharing_pays([holding for holding, _ in extended])
            else:
                step, step._progress = into, progress
                step._vectors.copy_(packed.vectors)
                packed.write_table(step._table)
                if self._queue.has_graphs:
                    self._poison(step._slots[: sum(counts.values())])
            progress.gaps, progress.is_open = gaps, True
        except BaseException:
            progress.end()
            self._allocator.repair(lengths)
            raise
        return step

    def _table(self, packed: Packed, shape: Shape, progress: Progress) -> Tensor:
        if not packed.tails:
            return packed.block
        table = self._tables.lend(shape, progress)
        packed.write_table(table)
        return table

    def _new_marks(self) -> "array[int]":
        return array("q", [0]) * (self.layers + 1)

    def _copy(self, pools: Sequence[Tensor], copies: Copies) -> None:
        """In every layer. The pools' second dim is their pages, or their slots."""
        sources, targets = self._queue.upload(array("q", [x for pair in copies for x in pair])).view(-1, 2).T
        for pool in pools:
            pool[:, targets] = pool[:, sources]

    def _poison(self, slots: Tensor) -> None:
        """Fills these slots with NaN in every layer, in case their replay is skipped and the host learns of it late."""
        for words in self._pools_as_words:
            words.index_fill_(1, slots, -1)  # with all its bits set, a float of any type is NaN

    def _scale(self, name: str, scale: Tensor | float | None) -> Tensor | None:
        """`(layers, kv_heads)`, float32."""
        if self.dtype != FP8:
            if scale is not None:
                raise ValueError(f"{name} is for pages of float8_e4m3fn, and must be None with {self.dtype}")
            return None
        if not (scale is None or arguments.is_number(scale) or (isinstance(scale, Tensor) and scale.dtype in DTYPES)):
            raise TypeError(f"{name} must be a number or a tensor of floats, got {describe(scale)}")
        x = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32, device=self.device).detach()
        full = self.layers, self.kv_heads
        if x.shape != full[: x.dim()]:
            raise ValueError(
                f"{name} must be a number, (layers,) or (layers, kv_heads), here {full}; got {describe(x)}"
            )
        if not (x.isfinite() & (x > 0)).all():
            raise ValueError(f"{name} must be positive and finite in float32, got values from {x.min()} to {x.max()}")
        return (x[:, None] if x.dim() == 1 else x).expand(full).clone(memory_format=torch.contiguous_format)


def _check_fit(needed: Shape, room: Shape) -> None:
    if room.even and needed.sequences and not (needed.even and needed.tokens == needed.sequences):
        raise ValueError("into takes exactly one token for each sequence; give static_step() `tokens` for others")
    for name, need, have in zip(("sequences", "tokens", "pages a sequence"), needed, room, strict=False):
        if need > have:
            raise ValueError(f"into has room for {have} {name}, but counts calls for {need}")
    if needed.nodes > room.nodes:
        raise ValueError(f"into has room for trees of {room.nodes} nodes, but parents calls for {needed.nodes}")


def _as_words(pool: Tensor) -> Tensor:
    """`(layers, slots, words)`, in the widest integers that a slot divides into, which are the quickest to fill."""
    slots = pool.flatten(3).flatten(1, 2)
    size = slots.shape[2] * slots.itemsize
    return slots.view(next(x for x in (torch.int64, torch.int32, torch.int16, torch.int8) if size % x.itemsize == 0))
