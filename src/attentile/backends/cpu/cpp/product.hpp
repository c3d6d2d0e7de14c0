// The one matrix product behind both products of the forward and all five of the backward.
#pragma once
#include "simd.hpp"

// The left operand, whose words are broadcast: word `step` of row `row` is words[row * row_pitch + step * step_pitch].
struct Left {
  const float* words;
  i64 row_pitch, step_pitch;
};

// The right operand, whose words are read as vectors: those of one step are contiguous.
struct Right {
  const float* words;
  i64 step_pitch;
};

constexpr int kRowUnit = 8;   // a product's row count is a multiple of this
constexpr int kPassRows = 4;  // rows of a whole tile that one pass over the steps makes

// A tile is 1 to kVectors vectors wide. Passing the width as a type unrolls the loops over it.
template <int kValue>
struct Width {
  static constexpr int value = kValue;
};

template <int kMost = kVectors, class Body>
INLINE void with_width(int vectors, Body body) {
  if constexpr (kMost > 1) {
    if (vectors < kMost) return with_width<kMost - 1>(vectors, body);
  }
  body(Width<kMost>{});
}

// Sums left[row][step] * right[step][lanes] over `steps`, in registers, for rows `begin` to `end`. Each finished pair
// of rows goes to finish(row, vector, sums of row, sums of row + 1), so that it is worked on before it is stored.
// `ahead` advances once for each pass over the steps.
template <int kWidth, class Ahead, class Finish>
INLINE void product(Left left, Right right, int begin, int end, int steps, Ahead& ahead, Finish finish) {
  // Enough independent sums to hide the latency of a multiply-add, and no more than the widest tile has registers for.
  constexpr int kRows = 2 * kWidth > kVectors ? kPassRows : kRowUnit;
  for (int row = begin; row < end; row += kRows) {
    ahead.advance();
    Vec sums[kRows][kWidth];
    UNROLL for (int r = 0; r < kRows; ++r) { UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] = Vec{}; }
    const float* a = left.words + row * left.row_pitch;
    const float* b = right.words;
    UNROLL_BY_4 for (int step = steps; step > 0; --step, a += left.step_pitch, b += right.step_pitch) {
      Vec lanes[kWidth];
      UNROLL for (int v = 0; v < kWidth; ++v) lanes[v] = load(b + v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        Vec word = splat_word(a + r * left.row_pitch);
        UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] = multiply_add(sums[r][v], word, lanes[v]);
      }
    }
    UNROLL for (int r = 0; r < kRows; r += 2) {
      UNROLL for (int v = 0; v < kWidth; ++v) finish(row + r, v, sums[r][v], sums[r + 1][v]);
    }
  }
}

// A `finish` that adds the product to a matrix.
struct AddTo {
  float* matrix;
  i64 pitch;

  INLINE void operator()(int row, int vector, Vec sum, Vec next) const {
    float* at = matrix + row * pitch + vector * kLanes;
    store(at, load(at) + sum);
    store(at + pitch, load(at + pitch) + next);
  }
};
