// Matrices in shared memory. A vector is 16 bytes.
#pragma once
#include "tensors.cuh"
#include "warp_ptx.cuh"

constexpr int ITEM_BYTES = FP32 ? 4 : 2;

// Rows of COLUMNS elements. The same vector of eight adjacent rows must lie in different banks. So rows that fill
// whole 128-byte lines are swizzled, which costs no memory, and others are padded to an odd number of vectors.
//
// The products of WARPGROUPS read eight rows of one line at a time, so there the lines of eight rows lie together.
template <int COLUMNS>
struct Matrix {
  static constexpr int VECTORS = COLUMNS * ITEM_BYTES / 16;
  static constexpr bool SWIZZLED = VECTORS % 8 == 0 || WARPGROUPS;
  static constexpr int PITCH =
      WARPGROUPS ? 128 * ceil_div(D > DV ? D : DV, 64) : 16 * (SWIZZLED ? VECTORS : VECTORS | 1);
  static constexpr int LINE_STEP = WARPGROUPS ? 1024 : 128;

  // A thread's address, from which constant moves cost one instruction at most.
  struct Cursor {
    u32 at;

    // Modulo 8, neither `rows` nor `vectors` may share a bit with the cursor's own row or vector.
    DEV u32 moved(int rows, int vectors) const {
      return rows * PITCH + (SWIZZLED ? (at ^ (rows ^ vectors) % 8 * 16) + vectors / 8 * LINE_STEP : at + 16 * vectors);
    }
  };

  u32 start;  // a multiple of LINE_STEP

  DEV Matrix from(int row) const { return {start + row * PITCH}; }  // a multiple of 16
  DEV Cursor cursor(u32 row, u32 vector, u32 byte = 0) const {
    const u32 to_row = WARPGROUPS ? row / 8 * 8 * PITCH + row % 8 * 128 : row * PITCH;
    return {start + to_row + 16 * (SWIZZLED ? vector ^ row % 8 : vector) + byte};
  }
};

// Writes a warp's accumulator to the 16 rows from `first + further` on. `further` is a constant.
template <int COLUMNS>
DEV void store_accumulator(Matrix<COLUMNS> to, const float (&x)[COLUMNS / 2], int first, int further = 0) {
  const int byte = lane() % 4 * 2 * ITEM_BYTES;
  const auto own = to.cursor(first + lane() / 4, byte / 16, byte % 16);
  UNROLL for (int i = 0; i < COLUMNS / 2; i += 2) {
    const u32 at = own.moved(further + 8 * half(i), i / 4 * ITEM_BYTES / 2);
    FP32 ? store_pair(at, x[i], x[i + 1]) : store_word(at, pack(x[i], x[i + 1]));
  }
}

// Of two vectors.
DEV float dot(uint4 a, uint4 b) {
  const auto of_words = [](u32 x, u32 y) {
    if constexpr (FP32)
      return __uint_as_float(x) * __uint_as_float(y);
    else
      return unpack(x).x * unpack(y).x + unpack(x).y * unpack(y).y;
  };
  return (of_words(a.x, b.x) + of_words(a.y, b.y)) + (of_words(a.z, b.z) + of_words(a.w, b.w));
}

// The same target, for a compiler that knows its width.
template <int WIDTH>
DEV Target of_width(Target target) {
  return target.dim = WIDTH, target;
}
