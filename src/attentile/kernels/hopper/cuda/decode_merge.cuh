// Joins the parts of the items that were cut, and spoils the rows of sequences with bad index values.
#pragma once
#include "decode_producers.cuh"
#include "softmax.cuh"

// A packed row.
struct Row {
  int query, head;

  DEV Row(const Layout& layout, int key_head, u32 packed)
      : query(packed / layout.group), head(key_head * layout.group + packed % layout.group) {}
};

// What multiplies a row's output. Writes its LSE if `writes`.
DEV float conclude(const Parameters& p, float2 progress, float unit, Span queries, Row row, bool writes) {
  Total total = Total::of(progress, unit);
  if (p.sinks) total = total.with_sink(p.sinks[row.head], unit);
  if (writes && row.query < queries.length) {
    p.results.set(p.results.index(queries, row.query, row.head), total.lse, total.top, total.log_sum);
  }
  return total.factor;
}

// 128 columns of a packed row of the item that a thread block may have cut: a warp's work.
struct Stripe {
  static constexpr int TO_A_ROW = ceil_div(DV, 128);
  int column, packed, block;

  DEV Stripe(const Parameters& p, int number)
      : column(number % TO_A_ROW * 128 + 4 * lane()),
        packed(number / TO_A_ROW % max(p.partial.rows, 1)),
        block(number / TO_A_ROW / max(p.partial.rows, 1)) {}

  DEV Cut cut(const Parameters& p) const { return block < p.blocks ? p.cuts[block] : Cut{}; }
};

DEV void merge_stripe(const Parameters& p, Stripe stripe, const Cut& cut) {
  constexpr int BATCH = 16;
  const int column = stripe.column, packed = stripe.packed, block = stripe.block, rows = p.partial.rows;
  const Target& out = p.results.out;
  if (cut.parts == 0 || cut.row + packed >= cut.queries.length * p.layout.group) return;

  float4 sum = {};
  float top = -INF, total = 0.f;
  NO_UNROLL for (int base = 0; base < cut.parts; base += BATCH) {
    const auto place = [&](int part) { return (2 * (block + part * p.division.team()) + (part == 0)) * rows + packed; };
    const float2 progress =
        lane() < BATCH && base + lane() < cut.parts ? p.progress[place(base + lane())] : float2{-INF, 0.f};
    float4 x[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      const float* const from = (const float*)p.partial.data + place(base + i) * out.dim + column;
      x[i] = base + i < cut.parts && column < out.dim ? *(const float4*)from : float4{};
    }
    float most = fmaxf(top, progress.x);
    UNROLL for (int distance = 16; distance > 0; distance /= 2) most =
        fmaxf(most, __shfl_xor_sync(WARP, most, distance));
    const auto weight = [&](float own) { return own == -INF ? 0.f : exp2_fast((own - most) * (cut.unit * LOG2E)); };
    const float carry = weight(top), own = weight(progress.x);
    sum = {sum.x * carry, sum.y * carry, sum.z * carry, sum.w * carry}, total *= carry, top = most;
    UNROLL for (int i = 0; i < BATCH; i++) {
      const float w = __shfl_sync(WARP, own, i);
      sum = {sum.x + w * x[i].x, sum.y + w * x[i].y, sum.z + w * x[i].z, sum.w + w * x[i].w};
      total += __shfl_sync(WARP, own * progress.y, i);
    }
  }
  if (column >= out.dim) return;
  const Row row(p.layout, cut.head, cut.row + packed);
  const float factor = conclude(p, {top, total}, cut.unit, cut.queries, row, column == 0);
  out.store({sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor}, cut.queries, row.query, row.head, column);
}

// Whether any warp of the main kernel found a bad index value. The whole thread block shares the loads, since all
// blocks read the same few cache lines at once.
DEV bool any_fault(const Parameters& p) {
  if (!p.report.mailbox) return false;
  u32 found = 0;
  _Pragma("unroll 2") for (int i = threadIdx.x; i < p.blocks; i += HELPER_THREADS) found |= ((const u32*)p.faulty)[i];
  return __syncthreads_or(found);
}

// NaN must be written after the merged rows. So after a fault one thread block does all the work, in order.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) merge(const __grid_constant__ Parameters p) {
  int number = blockIdx.x * (HELPER_THREADS / 32) + threadIdx.x / 32;
  Stripe stripe(p, number);
  start_next_kernel(), wait_for_last_kernel();
  Cut cut = stripe.cut(p);
  const bool faulty = any_fault(p);
  if (faulty && blockIdx.x > 0) return;
  NO_UNROLL do {
    merge_stripe(p, stripe, cut);
    if (!faulty) return;
    stripe = Stripe(p, number += HELPER_THREADS / 32), cut = stripe.cut(p);
  }
  while (stripe.block < p.blocks);
  __syncthreads();
  check_results(p.layout, p.table, p.report, 1, p.results);
}
