// Copies rows from global memory into matrices. Columns from USED on, and rows from `count` on, become zeros.
#pragma once
#include "shared_matrix.cuh"

// A T4 has no asynchronous copies, so its copies are over when they return.
DEV void copy_vector(u32 to, const uint4* from, bool read) {
  if constexpr (TURING) {
    store_vector(to, read ? __ldg(from) : uint4{});
  } else {
    copy_or_clear(to, from, read);
  }
}
DEV void end_copy_group() {
  if constexpr (!TURING) commit_copies();
}
template <bool LAST_GROUP_TOO = true>
DEV void await_copies() {
  if constexpr (!TURING) LAST_GROUP_TOO ? wait_for_copies() : wait_for_copies_but<1>();
}

// Widened FP8 values come out this many times too small, which is exact even for the least of them.
constexpr float FP8_FACTOR = 256.f;

// A vector of the element type, from as many e4m3 values. Cards before Ada have no instruction for it.
DEV uint4 widen_fp8(uint2 bytes) {
  const auto halves = [](u32 four, int place) {
    const u32 pair = __byte_perm(four, 0, place ? 0x3424 : 0x1404), magnitudes = pair & 0x7f007f00;
    const u32 not_numbers = (magnitudes + 0x01000100) & 0x80008000;
    return (pair & 0x80008000) | (magnitudes | not_numbers) >> 1;
  };
  const auto own = [](u32 x) { return BF16 ? pack(unpack<false>(x).x, unpack<false>(x).y) : x; };
  const float2 low = unpack<false>(halves(bytes.x, 0)), high = unpack<false>(halves(bytes.x, 1));
  if (FP32) return {__float_as_uint(low.x), __float_as_uint(low.y), __float_as_uint(high.x), __float_as_uint(high.y)};
  return {own(halves(bytes.x, 0)), own(halves(bytes.x, 1)), own(halves(bytes.y, 0)), own(halves(bytes.y, 1))};
}

// Up to eight adjacent lanes share a row of this many vectors, so that each access takes whole lines.
DEV constexpr int lanes_to_a_row(int vectors) { return vectors > 4 ? 8 : vectors > 2 ? 4 : 2; }

// Calls `visit(offset, used)` for each vector of a row that a thread has, from its `first` one.
template <int COLUMNS, int USED, class Visit>
DEV void for_each_vector(int first, Visit visit) {
  constexpr int VECTORS = Matrix<COLUMNS>::VECTORS, LANES = lanes_to_a_row(VECTORS);
  UNROLL for (int offset = 0; offset < VECTORS; offset += LANES) {
    const auto below = [&](int limit) { return offset + LANES <= limit || offset + first < limit; };
    if (below(VECTORS)) visit(offset, below(USED * ITEM_BYTES / 16));
  }
}

// Fills ROWS rows, by THREADS threads.
template <int ROWS, int COLUMNS, int USED, int THREADS>
class Loader {
  using To = Matrix<COLUMNS>;
  static constexpr int LANES = lanes_to_a_row(To::VECTORS), STEP = THREADS / LANES, PASSES = ceil_div(ROWS, STEP);

 public:
  DEV Loader(To to, u32 thread, int count) : to(to), row(thread / LANES), vector(thread % LANES), count(count) {}

  // From evenly spaced rows.
  DEV void copy(const uint4* first, i64 stride) const {
    const uint4* from = first + row * stride + vector;
    UNROLL for (int pass = 0; pass < PASSES; pass++, from += STEP * stride) {
      in_pass(pass, [&](u32 at, int offset, bool read) { copy_vector(at, from + offset, read); });
    }
  }

  // The same in two halves, between which the rows wait in registers.
  using Held = uint4[PASSES][ceil_div(To::VECTORS, LANES)];
  DEV void fetch(Held& held, const uint4* first, i64 stride) const {
    const uint4* from = first + row * stride + vector;
    UNROLL for (int pass = 0; pass < PASSES; pass++, from += STEP * stride) {
      in_pass(pass,
              [&](u32, int offset, bool read) { held[pass][offset / LANES] = read ? __ldg(from + offset) : uint4{}; });
    }
  }
  DEV void put(const Held& held) const {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      in_pass(pass, [&](u32 at, int offset, bool) { store_vector(at, held[pass][offset / LANES]); });
    }
  }

  // From wherever `locate(row)` says, in FP8 if WIDENS. If LISTED, null gives zeros. All loads of one kind are issued
  // before any is waited for.
  template <bool WIDENS = false, class Locate>
  DEV void gather(Locate locate) const {
    const uint4* from[PASSES];
    uint2 bytes[PASSES][ceil_div(To::VECTORS, LANES)];
    UNROLL for (int pass = 0; pass < PASSES; pass++) from[pass] = locate(min(row + pass * STEP, count - 1));
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      in_pass(pass, [&](u32 at, int offset, bool read) {
        read &= !LISTED || from[pass];
        if (!WIDENS) return copy_vector(at, from[pass] + vector + offset, read);
        const u32* const words = (const u32*)from[pass] + (vector + offset) * (FP32 ? 1 : 2);
        bytes[pass][offset / LANES] = !read ? uint2{} : FP32 ? uint2{__ldg(words)} : __ldg((const uint2*)words);
      });
    }
    UNROLL for (int pass = 0; pass < PASSES && WIDENS; pass++) {
      in_pass(pass, [&](u32 at, int offset, bool) { store_vector(at, widen_fp8(bytes[pass][offset / LANES])); });
    }
  }

 private:
  const To to;
  const int row, vector, count;

  // Calls `visit(address, offset, read)` for each of the thread's vectors in one of its rows.
  template <class Visit>
  DEV void in_pass(int pass, Visit visit) const {
    if (ROWS % STEP != 0 && row + pass * STEP >= ROWS) return;
    constexpr bool MOVES = STEP == 4 || STEP % 8 == 0;  // whether a cursor can move from pass to pass
    const auto own = to.cursor(MOVES ? row : row + pass * STEP, vector);
    for_each_vector<COLUMNS, USED>(vector, [&](int offset, bool used) {
      visit(own.moved(MOVES ? pass * STEP : 0, offset), offset, used && pass * STEP < count - row);
    });
  }
};

// For a number of rows and of threads that only the launch knows. It fills a MULTIPLE of rows.
template <int USED, int MULTIPLE, int COLUMNS>
DEV void load_rows(Matrix<COLUMNS> to, const uint4* first, i64 stride, int count) {
  constexpr int LANES = lanes_to_a_row(Matrix<COLUMNS>::VECTORS);
  const int step = blockDim.x / LANES, vector = threadIdx.x % LANES, rows = ceil_div(count, MULTIPLE) * MULTIPLE;
  const uint4* from = first + threadIdx.x / LANES * stride + vector;
  // Warpgroups take a multiple of eight rows at a time, which leaves a thread's place in the swizzle as it is.
  auto own = to.cursor(threadIdx.x / LANES, vector);
  NO_UNROLL for (int row = threadIdx.x / LANES; row < rows; row += step, from += step * stride) {
    if (!WARPGROUPS) own = to.cursor(row, vector);
    for_each_vector<COLUMNS, USED>(
        vector, [&](int offset, bool used) { copy_vector(own.moved(0, offset), from + offset, used && row < count); });
    own.at += step * to.PITCH;
  }
}

// Brings a span's rows of one head into L2, by `threads` threads.
template <int USED>
DEV void prefetch_rows(const Strided& from, Span span, int head, u32 thread, int threads) {
  NO_UNROLL for (int row = thread; row < span.length; row += threads) {
    const uint4* const start = from.at(span.entry, span.start + row, head);
    UNROLL for (int vector = 0; vector < USED * ITEM_BYTES / 16; vector += 4) prefetch_l2(start + vector);
  }
}
