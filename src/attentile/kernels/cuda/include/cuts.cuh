// Where a forward has too few tiles to fill the card, several thread blocks divide the keys of one. Each leaves the
// result of its cut here, and a small kernel joins them.
#pragma once
#include "softmax.cuh"
#include "tensors.cuh"

struct Cuts {
  Target outputs;    // fp32 and normalised, with `most` heads for each of the call's
  float2* progress;  // Softmax::progress, in the same order
  int most;

  DEV u32 index(Span span, int row, int head) const {
    return (((u32)span.entry * outputs.rows + span.start + row) * outputs.heads) + head * most;
  }

  // Keeps one of the thread's two rows, times `factor`, as the columns from `column` on. Called by whole warps.
  template <int N>
  DEV void keep(const float (&o)[N], int half, float factor, float2 own, Span span, int row, int head, int cut,
                int column = 0) const {
    if (row < span.length && column == 0 && lane() % 4 == 0) progress[index(span, row, head) + cut] = own;
    factor *= own.y == 0.f ? 0.f : reciprocal_fast(own.y);
    outputs.store_fp32(o, half, factor, span, row, head * most + cut, column);
  }

  // Joins a row's first `count` cuts, and gives four columns of its normalised output. Run by a whole warp, with LANES
  // lanes to a cut. A cut without keys need not have written any output.
  template <int LANES>
  DEV float4 join(Span span, int row, int head, int column, int count, float scale, float2& joint) const {
    const float2* const all = progress + index(span, row, head);
    float top = -INF, total = 0.f;
    NO_UNROLL for (int cut = lane(); cut < count; cut += 32) top = fmaxf(top, all[cut].x);
    UNROLL for (int distance = 16; distance > 0; distance /= 2) top = fmaxf(top, __shfl_xor_sync(WARP, top, distance));
    const auto weight = [&](float2 own) { return (own.x == -INF ? 0.f : exp2_fast((own.x - top) * scale)) * own.y; };
    NO_UNROLL for (int cut = lane(); cut < count; cut += 32) total += weight(all[cut]);
    joint = {top, total = sum_over_lanes<1>(total)};

    const float share = total == 0.f ? 0.f : reciprocal_fast(total);
    const float* const first = (const float*)outputs.at(span.entry, span.start + row, head * most) + column;
    float4 sum = {};
    constexpr int STEP = 32 / LANES, BATCH = LANES > 8 ? 8 : 4;  // the loads of a batch overlap
    NO_UNROLL for (int base = lane() / LANES; base < count; base += STEP * BATCH) {
      float4 x[BATCH];
      float2 own[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        const int cut = base + STEP * i;
        x[i] = cut < count && column < outputs.dim ? *(const float4*)(first + cut * outputs.dim) : float4{};
        own[i] = cut < count ? all[cut] : float2{-INF, 0.f};
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        const float w = weight(own[i]) * share;
        if (own[i].y != 0.f) sum = {sum.x + w * x[i].x, sum.y + w * x[i].y, sum.z + w * x[i].z, sum.w + w * x[i].w};
      }
    }
    return {sum_over_lanes<LANES>(sum.x), sum_over_lanes<LANES>(sum.y), sum_over_lanes<LANES>(sum.z),
            sum_over_lanes<LANES>(sum.w)};
  }

 private:
  // Over every STEP-th lane.
  template <int STEP>
  DEV static float sum_over_lanes(float x) {
    UNROLL for (int distance = 16; distance >= STEP; distance /= 2) x += __shfl_xor_sync(WARP, x, distance);
    return x;
  }
};

// Finishes the columns from `first_column` on of a row that has `count` cuts, four to each of LANES lanes. Run by a
// whole warp. `p` is the forward's Parameters.
template <int LANES, class Parameters>
DEV void merge_cuts(const Parameters& p, Span span, int row, int head, int first_column, int count) {
  const int column = first_column + lane() % LANES * 4;
  float2 joint;
  const float4 x = p.cuts.template join<LANES>(span, row, head, column, count, p.exponent_scale(), joint);
  Total total = Total::of(joint, p.unit());
  total.factor = 1.f;
  if (p.sinks) total = total.with_sink(p.sinks[head], p.unit());
  if (first_column + lane() == 0) p.results.set(p.results.index(span, row, head), total.lse, total.top, total.log_sum);
  const float factor = total.factor * (DROPOUT ? p.dropout.scale : 1.f);
  if (lane() < LANES && column < p.results.out.dim) {
    p.results.out.store({x.x * factor, x.y * factor, x.z * factor, x.w * factor}, span, row, head, column);
  }
}
