"""A call with its tensors, and the way from there to the `Call` that plans are made for."""

import dataclasses
import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attentile.core import array
from attentile.core.array import Array
from attentile.core.call import ARRAY_FIELDS, Call, Description, arrays_of
from attentile.core.layout import WHOLE, Names, Span, Spans

FP8 = torch.float8_e4m3fn
TYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in array.ITEM_BYTES}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}

Gradients = tuple[Tensor, ...]  # of q, k and v, then of the variant's wanted tensors

_COMPOUND = ("queries", "keys", "variant", "totals", "latent", "same_spans")
_SETTINGS = tuple(x.name for x in dataclasses.fields(Description) if x.name not in (*ARRAY_FIELDS, *_COMPOUND))
_settings_of = operator.attrgetter(*_SETTINGS)


@dataclass(eq=False)
class Problem(Description[Tensor]):
    """The checks fill it in step by step."""

    def type_of(self, x: Tensor) -> str:
        return TYPE_NAMES[x.dtype]

    def strides_of(self, x: Tensor) -> tuple[int, ...]:
        return x.stride()

    @property
    def lse_dtype(self) -> torch.dtype:
        return TYPES[self.lse_type]

    @property
    def result_dtype(self) -> torch.dtype:
        return TYPES[self.result_type]

    def describe(self) -> Call:
        """The tensors must be real ones. An equal problem that was described lately gives the same object."""
        queries, keys, variant, k, v = self.queries, self.keys, self.variant, self.k, self.v
        gathered = self.page_table is not None or self.selection is not None
        return _call(
            _layouts(arrays_of(self)),
            _settings_of(self),
            None if queries is WHOLE else _layouts(queries),
            None if keys is WHOLE else _layouts(keys),
            variant and (variant._replace(tensors=_layouts(variant.tensors)), repr(variant.floats)),  # 0.0 == -0.0
            self.totals and _layouts(self.totals),
            gathered and (self.tied or (k.data_ptr() == v.data_ptr() and k.stride() == v.stride())),
            all(map(operator.is_, queries, keys)) and self.q.shape[1] == self.key_rows,
        )

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """Uninitialised output and LSE."""
        out = self.q.new_empty(self.out_shape, dtype=self.result_dtype) if self.into is None else self.into
        return out, self.q.new_empty(self.lse_shape, dtype=self.lse_dtype)

    def new_stats(self) -> Tensor:
        return self.q.new_empty(*self.lse_shape, 2, dtype=self.lse_dtype)

    def new_gradients(self) -> Gradients:
        """Uninitialised dq, dk and dv."""
        return tuple(x.new_empty(x.shape, dtype=self.result_dtype) for x in (self.q, self.k, self.v))

    def new_buffers(self) -> tuple[Tensor, ...]:
        """Zeroed gradients for the variant's wanted tensors."""
        return tuple(self.q.new_zeros(shape, dtype=self.lse_dtype) for shape in self.gradient_shapes)

    def read_keys(self, names: Names) -> list[Span]:
        """Also checks the numbers of the pages that are in use."""
        spans, table, (pool, size, _, _) = super().read_keys(names), self.page_table, self.k.shape
        if table is not None and (bad := _first_bad_page(table, [-(-x.length // size) for x in spans], pool)):
            raise ValueError(
                f"{names.page_table}[{bad[0]}, {bad[1]}] is {int(table[bad])}, but must be from 0 to {pool - 1}"
            )
        return spans


def array_of(x: Tensor) -> Array:
    return _arrays(_layouts((x,)))[0]  # type: ignore[no-any-return]


def _layouts(tensors: Any) -> tuple[Any, ...]:
    """Quicker to make than Arrays."""
    return tuple([x if x is None else (x.dtype, x.shape, x.stride(), x.data_ptr() & 15) for x in tensors])


def _arrays(layouts: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([x and Array(TYPE_NAMES[x[0]], tuple(x[1]), x[2], not x[3]) for x in layouts])


@functools.lru_cache(maxsize=4096)
def _call(tensors: Any, settings: Any, queries: Any, keys: Any, variant: Any, totals: Any, *aliases: bool) -> Call:
    sides = (WHOLE if x is None else Spans(*_arrays(x)) for x in (queries, keys))
    variant = variant and variant[0]._replace(tensors=_arrays(variant[0].tensors))
    values: Any = (*_arrays(tensors), *settings, *sides, variant, _arrays(totals), *aliases)
    return Call(**dict(zip((*ARRAY_FIELDS, *_SETTINGS, *_COMPOUND), values, strict=True)))


def _first_bad_page(table: Tensor, counts: list[int], pool: int) -> tuple[int, int] | None:
    """The place of a number outside the pool, among each row's first `counts` entries."""
    width = max(counts, default=0)
    if width == 0:
        return None
    if width * len(counts) <= max(4 * sum(counts), 1 << 14):  # a look at the whole rectangle is quick, and often enough
        low, high = torch.aminmax(table[:, :width])
        if low.item() >= 0 and high.item() < pool:
            return None
    used = torch.tensor(counts, device=table.device)
    rows = torch.repeat_interleave(used)
    columns = torch.arange(len(rows), device=table.device) - (used.cumsum(0) - used)[rows]
    pages = table[rows, columns]
    bad = ((pages < 0) | (pages >= pool)).nonzero()
    return (int(rows[bad[0]]), int(columns[bad[0]])) if len(bad) else None
