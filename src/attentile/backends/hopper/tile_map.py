"""Builds a mask function's TileMap, by the two kernels that its module has beside the main one."""

from torch import Tensor

from attentile.backends.hopper import hooks, source
from attentile.backends.hopper.parameters import ceil_div
from attentile.backends.hopper.specs import BackwardSpec, ForwardSpec
from attentile.jit import driver
from attentile.problem import Problem, Spans
from attentile.variants import graph

NO_MAP = (0,) * 7


class Kernels:
    def __init__(self, module: driver.Module) -> None:
        self.ranges = module.function("map_ranges", source.HELPER_THREADS)
        self.tiles = module.function("map_tiles", source.MAP_THREADS)


class TileMap:
    """The memory of one call's map. `fields` is its struct."""

    def __init__(self, problem: Problem, spec: ForwardSpec | BackwardSpec) -> None:
        assert spec.hooks is not None and spec.hooks.mask is not None
        varies = spec.hooks.mask.varies
        by_sequence = bool(varies & graph.BY_BATCH) or not problem.dense
        self._heads = problem.q.shape[2] if varies & graph.BY_HEAD else 1
        sides = [(problem.q.shape[1], problem.queries), (problem.key_rows, problem.keys)]
        (outer_rows, outer_spans), (inner_rows, inner_spans) = sides[::-1] if spec.keys_outer else sides
        sequences = problem.batch if by_sequence else 1
        self._outer = slots(outer_rows, outer_spans, sequences, spec.outer_rows)
        self._inner = slots(inner_rows, inner_spans, sequences, spec.inner_rows)
        row_words = ceil_div(inner_rows, 32 * spec.inner_rows)
        record = hooks.record_bytes(spec.hooks)
        sizes = [self._heads * x for x in (self._outer * record, self._inner * record, self._outer * row_words * 16)]
        self._memory: Tensor = problem.q.new_empty(sum(sizes) // problem.q.element_size())
        start = self._memory.data_ptr()
        self.fields = (
            start,
            start + sizes[0],
            start + sizes[0] + sizes[1],
            self._outer,
            self._inner,
            row_words,
            by_sequence,
        )

    def build(self, kernels: Kernels, stream: int, parameters: bytes) -> None:
        records = self._heads * (self._outer + self._inner)
        kernels.ranges.launch(ceil_div(32 * records, source.HELPER_THREADS), stream, parameters)
        kernels.tiles.launch(self._heads * self._outer, stream, parameters)


def slots(rows: int, spans: Spans, sequences: int, height: int) -> int:
    """How many slots of `height` rows one side takes, if each sequence starts a new one."""
    return sequences * ceil_div(rows, height) if spans.offsets is None else rows // height + sequences
