// Online softmax over a thread's two rows, in base 2. `scale` is positive and includes log2(e).
//
// Softmax is the same for any shift, so the shift need not be the true maximum: it only has to keep the weights in
// range. `step` lets it lag by up to 2^8, which makes rescaling rare. `frozen_step` never moves it, which saves the
// maximum too; bf16 has fp32's range, and a tile that still overflows is caught by `trustworthy` and done again.
// fp16 lacks that range, so `rein_in` moves the shift after the rare block that needs it.
#pragma once
#include "accumulator.cuh"

constexpr float MAX_LAG = 8.f;

// Whether score * scale - shift may be one FMA: the rounding of the shift, itself such a product, grows with its size.
// Float32 results would show it at any size.
DEV bool fusable(float shift) { return !FP32 && fabsf(shift) < 4096.f; }

// The end of a row's softmax: what normalises its output, its log-sum-exp, and its statistics (see softmax_stats.py),
// for which lse = top * unit + log_sum. A row without keys has a factor and a top of 0, and the rest are -inf.
struct Total {
  float factor, lse, top, log_sum;

  // From Softmax::progress.
  DEV static Total of(float2 progress, float unit) {
    const auto [top, sum] = progress;
    const float log_sum = log2_fast(sum) * LN2;
    return {sum == 0.f ? 0.f : reciprocal_fast(sum), fmaf(top, unit, log_sum), sum == 0.f ? 0.f : top, log_sum};
  }

  DEV Total with_sink(float sink, float unit) const {
    if (log_sum == -INF) return {0.f, sink, 0.f, sink};
    const float over_top = fmaf(top, -unit, sink);
    const Shares shares(log_sum - over_top);
    const float joint = fmaxf(log_sum, over_top) + shares.growth;
    return {factor * shares.own, over_top > log_sum ? sink + shares.growth : fmaf(top, unit, joint), top, joint};
  }

  // Joins the statistics of the same row over other keys. `kept` becomes the factor for their output.
  DEV Total with_earlier(float2 earlier, float unit, float& kept) const {
    const float lead = earlier.y == -INF ? INF : fmaf(top - earlier.x, unit, log_sum - earlier.y);
    const Shares shares(log_sum == -INF ? -INF : lead);
    const bool leads = log_sum != -INF && lead > 0.f;
    const float new_top = leads ? top : earlier.x, joint = (leads ? log_sum : earlier.y) + shares.growth;
    kept = earlier.y == -INF ? 0.f : shares.other;
    return {factor * shares.own, fmaf(new_top, unit, joint), new_top, joint};
  }

 private:
  // Of two parts of a softmax, where the first's log-sum-exp is greater by `lead`.
  struct Shares {
    float own, other;
    float growth;  // from the greater log-sum-exp to the joint one

    DEV explicit Shares(float lead) {
      const float odds = exp2_fast(-fabsf(lead) * LOG2E), greater = reciprocal_fast(1.f + odds);
      own = lead < 0.f ? odds * greater : greater, other = lead < 0.f ? greater : odds * greater;
      growth = log2_fast(1.f + odds) * LN2;
    }
  };
};

template <int C>
DEV void rescale(float (&o)[C], const float (&carry)[2]) {
  if (uniform(carry[0] != 1.f || carry[1] != 1.f)) {
    UNROLL for (int i = 0; i < C; i++) o[i] *= carry[half(i)];
  }
}

class Softmax {
 public:
  float carry[2];

  // Turns scores into weights, which are 0 beyond the thread's first ROWS. The output so far must then be rescaled.
  template <int ROWS = 2, int C>
  DEV void step(float (&s)[C], float scale) {
    float base[2] = {};
    catch_up<ROWS>(s, scale, base);
    exponentiate<ROWS>(s, scale, base);
  }

  // The same, without the shuffles where no row's shift moves.
  template <int C>
  DEV void lazy_step(float (&s)[C], float scale) {
    float base[2];
    carry[0] = carry[1] = 1.f;
    if (uniform(falls_behind(s, scale, base))) catch_up(s, scale, base);
    exponentiate(s, scale, base);
  }

  // Whether this thread's scores call for `catch_up`. If no thread's do, `base` is ready for `exponentiate`.
  template <int C>
  DEV bool falls_behind(const float (&s)[C], float scale, float (&base)[2]) const {
    float most[2] = {top[0], top[1]};
    UNROLL for (int i = 0; i < C; i++) most[half(i)] = fmaxf(most[half(i)], s[i]);
    bool behind = false;
    UNROLL for (int r = 0; r < 2; r++) {
      base[r] = top[r];
      behind |= !((most[r] - top[r]) * scale < MAX_LAG) | !fusable(top[r] * scale);
    }
    return behind;
  }

  // The first half of a step: moves the shift, and gives what is still to be subtracted from the scores.
  template <int ROWS = 2, int C>
  DEV void catch_up(float (&s)[C], float scale, float (&base)[2]) {
    float most[2] = {top[0], top[1]};
    UNROLL for (int i = 0; i < C; i++) most[half(i)] = fmaxf(most[half(i)], s[i]);
    carry[1] = 1.f;
    UNROLL for (int r = 0; r < ROWS; r++) {
      most[r] = row_max(most[r]);
      if ((most[r] - top[r]) * scale < MAX_LAG) most[r] = top[r];
      base[r] = most[r] == -INF ? 0.f : most[r];
      carry[r] = exp2_fast((top[r] - base[r]) * scale);
      top[r] = most[r], sum[r] *= carry[r];
    }
    if (uniform(!fusable(base[0] * scale) || !fusable(base[1] * scale))) {
      UNROLL for (int i = 0; i < C; i++) s[i] -= base[half(i)];
      base[0] = base[1] = 0.f;
    }
  }

  template <int ROWS = 2, int C>
  DEV void exponentiate(float (&s)[C], float scale, const float (&base)[2]) {
    const float shift[2] = {base[0] * scale, base[1] * scale};
    UNROLL for (int i = 0; i < C; i++) s[i] = half(i) < ROWS ? exp2_fast(fmaf(s[i], scale, -shift[half(i)])) : -0.f;
    UNROLL for (int i = 0; i < C; i++) sum[half(i)] += s[i];
  }

  // Takes in a row's statistics over other keys, and gives what multiplies their normalised output. The output so far
  // must then be multiplied by `carry`. Their shift moves up by the log-sum, so that a large one cannot overflow.
  DEV float absorb(int r, float2 stats, float unit) {
    carry[r] = 1.f;
    if (stats.y == -INF) return 0.f;
    const float most = fmaxf(top[r], fmaf(stats.y, reciprocal_fast(unit), stats.x));
    const float total = exp2_fast(fmaf(stats.x - most, unit, stats.y) * LOG2E);
    carry[r] = exp2_fast((top[r] - most) * unit * LOG2E);
    top[r] = most, sum[r] = sum[r] * carry[r] + total / 4;  // the row's four lanes each hold a part
    return total;
  }

  // Call before frozen steps. A row whose shift cannot serve gets a sum that is not trustworthy.
  DEV void freeze(float scale) { UNROLL for (int r = 0; r < 2; r++) sum[r] = fusable(top[r] * scale) ? sum[r] : INF; }

  template <int C>
  DEV void frozen_step(float (&s)[C], float scale) {
    if (!BF16) earlier[0] = sum[0], earlier[1] = sum[1], sum[0] = sum[1] = -0.f;
    exponentiate<2>(s, scale, top);
  }

  // Call after frozen steps. Later ones may move the shift and so shrink the sums, which would hide an overflow.
  DEV void thaw() {
    strained = !modest();
    UNROLL for (int r = 0; r < 2; r++) sum[r] = sum[r] < 0x1p98f ? sum[r] : INF;
  }

  // In fp16, must follow each frozen step: whether one of its weights may overflow.
  DEV bool outgrown() {
    const bool large = uniform(fmaxf(sum[0], sum[1]) >= 0x1p15f);
    sum[0] += earlier[0], sum[1] += earlier[1];
    return large;
  }

  // Lowers such weights. The output so far must then be rescaled.
  template <int C>
  DEV void rein_in(float (&s)[C], float scale) {
    float most[2] = {1.f, 1.f};
    UNROLL for (int i = 0; i < C; i++) most[half(i)] = fmaxf(most[half(i)], s[i]);
    UNROLL for (int r = 0; r < 2; r++) {
      most[r] = row_max(most[r]);
      const float next = most[r] < 256.f ? top[r] : top[r] + log2_fast(most[r]) * reciprocal_fast(scale);
      carry[r] = exp2_fast((top[r] - next) * scale);
      top[r] = next, sum[r] = most[r] < 0x1p98f && most[r] * carry[r] < 256.f ? sum[r] * carry[r] : INF;
    }
    UNROLL for (int i = 0; i < C; i++) s[i] *= carry[half(i)];
    freeze(scale);
  }

  // Whether no weight has outgrown the lag, so that ordinary steps would have done just what frozen ones did.
  DEV bool modest() const { return !strained && sum[0] < 256.f && sum[1] < 256.f; }

  // Whether frozen steps left a row in range. The shift is a real score, so nothing that matters can underflow.
  template <int C>
  DEV bool trustworthy(const float (&o)[C], int r) const {
    float probe = sum[r];  // becomes NaN if any output is infinite
    UNROLL for (int i = 0; i < C; i++) probe = half(i) == r ? fmaf(o[i], 0.f, probe) : probe;
    return probe < 0x1p98f;  // a quarter of the row, which so stays below 2^100
  }

  // A row's shift, before scaling, and its sum of weights.
  DEV float2 progress(int r) const { return {top[r], row_sum(sum[r])}; }

 private:
  float top[2] = {-INF, -INF}, sum[2] = {0.f, 0.f};  // `sum` covers this thread's columns alone
  float earlier[2];                                  // the sum before a frozen step, until `outgrown`
  bool strained = false;
};
