// The kernels before and after the backward's main one.
#pragma once
#include "backward_parameters.cuh"

// Computes delta, with eight lanes to a row, and clears the scratch.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) prepare(const __grid_constant__ Parameters p) {
  const u64 thread = (u64)blockIdx.x * HELPER_THREADS + threadIdx.x;
  const u32 item = thread / 8, heads = p.layout.heads, rows = p.layout.queries.rows;
  const u32 head = item % heads, row = item / heads % rows, entry = item / heads / rows;
  const bool inside = item < p.query_rows;
  float sum = 0.f;
  UNROLL for (int octet = 0; octet < DV / 8; octet += 8) {
    const int own = octet + lane() % 8;
    if (inside && 8 * own < p.dv.dim) {
      const uint4 a = __ldg(p.out_rows.at(entry, row, head) + own), b = __ldg(p.d_out_rows.at(entry, row, head) + own);
      const auto add = [&](u32 x, u32 y) { sum += unpack(x).x * unpack(y).x + unpack(x).y * unpack(y).y; };
      add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
    }
  }
  UNROLL for (int distance = 4; distance > 0; distance /= 2) sum += __shfl_xor_sync(WARP, sum, distance);
  if (inside && lane() % 8 == 0) {
    const u32 at = (entry * heads + head) * rows + row;
    p.delta[at] = p.d_lse ? sum - p.d_lse[at] : sum;
  }
  NO_UNROLL for (u64 i = thread; i < p.scratch_vectors; i += (u64)gridDim.x * HELPER_THREADS) p.scratch[i] = {};
}

// Converts a CLEARED sum, or else zeroes the dQ of the blocks that no tile met. A warp to a strip.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) finish(const __grid_constant__ Parameters p) {
  const u32 item = blockIdx.x * (HELPER_THREADS / 32) + threadIdx.x / 32;
  const int head = item % p.layout.heads, strip = item / p.layout.heads;
  if (strip >= p.dq_sum.strips) return;
  const int sequence = p.layout.queries.sequence_of(strip, 16, p.layout.batch);
  const int row = 16 * (strip - p.layout.queries.first_slot(sequence, 16));
  if (row < 0) return;
  const Span span = p.layout.queries.used(sequence);
  if (CLEARED) {
    const float4* const sum = p.dq_sum.at(p.dq_sum.index(head, strip)) + lane();
    float4 dq[D / 8];
    UNROLL for (int j = 0; j < D / 8; j++) dq[j] = j < p.dq_sum.octets ? __ldcs(sum + 32 * j) : float4{};
    UNROLL for (int r = 0; r < 2; r++) {
      write_gradient(p.dq, p.adds_dq, (float (&)[D / 2]) dq, r, p.scale, span, row + 8 * r + lane() / 4, head);
    }
  } else if (p.dq_sum.ledgers[p.dq_sum.index(head, strip - row % BM / 16)] == 0) {
    if (lane() < 16 && row + lane() < span.length) p.dq.clear_row(span, row + lane(), head);
  }
}
