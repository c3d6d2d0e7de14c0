"""PagedCache: the pages' tensors, and the checks in front of their allocator."""

import operator
import weakref
from array import array
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attentile import arguments
from attentile.arguments import DTYPES, Window, describe
from attentile.kvcache.allocator import Allocator
from attentile.kvcache.step import Shape, Step, encode, upload
from attentile.problem import FP8, MAX_POSITION, UNBOUNDED


class PagedCache:
    """The keys and values of many sequences, in one pool of pages. Use it from one thread and one stream at a time.

    A sequence is an int. One that was freed, or belongs to another cache, raises ValueError.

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
        self.layers, self.kv_heads = _count("layers", layers, 1), _count("kv_heads", kv_heads, 1)
        self.pages, self.page_size = _count("pages", pages, 1), _count("page_size", page_size, 1)
        self.head_dim = _count("head_dim", head_dim, 1)
        self.value_dim = self.head_dim if value_dim is None else _count("value_dim", value_dim, 1)
        arguments.check_flag("latent", latent)
        if latent and self.value_dim > self.head_dim:
            raise ValueError(f"value_dim must be at most head_dim, {head_dim}, in a latent cache; got {value_dim}")
        if latent and v_scale is not None:
            raise ValueError("v_scale must be None in a latent cache, whose values are stored with k_scale")
        if dtype not in (*DTYPES, FP8):
            raise TypeError(f"dtype must be float16, bfloat16, float32, float64 or float8_e4m3fn, got {dtype!r}")
        self.latent, self.dtype, self.window = bool(latent), dtype, _rolling(window)

        with torch.inference_mode(False):  # or the cache could be written in inference mode alone
            self.device = torch.empty(0, device=device).device
            self.k_scale = self._scale("k_scale", k_scale)
            self.v_scale = self.k_scale if latent else self._scale("v_scale", v_scale)
            shape = self.layers, self.pages + 1, self.page_size, self.kv_heads
            self.k = torch.empty(*shape, self.head_dim, dtype=dtype, device=self.device)
            self._v = None if latent else self.k.new_empty(*shape, self.value_dim)
        self._allocator = Allocator(self.pages, self.page_size, None if self.window is None else self.window[0])
        # The step that may still write each sequence's newest tokens. Weak, or a cycle would keep the pool allocated.
        self._steps: weakref.WeakValueDictionary[int, Step] = weakref.WeakValueDictionary()

    @property
    def v(self) -> Tensor:
        return self.k[..., : self.value_dim] if self._v is None else self._v

    @property
    def free_pages(self) -> int:
        """Pages that no sequence holds. Remembered ones count: they are given up when needed."""
        return self._allocator.free_pages

    @property
    def unused_slots(self) -> int:
        """Slots of held pages that no token has reached yet."""
        return self._allocator.unused_slots

    def length(self, sequence: int) -> int:
        """Its tokens, evicted ones included."""
        return self._allocator[sequence].length

    def add(self, prompt: Sequence[int] | Tensor = ()) -> int:
        """A new sequence. It is empty, unless remembered pages hold the start of `prompt`; `length` then tells.

        The prompt's last token is never reused, since its logits are needed.
        """
        return self._allocator.add(_tokens("prompt", prompt))

    def remember(self, sequence: int, tokens: Sequence[int] | Tensor) -> None:
        """Offers the sequence's full pages to later calls of `add`, even after it is freed.

        Args:
            tokens: its token ids from the start. Every layer must have stored them; any past its length are ignored.
        """
        self._allocator.remember(sequence, _tokens("tokens", tokens))
        self._end_step(sequence)

    def fork(self, sequence: int) -> int:
        """A new sequence with the same tokens. The two share pages, and one that writes to a shared page copies it."""
        child = self._allocator.fork(sequence)
        self._end_step(sequence)
        return child

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens. With a window, the tokens of the latest step can always be taken back."""
        self._allocator.truncate(sequence, _count("length", length, 0))
        self._end_step(sequence)

    def free(self, sequence: int) -> None:
        self._allocator.free(sequence)
        self._end_step(sequence)

    def extend(self, counts: Mapping[int, int], *, into: Step | None = None) -> Step:
        """Makes room for new tokens, whose keys and values the step's `attend` then stores, layer by layer.

        Args:
            counts: how many tokens each sequence gains. Tensors are packed in this order.
            into: a `static_step` to fill and return, in place of a new step.

        Raises:
            CacheFull: there are too few free pages. Nothing has changed.
        """
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must be a dict from sequences to numbers of tokens, got {describe(counts)}")
        self._refuse_capture("extend")
        counts = {sequence: _count("each of counts", count, 0) for sequence, count in counts.items()}
        grown = [(self._allocator[sequence], count) for sequence, count in counts.items()]
        if any(holding.length + count > MAX_POSITION for holding, count in grown):
            raise ValueError(f"counts would take a sequence past the limit of {MAX_POSITION} tokens")
        width = max(map(self._allocator.pages_after, counts, counts.values()), default=0)
        shape = Shape(len(counts), sum(counts.values()), width, len(set(counts.values())) == 1)
        if into is not None:
            shape = self._fit(shape, into)

        self._copy(self._allocator.extend(counts))
        indices = upload(encode(grown, shape, self.page_size, self.pages), self.device)
        for sequence in counts if into is None else (*counts, *(x for x, step in self._steps.items() if step is into)):
            self._end_step(sequence)
        step = Step(self, shape, indices, static=False) if into is None else into
        if into is not None:
            into._refill(indices, width)
        self._steps.update(dict.fromkeys(counts, step))
        return step

    def static_step(self, *, sequences: int, max_length: int, tokens: int | None = None) -> Step:
        """A step whose tensors never move, to capture in a CUDA graph. `extend(..., into=step)` fills it.

        It starts with no sequence, so running it stores nothing. Rows that a fill leaves over are padding.

        Args:
            sequences: the most that it takes.
            max_length: the most tokens that one of them holds. With a window, `left` plus its new tokens is enough.
            tokens: the most new tokens, shared among the sequences in any way. By default each gains exactly one.
        """
        self._refuse_capture("static_step")
        batch = _count("sequences", sequences, 1)
        width = -(-_count("max_length", max_length, 1) // self.page_size) + (self.window is not None)
        shape = Shape(batch, batch if tokens is None else _count("tokens", tokens, 1), width, tokens is None)
        with torch.inference_mode(False):
            return Step(self, shape, upload(encode([], shape, self.page_size, self.pages), self.device), static=True)

    def _fit(self, needed: Shape, into: Step) -> Shape:
        """The static step's shape, no wider than needed."""
        if not isinstance(into, Step) or not into._static or into.cache is not self:
            raise ValueError(f"into must come from this cache's static_step(), got {describe(into)}")
        room = into._shape
        if room.even and needed.sequences and not (needed.even and needed.tokens == needed.sequences):
            raise ValueError("into takes exactly one token for each sequence; give static_step() `tokens` for others")
        for name, need, have in zip(("sequences", "tokens", "pages a sequence"), needed, room, strict=False):
            if need > have:
                raise ValueError(f"into has room for {have} {name}, but counts calls for {need}")
        return room._replace(width=needed.width)

    def _copy(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = upload(array("q", [page for pair in copies for page in pair]), self.device).view(-1, 2).T
            for pages in (self.k,) if self._v is None else (self.k, self._v):
                pages[:, targets] = pages[:, sources]

    def _end_step(self, sequence: int) -> None:
        if (step := self._steps.pop(sequence, None)) is not None:
            step._stale = True

    def _refuse_capture(self, name: str) -> None:
        if self.k.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{name}() runs on the host, so call it outside the graph, and capture only attend()")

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


def _count(name: str, value: int, least: int) -> int:
    if not arguments.is_integer(value):
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def _rolling(window: Window | None) -> tuple[int, int] | None:
    if window is None:
        return None
    left, right = arguments.reaches(window)
    if right != 0:
        raise ValueError(f"window must be (left, 0), since a cache holds no later tokens; got {window}")
    return None if left == UNBOUNDED else (left, 0)


def _tokens(name: str, tokens: Sequence[int] | Tensor) -> list[int]:
    try:
        return list(map(operator.index, tokens.tolist() if isinstance(tokens, Tensor) else tokens))
    except TypeError:
        raise TypeError(f"{name} must be a list or a 1-d tensor of token ids, got {describe(tokens)}") from None
