"""Plans a mask function's TileMap, which two kernels of the main one's module build."""

from attentile.core.plan import Arguments
from attentile.kernels.cuda import hooks, selection
from attentile.kernels.cuda.job import Grid, Job, Value, ceil_div
from attentile.kernels.cuda.spec import HELPER_THREADS, Spec
from attentile.variants import graph


class TileMap:
    """`value` is its struct, which is None if there is no mask function, or the kernel has no map."""

    def __init__(self, job: Job, spec: Spec) -> None:
        self._job, self._spec, call = job, spec, job.call
        self.value: Value = None
        if spec.hooks is None or spec.hooks.mask is None or not spec.mapped:
            return
        by_sequence = bool(spec.hooks.mask.varies & graph.BY_BATCH) or not call.dense or spec.hooks.selected
        self._heads = call.q.shape[2] if spec.hooks.masks_by_head else 1
        sides = [(call.q.shape[1], call.queries), (call.key_rows, call.keys)]
        (outer_rows, outer_spans), (inner_rows, inner_spans) = sides[::-1] if spec.keys_outer else sides
        sequences = call.batch if by_sequence else 1
        self._outer = outer_spans.slots(outer_rows, sequences, spec.outer_rows)
        self._inner = inner_spans.slots(inner_rows, sequences, spec.inner_rows)
        row_words, record = ceil_div(inner_rows, 32 * spec.inner_rows), hooks.record_bytes(spec.hooks)
        sizes = [self._heads * x for x in (self._outer * record, self._inner * record, self._outer * row_words * 16)]
        memory = job.buffer(f"tile map of {'keys' if spec.keys_outer else 'queries'}", "uint8", sum(sizes))
        self.value = {
            **{"outer": memory.address(), "inner": memory.address(sizes[0]), "words": memory.address(sum(sizes[:2]))},
            **{"outer_slots": self._outer, "inner_slots": self._inner},
            **{"row_words": row_words, "by_sequence": by_sequence},
            "chosen": selection.mark(job) if spec.hooks.selected else None,
        }

    def build(self, arguments: Arguments) -> None:
        if self.value is not None:
            records = self._heads * (self._outer + self._inner)  # a warp to each
            self._job.launch(self._spec, "map_ranges", arguments, Grid(ceil_div(32 * records, HELPER_THREADS)))
            self._job.launch(
                self._spec, "map_tiles", arguments, Grid(self._heads * self._outer, self._spec.map_threads)
            )
