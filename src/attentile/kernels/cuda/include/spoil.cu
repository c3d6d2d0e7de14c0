// Makes NaN of the rows in which a probe kept a key, since a function had a bad index or divisor there, and reports
// one.
#include "checks.cuh"

struct Parameters {
  const float* marks;  // the probe's LSE, which may have one entry or one head for all
  i64 entry_stride, head_stride;
  Results results;
  Report report;
  int rows;
  u32 count;  // entries * heads * rows
};
static_assert(sizeof(Parameters) <= PARAMETER_BYTES);

// A thread to a row of one head.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) spoil(const __grid_constant__ Parameters p) {
  const Target& out = p.results.out;
  const u32 item = blockIdx.x * HELPER_THREADS + threadIdx.x;
  const int row = item % p.rows, head = item / p.rows % out.heads, entry = item / p.rows / out.heads;
  if (item >= p.count || !(p.marks[entry * p.entry_stride + head * p.head_stride + row] > -INF)) return;
  p.report.send(0, row);
  p.results.spoil(entry, row, head);
}
