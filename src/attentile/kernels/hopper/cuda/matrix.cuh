// Matrices in shared memory and in a warpgroup's registers, and their asynchronous products.
//
// A warpgroup's 64 x N accumulator is that of its four warps, one below the other.
#pragma once
#include "accumulator.cuh"
#include "hopper_ptx.cuh"

DEV int own_row(int half) { return warp_in_group() * 16 + half * 8 + lane() / 4; }

// An FP8 operand has four adjacent columns to a thread, where an accumulator has two. Rather than shuffle, a thread
// packs what it has, which moves each column to its `gathered` place. The other operand must be in that order too.
template <int N>
DEV void pack_fp8(u32 (&to)[N], const float (&from)[4 * N]) {
  UNROLL for (int i = 0; i < N; i++) {
    const float* const x = from + i / 2 * 8 + i % 2 * 2;
    to[i] = pack_fp8(x[0], x[1], x[4], x[5]);
  }
}

// 16-bit elements in panels of 64 columns: rows of 128 bytes under the 128-byte swizzle, as TMA writes them.
// Two FP8 elements count as one.
template <int ROWS, int COLUMNS>
struct alignas(1024) Matrix {
  static_assert(ROWS % 8 == 0 && COLUMNS % 16 == 0);
  static constexpr int PANELS = (COLUMNS + 63) / 64, PANEL_BYTES = ROWS * 128, BYTES = PANELS * PANEL_BYTES;
  char bytes[BYTES];

  // The low word of a wgmma descriptor, from `row` and `panel` on. Adding `along_*` moves it by 16 elements a step.
  DEV u32 operand(int row = 0, int panel = 0) const {
    return ((address(bytes) + panel * PANEL_BYTES + row * 128) & 0x3ffff) / 16 + (PANEL_BYTES / 16 << 16);
  }
  DEV static constexpr u32 along_columns(int step) { return (step / 4 * PANEL_BYTES + step % 4 * 32) / 16; }
  DEV static constexpr u32 along_rows(int step) { return step * 16 * 128 / 16; }

  template <int FROM, int TO>
  DEV const Matrix<ROWS, TO - FROM>& columns() const {
    static_assert(FROM % 64 == 0 && TO <= COLUMNS);
    return *(const Matrix<ROWS, TO - FROM>*)(bytes + FROM / 64 * PANEL_BYTES);
  }

  // Of a row's 16 bytes number `vector`.
  DEV u32 vector_address(u32 row, u32 vector) const {
    return address(bytes) + vector / 8 * PANEL_BYTES + row * 128 + (vector ^ row) % 8 * 16;
  }

  // The 64 rows from `row` on, to and from a warpgroup's packed registers.
  DEV void read(u32 (&r)[COLUMNS / 4], int row = 0) const {
    UNROLL for (int step = 0; step < COLUMNS / 16; step++) load_matrices(r + 4 * step, lane_address(row, step));
  }
  DEV void write(const u32 (&r)[COLUMNS / 4], int row = 0) {
    const u32 first = unhoisted(lane_address(row, 0));
    UNROLL for (int step = 0; step < COLUMNS / 16; step++) {
      store_matrices((first ^ step % 4 * 32) + step / 4 * PANEL_BYTES, r + 4 * step);
    }
  }

  // Rows `row` to `row + 16` of the 64 columns from `column` on, as 16 columns of a warpgroup's packed registers.
  DEV void read_transposed(u32 (&r)[4], int row, int column) const {
    const int chunk = (2 * warp_in_group() + lane() / 8 % 2) ^ lane() % 8;
    const int own = row + lane() / 16 * 8 + lane() % 8;
    load_matrices_transposed(r, address(bytes) + column / 64 * PANEL_BYTES + own * 128 + chunk * 16);
  }

 private:
  DEV u32 lane_address(int row, int step) const {
    const int chunk = (step % 4 * 2 + lane() / 16) ^ lane() % 8;
    return address(bytes) + step / 4 * PANEL_BYTES + (row + warp_in_group() * 16 + lane() % 16) * 128 + chunk * 16;
  }
};

// A value for each of an accumulator's N columns, in shared memory, ordered so that a thread reads four at once.
template <int N>
struct PerColumn {
  float4 vectors[N / 4];

  DEV void set(int column, float x) { ((float*)vectors)[gathered(column)] = x; }

  // A thread's values, indexed like its accumulator. Reads are slow while products run, so EARLY are made at once.
  template <int EARLY>
  class Reader {
   public:
    DEV explicit Reader(const PerColumn& values) : own(values.vectors + lane() % 4) {
      UNROLL for (int j = 0; j < EARLY; j++) early[j] = own[4 * j];
    }

    DEV float operator[](int i) const {
      const float4 x = i / 8 < EARLY ? early[i / 8] : own[i / 8 * 4];
      return i % 8 < 4 ? (i % 2 ? x.y : x.x) : (i % 2 ? x.w : x.z);
    }

   private:
    const float4* const own;
    float4 early[EARLY + 1];
  };

  // The same from one read, which the warp's lanes pass to each other. All of them must ask for each value, in order.
  class Shuffler {
   public:
    DEV explicit Shuffler(const PerColumn& values) : own(values.vectors[lane()]) { static_assert(N == 128); }

    DEV float operator[](int i) const {
      if (half(i) == 0) pair[i % 2] = __shfl_sync(WARP, (&own.x)[i % 8 / 4 * 2 + i % 2], i / 8 * 4 + lane() % 4);
      return pair[i % 2];
    }

   private:
    const float4 own;
    mutable float pair[2];
  };
};

// Each function below issues one product, which is complete only after mma_commit and mma_wait.

// c = a[row : row + 64] @ b.T, plus c if ADD
template <bool ADD = false, int M, int N, int K>
DEV void issue_abt(float (&c)[N / 2], const Matrix<M, K>& a, int row, const Matrix<N, K>& b) {
  const u32 left = a.operand(row), right = b.operand();
  if (ADD) pin(c);
  mma_fence();
  UNROLL for (int step = 0; step < K / 16; step++) {
    mma_shared<false, false>(c, left + a.along_columns(step), right + b.along_columns(step), ADD || step > 0);
  }
}

// c = a @ b[as many rows as c has columns, from `row` on].T
template <int C, int N, int K>
DEV void issue_abt(float (&c)[C], u32 (&a)[K / 4], const Matrix<N, K>& b, int row) {
  const u32 right = b.operand(row);
  pin(a), mma_fence();
  UNROLL for (int step = 0; step < K / 16; step++) {
    mma_registers<false>(c, a + 4 * step, right + b.along_columns(step), step > 0);
  }
}

// c += a[:, FROM : TO] @ b[FROM : TO, as many columns as c has, from a panel on]
template <int FROM, int TO, int C, int K, int N>
DEV void issue_add_part(float (&c)[C], u32 (&a)[K / 4], const Matrix<K, N>& b, int panel = 0) {
  const u32 right = b.operand(0, panel);
  if (TO - FROM == K) pin(c);  // otherwise, other parts of the same sum may still be running
  pin((u32(&)[(TO - FROM) / 4]) a[FROM / 4]), mma_fence();
  UNROLL for (int step = FROM / 16; step < TO / 16; step++) {
    mma_registers<true>(c, a + 4 * step, right + b.along_rows(step), true);
  }
}

// c += a @ b, likewise
template <int C, int K, int N>
DEV void issue_add_ab(float (&c)[C], u32 (&a)[K / 4], const Matrix<K, N>& b, int panel = 0) {
  issue_add_part<0, K>(c, a, b, panel);
}

// The same with `a` in shared memory. It goes 128 columns at a time: ptxas takes no wider instruction in a kernel of
// 512 threads, which starts with 128 registers.
template <int C, int K, int N>
DEV void issue_add_ab(float (&c)[C], const Matrix<64, K>& a, const Matrix<K, N>& b, int panel) {
  const u32 left = a.operand(), right = b.operand(0, panel);
  pin(c), mma_fence();
  UNROLL for (int step = 0; step < K / 16; step++) {
    UNROLL for (int column = 0; column < 2 * C; column += 128) {
      mma_shared<false, true>((float (&)[64])c[column / 2], left + a.along_columns(step),
                              right + b.along_rows(step) + b.along_columns(column / 16), true);
    }
  }
}

// c = a[:, one panel].T @ b[:, as many columns as c has, from `column` on], plus c if ADD. Only a product that stays
// within a panel may start inside it.
template <bool ADD, int C, int K, int M, int N>
DEV void issue_atb(float (&c)[C], const Matrix<K, M>& a, int a_panel, const Matrix<K, N>& b, u32 column) {
  const u32 left = a.operand(0, a_panel), right = b.operand(0, column / 64) + column % 64 / 8;
  if (ADD) pin(c);
  mma_fence();
  UNROLL for (int step = 0; step < K / 16; step++) {
    mma_shared<true, true>(c, left + a.along_rows(step), right + b.along_rows(step), ADD || step > 0);
  }
}
