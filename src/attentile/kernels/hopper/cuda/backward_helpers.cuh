// The kernels before and after the backward's main one.
#pragma once
#include "backward_parameters.cuh"
#include "delta.cuh"
#include "parts.cuh"

// A warp tile of the sum of dQ, found from its place among all.
struct WarpTile {
  int head, number;
  int row;    // its first in `span`
  Span span;  // the queries of its sequence
  bool used, crowded;

  DEV WarpTile(const Parameters& p, u32 item) : head(item % p.layout.heads), number(item / p.layout.heads) {
    if (!(used = number < p.dq_sum.warp_tiles)) return;
    Tile tile;
    tile.sequence = p.layout.queries.sequence_of(number, 16, p.layout.batch), tile.row = 0;
    tile.describe(p.layout);
    if (TILE_MAP) tile.inner_index = p.map.inner_index(p.layout, tile.sequence, head);
    row = 16 * (number - p.layout.queries.first_slot(tile.sequence, 16)), span = tile.inner;
    used = 0 <= row && row < span.length;
    crowded = used && p.dq_sum.is_crowd(tiles_that_meet(p, tile, row / BM));
  }

  DEV float4* own_vectors(const DqSum& sum) const { return sum.at(sum.index(head, number)) + lane(); }
};

// Computes delta, and clears the scratch and the sums of crowded blocks.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) prepare(const __grid_constant__ Parameters p) {
  const u64 thread = (u64)blockIdx.x * HELPER_THREADS + threadIdx.x;
  const u32 heads = p.layout.heads;
  compute_delta(p, thread);
  NO_UNROLL for (u64 i = thread; i < p.scratch_vectors; i += (u64)gridDim.x * HELPER_THREADS) p.scratch[i] = {};
  if (p.dq_sum.crowd == 0) return;
  NO_UNROLL for (u32 i = thread / 32; i < heads * p.dq_sum.warp_tiles; i += gridDim.x * (HELPER_THREADS / 32)) {
    const WarpTile warp_tile(p, i);
    if (!warp_tile.used || !warp_tile.crowded) continue;
    NO_UNROLL for (int j = 0; j < p.dq_sum.fragments; j++) warp_tile.own_vectors(p.dq_sum)[32 * j] = {};
  }
}

// Converts the sums that had no tickets, and zeroes the dQ of the blocks that no tile met. A warp to a warp tile.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) finish(const __grid_constant__ Parameters p) {
  const WarpTile warp_tile(p, blockIdx.x * (HELPER_THREADS / 32) + threadIdx.x / 32);
  const auto [head, number, row, span, used, crowded] = warp_tile;
  if (!used) return;
  if (CLEARED || crowded) {
    const float4* const sum = warp_tile.own_vectors(p.dq_sum);
    float4 dq[D / 8];
    UNROLL for (int j = 0; j < D / 8; j++) dq[j] = j < p.dq_sum.fragments ? __ldcs(sum + 32 * j) : float4{};
    UNROLL for (int r = 0; r < 2; r++) {
      write_gradient(p.dq, p.adds_dq, (float (&)[D / 2]) dq, r, p.scale, span, row + 8 * r + lane() / 4, head);
    }
  } else if (!(ADDS && p.adds_dq) && p.dq_sum.semaphores[p.dq_sum.index(head, number - row % BM / 16)] == 0) {
    if (lane() < 16 && row + lane() < span.length) p.dq.clear_row(span, row + lane(), head);
  }
}

// Comes before `sum_parts`, if the call has index tensors.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) check(const __grid_constant__ Parameters p) {
  wait_for_last_kernel();
  check_gradients(p.layout, p.report, p.dq, p.dk, p.dv);
}
