"""Launches the kernels that make the FP8 forward's operands, and those that give the backward the same values."""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attentile.backends.hopper import parameters, source, specs, tile_map
from attentile.jit import driver
from attentile.problem import FP8, Problem, Spans


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor  # (slots, Dv, Hk, keys to a slot)
    row_scales: Tensor | None  # of q, like the LSE
    block_scales: Tensor  # (Hk, slots, 2): of k, and of v


class _Kernels:
    def __init__(self, spec: specs.QuantizeSpec, device: driver.Device) -> None:
        module = driver.Module(source.binary(spec))
        self.rows = module.function("quantize_rows", 4 * spec.bn)
        self.values = module.function("quantize_values", 4 * spec.bn)


_load = functools.cache(_Kernels)
_spec = functools.cache(specs.quantize_spec)


class _Quantizer:
    def __init__(self, problem: Problem, device: driver.Device, stream: int) -> None:
        self._problem, self._stream, self._ahead = problem, stream, device.multiprocessors
        self.spec = _spec(problem.q.dtype != torch.float16, problem.q.shape[3], problem.v.shape[3])
        self._kernels = _load(self.spec, device)

    def slots(self, rows: int, spans: Spans) -> int:
        return tile_map.slots(rows, spans, self._problem.batch, self.spec.bn)

    def queries(self, to: Tensor, scales: Tensor | None = None) -> Tensor:
        return self._launch(self._kernels.rows, self._problem.q, to, scales, of_queries=True)

    def keys(self, to: Tensor, scales: Tensor | None = None) -> Tensor:
        return self._launch(self._kernels.rows, self._problem.k, to, scales)

    def values(self, to: Tensor, scales: Tensor | None = None) -> Tensor:
        return self._launch(self._kernels.values, self._problem.v, to, scales)

    def _launch(
        self, kernel: driver.Function, x: Tensor, to: Tensor, scales: Tensor | None, of_queries: bool = False
    ) -> Tensor:
        problem = self._problem
        spans, rows = (problem.queries, x.shape[1]) if of_queries else (problem.keys, problem.key_rows)
        slots, heads = self.slots(rows, spans), x.shape[2]
        x, x_rows = parameters.strided(x)
        packed = parameters.QUANTIZE.pack(
            *x_rows,
            *parameters.side(spans, rows),
            b"" if of_queries else parameters.page_table(problem),
            *(to.data_ptr(), rows, heads, to.shape[3], to.element_size()),
            parameters.pointer(scales),
            *parameters.scales(problem.q_scale),
            *parameters.scales(problem.k_scale),
            *parameters.scales(problem.v_scale),
            *(problem.batch, slots, x.shape[3], x.element_size(), of_queries, self._ahead),
        )
        kernel.launch(slots * heads, self._stream, packed)
        return to


def operands(problem: Problem, device: driver.Device, stream: int) -> Operands:
    """Keys come out of their pages. Inputs that are e4m3 already keep their values, and only V is copied."""
    quantizer, q, k, kv_heads = _Quantizer(problem, device, stream), problem.q, problem.k, problem.k.shape[2]
    spec, slots = quantizer.spec, quantizer.slots(problem.key_rows, problem.keys)
    row_scales, block_scales = None, q.new_empty(kv_heads, slots, 2, dtype=torch.float32)
    if problem.quantize:
        entries, rows, heads, _ = q.shape
        key_entries = len(k) if problem.page_table is None else problem.batch
        row_scales = block_scales.new_empty(entries, heads, rows)
        q = quantizer.queries(q.new_empty(entries, rows, heads, spec.d, dtype=FP8), row_scales)
        k = quantizer.keys(k.new_empty(key_entries, problem.key_rows, kv_heads, spec.d, dtype=FP8), block_scales)
    v = quantizer.values(k.new_empty(kv_heads, slots, spec.dv, spec.bn), block_scales)
    return Operands(q, k, v.permute(1, 2, 0, 3), row_scales, block_scales)


def rounded(problem: Problem) -> Problem:
    """The 16-bit problem that the FP8 forward solved. With the original q and k, weights would not fit its LSE."""
    with driver.Current(problem.q.get_device()) as (device, stream):
        quantizer = _Quantizer(problem, device, stream)
        q, k, v = (x.new_empty(x.shape) for x in (problem.q, problem.k, problem.v))
        return dataclasses.replace(
            problem, q=quantizer.queries(q), k=quantizer.keys(k), v=quantizer.values(v), quantize=False
        )
