// Sums of dK or dV that have the same bits however their atomics are ordered, for the backward over a Selection's
// lists.
//
// If EXACT, the kernel runs twice. The first run only finds the largest share. The second rounds each share to a
// multiple of a unit, which is so large that float64 holds any sum of them exactly. That is still 2^-32 of the largest
// share where a million tiles add to one key.
#pragma once
#include "variant.cuh"

struct Exactness {
  u32* largest;    // the bits of a float, for each of the sums; they start at zero
  int measures;    // whether this is the first run
  int share_bits;  // fewer than 2^share_bits shares add to one element
};

class ExactSum {
 public:
  DEV ExactSum(const Exactness& exactness, int which)
      : largest(exactness.largest + which), measures(EXACT && exactness.measures) {
    if (EXACT && !measures) unit = __uint_as_float(max(int(*largest >> 23) + exactness.share_bits - 51, 1) << 23);
  }

  DEV void add(double* to, float x) {
    if (!measures) return add_multiple(to, x, unit);
    if (fabsf(x) < INF) most = fmaxf(most, fabsf(x));  // a sum with any other share is not finite, in any order
  }

  // Called by whole warps, after their last share.
  DEV void finish() const {
    if (!measures) return;
    const u32 bits = warp_max(__float_as_int(most));
    if (lane() == 0) atomicMax(largest, bits);
  }

 private:
  u32* const largest;
  const bool measures;
  float unit, most = 0.f;
};
