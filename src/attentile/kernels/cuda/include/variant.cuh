// What a call adds to plain attention: mask and score functions, sinks and dropout.
//
// hooks.py generates hooks.cuh from the functions. It defines constants such as MASK_HOOK, and struct Hooks, which
// holds the functions with their numbers and tensors. For plain attention all of it is empty.
#pragma once
#include "accumulator.cuh"
#include "prelude.h"

// Where a score stands. Rows and columns count from the start of the sequence, and may pass its end.
struct Site {
  int b, h, row, column, query_position, key_position;
  float streamed;  // the element of the dense bias, if that comes through shared memory
};

template <class T, class Element>
DEV T captured(const Element* from) {
  if constexpr (sizeof(Element) == 2) {
    const unsigned short bits = __ldg((const unsigned short*)from);
    return variant::widen(reinterpret_cast<const Element&>(bits));
  } else {
    return __ldg(from);
  }
}

// The sequence of a tile.
struct Origin {
  int sequence, query, key;  // the positions of its first query and its first key

  DEV Site site(int head, int row, int column, float streamed = 0.f) const {
    return {sequence, head, row, column, query + row, key + column, streamed};
  }
};

// What a mask may do, or was seen to do, in a block.
struct Verdict {
  bool keeps, drops;
};

template <class T>
DEV void widen_range(T& low, T& high, T x, bool first) {
  low = first ? x : min(low, x), high = first ? x : max(high, x);
}

DEV void add_term(float* to, float x) { atomicAdd(to, x); }
// Multiples of a large enough power of two have an exact sum in float64, which is then the same in any order.
DEV void add_multiple(double* to, float x, float unit) {
  const float inverse = __uint_as_float(0x7f000000 - __float_as_uint(unit));
  atomicAdd(to, (double)(fabsf(x) < unit * 0x1p24f ? rintf(x * inverse) * unit : x));
}
DEV void add_term(double* to, float x, const float* quantum) { add_multiple(to, x, __ldg(quantum)); }

template <class Sum, class... Quantum>
DEV void add_over_warp(Sum* to, float x, Quantum... quantum) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(WARP, x, distance);
  if (lane() == 0) add_term(to, x, quantum...);
}

#include "hooks.cuh"

template <int C>
DEV void rotate_by_four(float (&x)[C]) {
  const float4 first = vector(x, 0);
  UNROLL for (int i = 0; i < C; i++) x[i] = i + 4 < C ? x[i + 4] : (&first.x)[i % 4];
}

// Calls `visit(i, x[i]...)` for the C elements of each array, in order. A copy of a LONG_SCORE function for each would
// take minutes to compile, and a loop cannot index registers, so then the arrays turn past four copies.
template <int C, class Visit, class... Arrays>
DEV void for_each_score(Visit visit, Arrays&... x) {
  constexpr int COPIES = LONG_SCORE ? 4 : C;
  NO_UNROLL for (int first = 0; first < C; first += COPIES) {
    UNROLL for (int i = 0; i < COPIES; i++) visit(LONG_SCORE ? first + i : i, x[i]...);
    if (LONG_SCORE) (rotate_by_four(x), ...);
  }
}

// Element `i` of an accumulator's worth of the streamed bias.
template <int N>
DEV float streamed_element(const u32 (&pairs)[N], int i) {
  if (!STREAMED) return 0.f;
  const float2 pair = unpack<STREAMED_BF16>(pairs[i / 2]);
  return i % 2 ? pair.y : pair.x;
}

struct Dropout {
  const i64* seed;
  u32 threshold;
  float scale;
};

DEV u32 query_key(i64 seed, const Origin& origin, int head, int query) {
  return variant::dropout_row_key(seed, origin.sequence, head, u32(origin.query + query));
}
DEV u32 key_key(i64 seed, const Origin& origin, int key) {
  return variant::dropout_column_key(seed, origin.sequence, u32(origin.key + key));
}

// Dropout over an accumulator of N columns. Keys are costly to mix, so a warp's lanes share out those of the columns.
template <int N>
class DropoutKeys {
 public:
  template <class OfRow, class OfColumn>
  DEV DropoutKeys(const Dropout& dropout, OfRow of_row, OfColumn of_column) : threshold(dropout.threshold) {
    if (!DROPOUT) return;
    const i64 seed = __ldg(dropout.seed);
    UNROLL for (int r = 0; r < 2; r++) rows[r] = of_row(seed, r);
    UNROLL for (int i = 0; i < ceil_div(N, 32); i++) columns[i] = of_column(seed, 32 * i + lane());
  }

  // Call for every element in order, with the whole warp.
  DEV bool keeps(int i) {
    if (!DROPOUT) return true;
    if (half(i) == 0) pair[i % 2] = __shfl_sync(WARP, columns[i / 16], own_column(i % 16));
    return variant::dropout_keep(rows[half(i)], pair[i % 2], threshold);
  }

 private:
  const u32 threshold;
  u32 rows[2], columns[ceil_div(N, 32)], pair[2];
};
