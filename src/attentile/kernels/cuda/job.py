"""What the planners share: a call's operands, and the values of the structs that several kernels take.

A struct's value is a dict of its members, or a tuple of them in order. See core/structs.py.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

from attentile.core import structs
from attentile.core.array import Array
from attentile.core.call import Call
from attentile.core.layout import Spans
from attentile.core.plan import Address, Arguments, Draft, Launch, Operand, Size, Stretch, address
from attentile.kernels.cuda import source
from attentile.kernels.cuda.spec import HELPER_THREADS, MAX_ROWS, Spec
from attentile.variants import Hooks, graph

Value = Any

_SMALLEST_SCALE = 2.0**-126  # the least normal float32


class Grid(NamedTuple):
    blocks: int
    threads: int = HELPER_THREADS
    shared_bytes: int = 0
    early: bool = False  # whether it may start before the last kernel ends


class Job(Draft):
    """A plan in the making. Rows move 16 bytes at a time, so other head dims are filled up with zeros."""

    def __init__(self, call: Call, multiprocessors: int) -> None:
        super().__init__()
        self.given, self.multiprocessors = call, max(multiprocessors - call.spare_multiprocessors, 2)
        self.q, self.k, self.v = (self._filled_up(Operand(name, getattr(call, name))) for name in "qkv")
        self.padded = self.q.array != call.q or self.v.array != call.v
        self.call = dataclasses.replace(call, q=self.q.array, k=self.k.array, v=self.v.array) if self.padded else call
        self.d, self.dv = self.q.array.shape[3], self.v.array.shape[3]
        bound = call.variant and call.hooks(derivatives=call.d_out is not None)
        self.hooks: Hooks | None = bound.hooks if bound else None
        if self.hooks and call.quantum:
            self.hooks = dataclasses.replace(self.hooks, quantised=True)
        self._numbers = bound.numbers if bound else ()

    def _filled_up(self, x: Operand) -> Operand:
        width, multiple = x.array.shape[3], 16 // x.array.itemsize
        return self.copy(x, width=width + -width % multiple) if width % multiple else x

    def scratch(self, *words: int) -> list[Value]:
        """Addresses of this many floats each, in one buffer. Each starts a cache line."""
        *starts, end = itertools.accumulate((ceil_div(count, 32) * 128 for count in words), initial=0)
        scratch = self.buffer("scratch", "uint8", end) if end else None
        return [scratch and scratch.address(x) for x in starts]

    def pack(self, spec: Spec, value: Value, name: str = "Parameters") -> Arguments:
        return structs.pack(source.declarations(spec)[name], value)

    def launch(self, spec: Spec, function: str, arguments: Arguments, grid: Grid) -> None:
        self.launches.append(Launch(spec, function, arguments, grid))

    def check_indices(self, spec: Spec, arguments: Arguments, early: bool) -> None:
        """Launches the kernel that looks for bad index values: a thread to a sequence, or a warp to 512 pages."""
        table = self.call.page_table
        threads = self.call.batch * (1 if table is None else 32 * ceil_div(table.shape[1], 512))
        self.launch(spec, "check", arguments, Grid(min(ceil_div(threads, HELPER_THREADS), 512), early=early))

    def scaled_queries(self) -> tuple[Operand, float]:
        """q, and the scale that a forward takes with it: positive and in base 2, unless there is a score function."""
        q, scale = self.q, self.call.scale
        if self.call.changes_scores:
            return q, scale
        if scale < _SMALLEST_SCALE:
            # The kernel takes the maximum before it scales, and masks with -inf. Moving the sign into q is exact.
            q, scale = self.copy(q, factor=folded(self.call)), unit(self.call)
        return q, scale * math.log2(math.e)

    def stretch(self, lengths: range, k: Value, v: Value) -> Stretch | None:
        """Lets a kernel that divides its work on the device serve these lengths of the keys, if it can.

        `k` and `v` are values of `strided`, whose strides become holes. The keys' rows must then be `Size(0, ...)`.
        """
        call = self.call
        entries, _, kv_heads, _ = call.k.shape
        # Functions compute in as few bits as the lengths allow, so those with an index or an integer need a new plan.
        fixed = any(x.type != graph.FLOAT or x.op == "load" for x in graph.ordered(x for x in call.programs if x))
        fixed = fixed or any(x is not None for x in (call.page_table, call.queries.offsets, call.keys.offsets))
        if fixed or self.readable(self.k).name != "k" or self.readable(self.v).name != "v":
            return None
        for first, x in ((1, k), (4, v)):
            x["strides"] = [Size(first + axis, stride) for axis, stride in enumerate(x["strides"])]
        most = min(lengths.stop, MAX_ROWS, (1 << 31) // (entries * kv_heads))
        return Stretch(range(lengths.start, most), entries > 1, kv_heads > 1, 16 // call.k.itemsize)

    def new_results(self) -> list[Operand | None]:
        call = self.call
        out = self.output(call.into, call.result_type, *call.out_shape)
        return [out, self.buffer("lse", "float32", *call.lse_shape), call.stats and Operand("stats", call.stats)]

    @staticmethod
    def results(out: Operand, lse: Operand, stats: Operand | None) -> Value:
        return {"out": target(out), "lse": lse.address(), "stats": stats and stats.address()}

    def common(self, key_rows: Value = None) -> dict[str, Value]:
        """The members that the forward, the backward and decoding all have."""
        call = self.call
        layout = {
            "queries": side("queries", call.queries, call.q.shape[1]),
            "keys": side("keys", call.keys, key_rows or call.key_rows),
            **{"lower": call.band.lower, "upper": call.band.upper},
            **{"batch": call.batch, "heads": call.q.shape[2], "group": call.group},
        }
        dropout = {"seed": Address("seed"), "threshold": call.dropout_threshold, "scale": call.dropout_scale}
        captured = [Address(f"captured.{slot}") for slot in range(len(call.captured))]
        gradients = [Address(f"gradient.{x.buffer}") for x in self.hooks.gradients] if self.hooks else []
        gradients += [Address("quantum")] if call.quantum else []
        return {
            "layout": layout,
            "report": REPORT if call.indexed else None,
            "dropout": dropout if call.dropout_p else None,
            "hooks": (*captured, *gradients, *self._numbers),
        }

    def page_table(self) -> Value:
        table = self.call.page_table
        pages, slots = (1, 1) if table is None else self.call.k.shape[:2]
        row_stride = table and table.strides[0] * table.itemsize
        return {"numbers": _index("page_table", table), "row_stride": row_stride, "pages": pages, "slots": slots}

    def scales(self, name: str) -> Value:
        x: Array | None = getattr(self.call, name)
        return x and {"data": address(name, x), "strides": x.strides}

    def readable(self, x: Operand) -> Operand:
        """`x`, or a copy if it cannot be read 16 bytes at a time."""
        return x if byte_strides(x.array) else self.copy(x)

    def strided(self, x: Operand) -> Value:
        x = self.readable(x)
        return {"data": x.address(), "strides": [step // 16 for step in byte_strides(x.array)]}


REPORT = {"mailbox": Address("mailbox"), "code": Address("code")}


def unit(call: Call) -> float:
    """What multiplies the tops in the softmax's statistics."""
    return 1.0 if call.changes_scores or abs(call.scale) < _SMALLEST_SCALE else abs(call.scale)


def folded(call: Call) -> float:
    """The rest of the scale, which the tops already include: its sign, or all of one that is too small."""
    return call.scale / unit(call)


def exponent_terms(call: Call) -> dict[str, float]:
    """For a backward that makes a weight's exponent as (product * folded - top) * exponent_scale, less the log-sum."""
    return {"scale": call.scale, "folded": folded(call), "exponent_scale": unit(call) * math.log2(math.e)}


def too_large(call: Call) -> str | None:
    """Why rows cannot be counted in 32 bits, or None."""
    (entries, rows, heads, _), (key_entries, _, kv_heads, _), key_rows = call.q.shape, call.k.shape, call.key_rows
    if call.page_table is not None:
        key_entries = call.batch if call.quantize else 1
    if rows >= MAX_ROWS or key_rows >= MAX_ROWS:
        return f"it needs lengths below 2^29, and got {rows} and {key_rows}"
    if entries * rows * heads >= 1 << 31 or key_entries * key_rows * kv_heads >= 1 << 31:
        return "it needs batch * length * heads below 2^31"
    return None


def mean_lengths(call: Call) -> tuple[int, int]:
    """Of the queries and the keys. Only the device knows each sequence's own."""
    keys = call.key_rows if call.page_table else call.k.shape[0] * call.k.shape[1] // call.batch
    return call.q.shape[0] * call.q.shape[1] // call.batch, keys


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def side(name: str, spans: Spans, rows: Value) -> Value:
    return {field: _index(f"{name}.{field}", x) for field, x in spans._asdict().items()} | {"rows": rows}


def target(x: Operand) -> Value:
    """`x` is a range of the rows of a contiguous array."""
    _, _, heads, dim = x.array.shape
    rows = x.array.strides[0] // (heads * dim)
    return {"data": x.address(), "rows": rows, "heads": heads, "dim": dim, "item_bytes": x.array.itemsize}


def _index(name: str, x: Array | None) -> Value:
    """Along the last axis."""
    if x is None:
        return None
    stride = x.strides[-1] * x.itemsize if x.shape[-1] > 1 else 0
    return {"data": Address(name), "stride": stride, "item_bytes": x.itemsize}


def byte_strides(x: Array) -> list[int]:
    """Of entries, rows and heads, or none unless it can be read 16 bytes at a time. A lone index needs no stride."""
    steps = [x.itemsize * x.strides[axis] if x.shape[axis] > 1 else 16 for axis in range(3)]
    return steps if x.strides[3] == 1 and x.aligned and not any(step % 16 for step in steps) else []
