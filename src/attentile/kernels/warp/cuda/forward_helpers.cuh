// The kernels that follow the forward's main one.
#pragma once
#include "forward_parameters.cuh"

// Joins the cuts of a row of one head. A warp takes 32 of its columns, with eight lanes to a cut.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) merge(const __grid_constant__ Parameters p) {
  if constexpr (!FEW) return;
  constexpr int STRIPES = ceil_div(DV, 32);
  const u32 number = blockIdx.x * (HELPER_THREADS / 32) + threadIdx.x / 32;
  Tile tile;
  if (!p.rows.find(tile, number / STRIPES, p.layout.queries, p.layout.batch, 1)) return;
  const Span span = p.layout.queries.used(tile.sequence);
  if (tile.row < span.length) merge_cuts<8>(p, span, tile.row, tile.head, number % STRIPES * 32, p.cuts.most);
}

// Comes last, if the call has index tensors.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) check(const __grid_constant__ Parameters p) {
  check_results(p.layout, p.table, p.report, gridDim.x, p.results);
}
