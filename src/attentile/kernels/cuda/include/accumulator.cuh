// A product's result, as a warp holds it in registers.
//
// A warp holds a 16 x N accumulator as float[N / 2] a thread. Element `i` lies in row `lane() / 4 + 8 * half(i)` and
// column `own_column(i)`. Packed in pairs to u32[N / 4], it is the left operand of the next product.
#pragma once
#include "ptx.cuh"

DEV constexpr int half(int i) { return i / 2 % 2; }
DEV int own_column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
// A column's place in the order that puts a thread's four of every 16 side by side.
DEV int gathered(int column) { return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2; }

DEV float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(WARP, x, 1));
  return fmaxf(x, __shfl_xor_sync(WARP, x, 2));
}

DEV float row_sum(float x) {
  x += __shfl_xor_sync(WARP, x, 1);
  return x + __shfl_xor_sync(WARP, x, 2);
}

// Over the lanes up to this one.
template <class T>
DEV T running_sum(T x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(WARP, x, distance);
    if (lane() >= distance) x += before;
  }
  return x;
}

template <int N>
DEV void clear(float (&x)[N]) {
  UNROLL for (int i = 0; i < N; i++) x[i] = 0.f;
}

template <int N>
DEV float4 vector(const float (&x)[N], int j) {
  return {x[4 * j], x[4 * j + 1], x[4 * j + 2], x[4 * j + 3]};
}

// Only columns FROM to TO.
template <int FROM, int TO, bool BRAIN = BF16, int N>
DEV void pack_part(u32 (&to)[N], const float (&from)[2 * N]) {
  UNROLL for (int i = FROM / 4; i < TO / 4; i++) to[i] = pack<BRAIN>(from[2 * i], from[2 * i + 1]);
}

template <bool BRAIN = BF16, int N>
DEV void pack(u32 (&to)[N], const float (&from)[2 * N]) {
  pack_part<0, 4 * N, BRAIN>(to, from);
}

template <int N>
DEV void unpack(float (&to)[2 * N], const u32 (&from)[N]) {
  UNROLL for (int i = 0; i < N; i++) to[2 * i] = unpack(from[i]).x, to[2 * i + 1] = unpack(from[i]).y;
}
