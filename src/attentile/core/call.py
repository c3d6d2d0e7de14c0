"""The one declaration of an attention call.

`Description` lists a call's fields once, for any kind of array. A framework's front fills it with tensors. `Call` is
the same fields with each tensor reduced to an `Array`, frozen and hashable, and all planning is a function of it.

A field that is left at its default asks for nothing. Any other value is a feature, which a back end must say that it
supports. The PyTorch operator's arguments derive from these fields too.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar, get_args

from attentile import variants
from attentile.core.array import FP8, Array
from attentile.core.band import OPEN, Band
from attentile.core.layout import MAX_POSITION, WHOLE, Names, Sequence, Span, Spans
from attentile.variants import Bound, Programs, Variant, reads


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


T = TypeVar("T", bound=_Shaped)
LOCAL = {"local": True}  # of a field that is set next to the back ends, and so never passes through an operator
_SELECTION = {"label": "a Selection"}


@dataclass(eq=False)
class Description(Generic[T]):
    """One attention call, already checked. Arrays may have any strides and any alignment.

    Results are contiguous: out is `(entries, rows, H, Dv)` and the LSE `(entries, H, rows)`, after q's first two sizes.
    """

    q: T  # (entries, rows, H, D)
    k: T  # (entries, rows, Hk, D)
    v: T  # (entries, rows, Hk, Dv)
    scale: float
    band: Band = OPEN
    queries: Spans = WHOLE
    keys: Spans = WHOLE
    deterministic: bool = False
    fp32_results: bool = False  # 16-bit inputs give fp32 output and gradients, for callers that go on summing them
    variant: Variant | None = None  # mask and score functions. Its arrays are on q's device, and none is empty.
    sinks: T | None = None  # (H,), contiguous, of `lse_type`
    dropout_p: float = 0.0
    seed: T | None = None  # of dropout: (1,), int64
    # (B, pages to a sequence). k and v are then (pages, page size, Hk, dim), and a sequence's keys fill its pages in
    # order: `keys` has lengths, perhaps positions, and no offsets or skips. There is no backward.
    page_table: T | None = None
    k_scale: T | None = None  # (B, Hk), float32: multiplies k if that is float8_e4m3fn
    v_scale: T | None = None
    q_scale: T | None = None  # q is float8_e4m3fn only with such k and v, without pages, and in a forward
    # The forward rounds 16-bit q, k and v to FP8.
    quantize: bool = field(default=False, metadata={"label": "precision='fp8'"})
    # (entries or 1, Hs, ceil(rows / query_block), K), int32 or int64, where Hs is 1, Hk or H. Row r of q's entry keeps
    # the key at position j only if j // key_block is in list r // query_block. Packed queries have a list each. These
    # are the caller's own values, in any order, with repeats and -1: front/lists.py prepares them, and finds bad ones.
    selection: T | None = field(default=None, metadata=_SELECTION)
    query_block: int = field(default=1, metadata=_SELECTION)
    key_block: int = field(default=1, metadata=_SELECTION)
    spare_multiprocessors: int = 0  # that a persistent GPU kernel leaves free, for transfers that run beside it
    names: str = ""  # the fields of a `Names` joined by slashes, if they are not the usual ones
    # (entries, H, rows, 2): each row's top and log-sum (see front/softmax_stats.py). A forward fills it if it is given.
    stats: T | None = None
    shared_prefixes: bool = False  # neighbouring sequences may begin with the same pages
    # v is k's first columns to the caller too, who will add dv to dk. So a backward may give their sum, and zeros.
    tied: bool = False

    # A backward has these and `stats`. Its `out` and `stats` may cover more keys than the call holds.
    out: T | None = field(default=None, metadata=LOCAL)
    d_out: T | None = field(default=None, metadata=LOCAL)
    d_lse: T | None = field(default=None, metadata=LOCAL)  # may be None all the same
    # (1,), float32. Terms of a captured array's gradient are rounded to multiples of it: see front/ordered_sums.py.
    quantum: T | None = field(default=None, metadata=LOCAL)

    # Sums that a caller keeps in fp32 over several calls: out, the LSE and its statistics, or dq, dk and dv. Each is a
    # range of the rows of a contiguous array, or None. A back end may add its results to them in place, and says so by
    # returning those very arrays.
    totals: tuple[T | None, ...] = field(default=(), metadata=LOCAL)
    # Contiguous, aligned and apart from the inputs. A forward may write its output there, and says so by returning it.
    into: T | None = field(default=None, metadata=LOCAL)
    # v is the first columns of k, in memory or by being `tied`. Only calls with pages or a Selection say so.
    latent: bool = field(default=False, metadata=LOCAL)
    same_spans: bool = field(default=False, metadata=LOCAL)  # queries and keys have the very same rows in use
    reads_proved: bool = field(default=False, metadata=LOCAL)  # the functions have no bad index or divisor
    probe: Programs | None = field(default=None, metadata=LOCAL)  # runs in their place: see variants/reads.py

    def type_of(self, x: T) -> str:
        raise NotImplementedError

    def strides_of(self, x: T) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def batch(self) -> int:
        offsets: T | None = self.queries.offsets
        return self.q.shape[0] if offsets is None else offsets.shape[0] - 1

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def key_rows(self) -> int:
        """The most keys that a sequence can have."""
        entries, rows, _, _ = self.k.shape
        return rows if self.page_table is None else rows * self.page_table.shape[1] if entries else 0

    @property
    def indexed(self) -> bool:
        """Whether arrays of indices say which rows are in use. Their values could be bad."""
        return not (self.queries.whole and self.keys.whole)

    @property
    def placed(self) -> bool:
        """Whether arrays say at which positions the sequences start."""
        return self.queries.positions is not None or self.keys.positions is not None

    @property
    def dense(self) -> bool:
        """Whether the shapes tell the host every length and position."""
        return not (self.indexed or self.placed)

    @property
    def index_names(self) -> Names:
        return Names(*self.names.split("/")) if self.names else Names()

    @property
    def lse_type(self) -> str:
        return "float64" if self.type_of(self.q) == "float64" else "float32"

    @property
    def result_type(self) -> str:
        own = self.type_of(self.q)
        return self.lse_type if self.fp32_results else "bfloat16" if own == FP8 else own

    @property
    def differentiable(self) -> bool:
        return self.page_table is None and self.type_of(self.q) != FP8

    @property
    def dropout_threshold(self) -> int:
        """An element is kept if its hash, as an unsigned 32-bit integer, is at least this."""
        return min(round(self.dropout_p * (1 << 32)), (1 << 32) - 1)

    @property
    def dropout_scale(self) -> float:
        """What a kept probability is multiplied by."""
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:3], self.v.shape[3]

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return self.q.shape[0], self.q.shape[2], self.q.shape[1]

    @property
    def captured(self) -> tuple[T, ...]:
        """The arrays that the functions read."""
        return () if self.variant is None else self.variant.tensors

    @property
    def programs(self) -> Programs:
        return self.probe or variants.compose("" if self.variant is None else self.variant.text)

    @property
    def changes_scores(self) -> bool:
        return self.programs.score is not None

    @property
    def gradient_shapes(self) -> list[tuple[int, ...]]:
        """Of the captured arrays whose gradients a backward computes."""
        return [] if self.variant is None else [self.captured[slot].shape for slot in self.variant.wanted]

    def arrays(self) -> dict[str, T]:
        """Each array, by the name that plans use for it."""
        found = {name: x for name, x in zip(ARRAY_FIELDS, arrays_of(self), strict=True) if x is not None}
        for side, spans in (("queries", self.queries), ("keys", self.keys)):
            if spans is not WHOLE:
                found |= {f"{side}.{name}": x for name, x in zip(spans._fields, spans, strict=True) if x is not None}
        for group, members in (("captured", self.captured), ("totals", self.totals)):
            if members:
                found |= {f"{group}.{place}": x for place, x in enumerate(members) if x is not None}
        return found

    def hooks(self, derivatives: bool = False) -> Bound:
        """The functions, narrowed as far as this call's sizes allow, and the numbers that they take."""
        assert self.variant is not None
        longest = max(self.batch, *self.q.shape[1:3], self.key_rows)
        farthest = max(longest, MAX_POSITION) if self.placed else longest
        layouts = tuple([(self.type_of(x), x.shape, self.strides_of(x)) for x in self.captured])
        double = self.lse_type == "float64"
        return variants.bind(self.variant, layouts, longest, farthest, derivatives, double, self.probe)

    def sequences(self) -> list[Sequence]:
        """Brings the layout to the host, which waits for the device. Raises ValueError on bad values."""
        names = self.index_names
        queries = self.queries.read(self.q.shape[0], self.q.shape[1], *names[:3])
        keys = self.read_keys(names)
        key_origins = [0] * len(keys) if self.keys.positions is None else self.keys.positions.tolist()
        if self.queries.positions is None:
            origins = [x + key.length - query.length for query, key, x in zip(queries, keys, key_origins, strict=True)]
        else:
            origins = self.queries.positions.tolist()
        sides = zip(queries, keys, origins, key_origins, strict=True)
        return [Sequence(query, key, self.band.in_rows(p, j), p, j) for query, key, p, j in sides]

    def read_keys(self, names: Names) -> list[Span]:
        if self.page_table is not None:
            return self.keys.read_paged(self.key_rows, names)
        return self.keys.read(self.k.shape[0], self.k.shape[1], *names[3:6])


ARRAY_FIELDS = tuple(x.name for x in dataclasses.fields(Description) if T in (x.type, *get_args(x.type)))
arrays_of = operator.attrgetter(*ARRAY_FIELDS)
# The features that every back end so far supports. A new field must not join them before each one honours it.
BASICS = frozenset(
    (
        *(f"{side}.{x}" for side in ("queries", "keys") for x in ("offsets", "skips", "lengths", "positions")),
        *("band", "variant", "sinks", "dropout_p", "seed", "page_table", "k_scale", "v_scale"),
        *("deterministic", "fp32_results", "stats", "out", "d_out", "d_lse", "probe"),
        *("shared_prefixes", "tied"),  # mere hints, as the rest are
        *("spare_multiprocessors", "names", "totals", "into", "latent", "same_spans", "reads_proved"),
    )
)
SELECTION = frozenset(("selection", "query_block", "key_block"))


@dataclass(eq=False)
class Call(Description[Array]):
    """All that decides a call's launches. It is frozen: `dataclasses.replace` gives a changed copy."""

    def __post_init__(self) -> None:
        # 0.0 equals -0.0, yet a function that divides by one tells them apart.
        self._values = (*vars(self).values(), repr(self.variant and self.variant.floats))
        self._hash = hash(self._values)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_hash" in self.__dict__:
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        self.__dict__[name] = value

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._values == other._values

    def type_of(self, x: Array) -> str:
        return x.dtype

    def strides_of(self, x: Array) -> tuple[int, ...]:
        return x.strides

    @property
    def empty(self) -> bool:
        """Whether no query can meet a key. Back ends never see such a call."""
        return 0 in self.q.shape[:3] or self.key_rows == 0 or self.batch == 0

    def unsupported(self, supported: Collection[str]) -> str | None:
        """Why a back end that supports these features must decline the call, or None."""
        missing = dict.fromkeys(label for name, label in self._features() if name not in supported)
        return f"it has no support for {' or '.join(missing)}" if missing else None

    def _features(self) -> Iterator[tuple[str, str]]:
        """The name of each, and what a user calls it."""
        for x in dataclasses.fields(self):
            value = getattr(self, x.name)
            if isinstance(value, Spans):
                yield from ((f"{x.name}.{name}",) * 2 for name, part in value._asdict().items() if part is not None)
            elif x.name not in ("q", "k", "v", "scale") and value != x.default:
                yield x.name, x.metadata.get("label", x.name)

    @functools.cached_property
    def probes(self) -> tuple[reads.Probe, ...]:
        """What must run to find the functions' bad indices and divisors. Nothing, if the sizes rule them out."""
        if self.variant is None or self.reads_proved:
            return ()
        (_, rows, heads, _), columns = self.q.shape, self.key_rows
        shift = columns - rows if self.dense or (self.same_spans and not self.placed) else None
        query_positions, key_positions = (-rows if shift is None else shift, columns - 1), (0, columns - 1)
        if self.placed:
            query_positions = key_positions = -MAX_POSITION, MAX_POSITION
        extent = reads.Extent(self.batch, heads, rows, columns, query_positions, key_positions, self.band, shift)
        shapes = tuple([x.shape for x in self.captured])
        return reads.probes(self.programs, self.variant.integers, self.variant.floats, shapes, extent)
