"""Plans the kernels' launches, and fills the structs of cpp/problem.hpp."""

import itertools
import math
from array import array
from typing import Any, NamedTuple

from attentile.core.call import Call
from attentile.core.layout import Sequence, Span
from attentile.core.plan import Address, Draft, Launch, Operand, Plan, address
from attentile.core.structs import Writer
from attentile.kernels.cpu import lists, schedule, variant
from attentile.kernels.cpu.spec import BLOCK, Isa, Kind, Spec, declarations, decodes
from attentile.variants import Hooks

_FAR = 1 << 61


class Processor(NamedTuple):
    isa: Isa
    threads: int = 1
    intel: bool = False


class Survey(NamedTuple):
    """What a plan needs to know of the lengths."""

    rows: int  # query rows to a KV head, in the longest sequence
    few_rows: int  # likewise, among the sequences that decode
    prefills: bool  # whether any does not
    decoding: int  # how many do,
    blocks: int  # and their blocks of keys
    keys: int  # in the longest sequence
    unused_queries: bool = False  # whether any row belongs to no sequence
    unused_keys: bool = False


class Task(NamedTuple):
    """A launch's geometry."""

    work: int  # multiply-adds to a thread, roughly
    hooks: Hooks | None  # the functions whose Program the plan names "program"


def survey(call: Call, sequences: list[Sequence]) -> tuple[Survey, "array[int]"]:
    """The survey of these sequences, and their table."""
    table, group = array("q", itertools.chain.from_iterable(map(_words, sequences))), call.group
    queries, keys = [x.queries.length for x in sequences], [x.keys.length for x in sequences]
    few = [b for b, length in enumerate(queries) if length and decodes(length * group, keys[b])]
    few_rows, blocks = max([queries[b] for b in few], default=0) * group, sum([-(-keys[b] // BLOCK) for b in few])
    unused = sum(queries) < math.prod(call.q.shape[:2]), sum(keys) < math.prod(call.k.shape[:2])
    prefills = len(few) < len(queries) - queries.count(0)
    return Survey(max(queries) * group, few_rows, prefills, len(few), blocks, max(keys), *unused), table


def plan(call: Call, processor: Processor, lengths: Survey | None = None) -> Plan:
    """Of a forward or, if the call has `d_out`, a backward. A forward leaves the statistics of unused rows alone."""
    job = _Job(call, processor, lengths)
    return _forward(job) if call.d_out is None else _backward(job)


def _forward(job: "_Job") -> Plan:
    """Sequences with few query rows go to the decode kernel and the rest to the forward, each by its own length."""
    call, lengths = job.call, job.lengths
    out = job.output(call.into, call.result_type, *call.out_shape, fill=0.0 if lengths.unused_queries else None)
    lse = job.buffer("lse", "float32", *call.lse_shape, fill=-math.inf if lengths.unused_queries else None)
    stats = call.stats and _row_values(Operand("stats", call.stats))
    results = {"out": _tensor(out), "lse": _row_values(lse), "stats": stats, "sinks": address("sinks", call.sinks)}
    chunk = schedule.AMX_FORWARD_CHUNK if job.processor.isa.amx else schedule.FORWARD_CHUNK
    if job.lists:
        few = {"most_rows": job.lists.rows} if job.lists.few else {}
        job.launch("decode" if few else "forward", *job.chunks(chunk), results | few)
        return job.finish(out, lse)
    if lengths.prefills:
        job.launch("forward", *job.chunks(chunk), results)
    if lengths.few_rows:
        sizes = lengths.decoding, call.k.shape[2], lengths.few_rows, lengths.blocks, job.dims
        job.launch("decode", *schedule.decode(job.processor.threads, *sizes), results | {"most_rows": lengths.few_rows})
    return job.finish(out, lse)


def _backward(job: "_Job") -> Plan:
    call, unused = job.call, (job.lengths.unused_queries, job.lengths.unused_keys, job.lengths.unused_keys)
    assert call.out and call.d_out and call.stats
    dq, dk, dv = (
        job.buffer(f"d{name}", call.result_type, *getattr(call, name).shape, fill=0.0 if gaps else None)
        for name, gaps in zip("qkv", unused, strict=True)
    )
    buffers = [job.buffer(f"gradient.{i}", "float32", *x, fill=0.0) for i, x in enumerate(call.gradient_shapes)]

    def given(x: Operand) -> Any:
        return _tensor(x if x.array.dtype in (call.q.dtype, "float32") else job.copy(x, "float32"))

    def sums(x: Operand) -> Any:
        whole = x.array.dtype == "float32" or job.lists
        lower = x if whole else job.buffer(f"lower {x.name}", x.array.dtype, *x.array.shape)
        return {"result": _tensor(x), "lower_halves": lower.address()}

    d_lse = call.d_lse and Operand("d_lse", call.d_lse)
    members = {
        **{"out": given(Operand("out", call.out)), "d_out": given(Operand("d_out", call.d_out))},
        "stats": _row_values(job.contiguous(Operand("stats", call.stats), "float32")),
        "d_lse": d_lse and _row_values(d_lse if d_lse.array.dtype == "float32" else job.copy(d_lse, "float32")),
        **{"dq": _tensor(dq), "dk": sums(dk), "dv": sums(dv), "extents": (*call.q.shape[:2], *call.k.shape[:2])},
    }
    kind: Kind = "few_backward" if job.lists and job.lists.few else "backward"
    wide = job.processor.isa.amx and job.dims > 512
    job.launch(kind, *job.chunks(schedule.AMX_WIDE_CHUNK if wide else schedule.BACKWARD_CHUNK), members, buffers)
    return job.finish(dq, dk, dv, *buffers)


class _Job(Draft):
    def __init__(self, call: Call, processor: Processor, lengths: Survey | None) -> None:
        super().__init__()
        self.call, self.processor, self.dims = call, processor, call.q.shape[3] + call.v.shape[3]
        self._uniform = None
        if lengths is None:
            assert call.dense
            (batch, queries, _, _), keys = call.q.shape, call.k.shape[1]
            rows, shift = queries * call.group, keys - queries
            few = decodes(rows, keys)
            lengths = Survey(rows, rows * few, not few, batch, batch * -(-keys // BLOCK), keys)
            band = call.band.in_rows(shift, 0)
            self._uniform = Span(0, 0, queries), Span(0, 0, keys), *map(_near, band), shift, 0
        self.lengths = lengths
        self.lists = call.selection and lists.Lists(call, lengths.keys)

    def chunks(self, chunk: int) -> tuple[int, int]:
        """The workers of a kernel that cuts query rows, and the tiles to a task."""
        call, tile, (rows, *_) = self.call, self.processor.isa.tile, self.lengths
        if self.lists:
            return self.lists.chunks(self.processor.threads, tile, chunk)
        streams = call.batch * call.k.shape[2]
        workers = schedule.workers(self.processor.threads, streams, rows, self.lengths.keys, self.dims, tile)
        threads = None if call.d_out is not None and call.deterministic else workers
        return workers, schedule.chunk_tiles(threads, streams, rows, self.dims, tile, chunk)

    def launch(
        self, kind: Kind, workers: int, tiles: int, members: dict[str, Any], buffers: list[Operand] | None = None
    ) -> None:
        """`members` are those that the kernel's own struct adds to Problem. `buffers` take captured gradients."""
        call, structs = self.call, declarations(kind)
        writer = Writer(structs["ForwardCall" if kind == "forward" else "Call"])
        hooked = call.variant is not None or call.dropout_p != 0
        hooks, functions, lines = variant.write(self, call, writer, workers, buffers) if hooked else (None, None, 0)
        query_scale, score_scale = schedule.split_scale(call.scale)
        problem = {
            **{name: _tensor(Operand(name, getattr(call, name))) for name in "qkv"},
            **{"batch": call.batch, "kv_heads": call.k.shape[2], "group": call.group},
            **{"dim": call.q.shape[3], "value_dim": call.v.shape[3], "longest_keys": self.lengths.keys},
            **{"table": None if self._uniform else Address("sequences"), "uniform": self._uniform},
            **{"query_scale": query_scale, "score_scale": score_scale},
            "pages": call.page_table and writer.append(structs["Pages"], self._pages()),
            "selection": self.lists and writer.append(structs["Selection"], self.lists.struct(workers)),
            **{"variant": functions, "workers": workers, "chunk_tiles": tiles, "lines": lines, "stop": None},
        }
        fp8, listed = call.k.dtype != call.q.dtype, self.lists is not None
        spec = Spec(kind, call.q.dtype, self.processor.isa, hooked, fp8, self.processor.intel, listed)
        task = Task(self._work(hooked) * (1 if call.d_out is None else 3), hooks)
        self.launches.append(Launch(spec, "run", writer.finish(problem | members), task))

    def _work(self, hooked: bool) -> int:
        """A function may cost as much as a product of wide heads."""
        call, cost = self.call, max(self.dims, 512 if hooked else 64)
        rows = call.q.shape[0] * max(call.q.shape[1] * call.group, 8) * call.k.shape[2]
        keys = self.lists.keys if self.lists else min(self.lengths.keys, call.band.width + BLOCK)
        return rows * keys * cost // self.processor.threads

    def _pages(self) -> Any:
        tables = ((name, getattr(self.call, name)) for name in ("page_table", "k_scale", "v_scale"))
        return *self.call.k.shape[:2], *(x and _tensor(Operand(name, x)) for name, x in tables)


def _tensor(x: Operand) -> Any:
    """A Tensor, or with two axes, a Table."""
    return x.address(), *x.array.strides, x.array.itemsize


def _row_values(x: Operand) -> Any:
    return x.address(), *x.array.strides[:3]


def _words(x: Sequence) -> tuple[int, ...]:
    return *x.queries, *x.keys, _near(x.band.lower), _near(x.band.upper), x.query_origin, x.key_origin


def _near(offset: int) -> int:
    """A band's offset, clamped so that the kernels can add lengths to it."""
    return offset if -_FAR < offset < _FAR else _FAR if offset > 0 else -_FAR
