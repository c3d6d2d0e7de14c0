// The term that a backward subtracts from every dP of a query: rowsum(out * d_out) - d_lse.
#pragma once
#include "tensors.cuh"

// Run by a whole grid, with eight lanes to a row. `p` is a backward's Parameters.
template <class Parameters>
DEV void compute_delta(const Parameters& p, u64 thread) {
  const u32 item = thread / 8, heads = p.layout.heads, rows = p.layout.queries.rows;
  const u32 head = item % heads, row = item / heads % rows, entry = item / heads / rows;
  const bool inside = item < p.query_rows;
  float sum = 0.f;
  UNROLL for (int vector = 0; vector < DV / 8; vector += 8) {
    const int own = vector + lane() % 8;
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
}
