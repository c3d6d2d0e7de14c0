"""What Hopper's planners add to a Job: the descriptors by which TMA reads the operands."""

from typing import NamedTuple

from attentile.core.array import FP8, Array
from attentile.core.call import Call
from attentile.core.layout import Spans
from attentile.core.plan import Descriptor, Operand
from attentile.kernels.cuda import hooks, job, selection
from attentile.kernels.cuda.job import Value, byte_strides
from attentile.kernels.hopper.specs import RAGGED_ROWS, SHARED_BYTES, Spec, streams_bias
from attentile.variants import graph


class Gpu(NamedTuple):
    multiprocessors: int


class Job(job.Job):
    def __init__(self, call: Call, gpu: Gpu) -> None:
        super().__init__(call, gpu.multiprocessors)
        self.gpu, self.bf16, self.fp8 = gpu, call.q.dtype != "float16", call.quantize or call.q.dtype == FP8
        if call.selection is not None and selection.fills_tiles(call):
            self.hooks = hooks.with_selection(self.hooks, call.selection.shape[1] > 1)

    def residency(self, spec: Spec) -> tuple[int, int]:
        """How many thread blocks the card holds, and the shared memory to launch each with.

        Blocks that share multiprocessors would spread over those that are to stay free too.
        """
        if self.call.spare_multiprocessors:
            return self.multiprocessors, SHARED_BYTES
        return self.multiprocessors * spec.blocks, spec.shared_bytes

    def needs_no_map(self) -> bool:
        """Whether a mask covers one tile at most, where two more launches could skip nothing."""
        call, masked = self.call, self.hooks is not None and self.hooks.mask is not None
        return (
            masked and call.selection is None and call.page_table is None and max(call.q.shape[1], call.key_rows) <= 128
        )

    def source(self, x: Operand, spans: Spans, box_rows: int, box_heads: int = 1) -> Value:
        """For TMA, which copies `box_rows` rows of each of `box_heads` heads at a time."""
        if not byte_strides(x.array) or not (spans.whole or ragged(x.array)):
            x = self.copy(x)
        entries, rows, heads, dim = *x.array.shape[:3], x.array.shape[3] * x.array.itemsize // 2  # FP8 goes in pairs
        entry_stride, row_stride, head_stride = byte_strides(x.array)
        if spans.whole:
            pitch, sizes, steps = 0, (dim, rows, heads, entries, 1), (row_stride, head_stride, entry_stride, 16)
        else:
            # TMA clips at the end of an axis, and a sequence may end anywhere. So the row axis is given RAGGED_ROWS
            # rows, and a sequence is read from its far end. The fourth axis moves forward by the row where the sequence
            # ends, and the fifth, at index RAGGED_ROWS, moves back by RAGGED_ROWS rows: addresses wrap at 2^64.
            pitch, row_stride = ragged(x.array)
            sizes = (dim, RAGGED_ROWS, heads, (1 << 31) - 1, (1 << 31) - 1)
            steps = (row_stride, head_stride, row_stride, (1 << 64) // RAGGED_ROWS - row_stride)
        return {"map": Descriptor(x.name, sizes, steps, (64, box_rows, box_heads, 1, 1)), "pitch": pitch}

    def dense_bias(self) -> tuple[int | None, Operand | None]:
        """A load that can be streamed by TMA: its place in `hooks.loads`, and its array as (B, Lq, H, Lk)."""
        call = self.call
        if self.hooks is None or self.hooks.selected or call.indexed or not streams_bias(self.d, self.dv):
            return None, None
        shape = (*call.q.shape[:3], call.k.shape[1])
        for place in hooks.streamable(self.hooks):
            load = self.hooks.loads[place]
            x = call.captured[load.slot]
            leading = dict(zip(load.index[:-2], zip(x.shape, x.strides, strict=True), strict=False))
            (batch, batch_stride), (heads, head_stride) = (leading.get(axis, (1, 0)) for axis in (graph.B, graph.H))
            strides = (batch_stride * (batch > 1), x.strides[-2], head_stride * (heads > 1), 1)
            covers = batch in (1, shape[0]) and heads in (1, shape[2])
            covers &= x.shape[-2] >= shape[1] and x.shape[-1] >= shape[3]
            if covers and x.strides[-1] == 1 and x.aligned and not any(step % 8 for step in strides[:3]):
                return place, Operand(f"captured.{load.slot}", Array(x.dtype, shape, strides))
        return None, None


def readable_in_place(pages: Array) -> bool:
    """Whether both kernels can read these pages where they lie. A whole cache is too much to copy."""
    return bool(pages.shape[3] * pages.itemsize % 16 == 0 and byte_strides(pages) and ragged(pages))


def ragged(x: Array) -> tuple[int, ...]:
    """The rows from one entry to the next and the bytes from one row to the next, if all rows lie on one such axis."""
    (entries, rows, _, _), steps = x.shape, byte_strides(x)
    step = steps[1 if rows > 1 else 0]
    if step == 0:
        return ()
    pitch, remainder = divmod(steps[0], step) if entries > 1 else (1, 0)
    return () if pitch == 0 or remainder or entries * pitch + rows >= 1 << 31 or step >= 1 << 34 else (pitch, step)
