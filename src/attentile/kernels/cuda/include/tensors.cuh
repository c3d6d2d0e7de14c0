// Moves tiles between a block and the (entries, rows, heads, dim) tensors of a call, never past a sequence's end.
#pragma once
#include "layout.cuh"

// An input that is read 16 bytes at a time, with its first three strides in that unit.
struct Strided {
  const uint4* data;
  i64 strides[3];

  DEV const uint4* at(u32 entry, u32 row, u32 head) const {
    return data + entry * strides[0] + row * strides[1] + head * strides[2];
  }
};

// A float for each sequence and key head, or 1 if there is none.
struct Scales {
  const float* data;
  int strides[2];

  DEV float of(int sequence, int head) const {
    return data ? __ldg(data + (i64)sequence * strides[0] + (i64)head * strides[1]) : 1.f;
  }
};

// As fp32, or in the element type.
DEV void store_four(char* to, float4 x, int item_bytes) {
  if (item_bytes == 4) *(float4*)to = x;
  if (item_bytes == 2) *(uint2*)to = {pack(x.x, x.y), pack(x.z, x.w)};
}

// A contiguous result, of the element type or of fp32, written straight from registers. `dim` is a multiple of 8,
// or of 4 if the elements are fp32 themselves.
struct Target {
  char* data;
  int rows, heads, dim, item_bytes;  // `rows` lie between two entries

  DEV char* at(int entry, int row, int head) const {
    return data + (u64)(((u32)entry * rows + row) * heads + head) * (u32)(dim * item_bytes);
  }

  // Writes one of the thread's two accumulator rows, times `factor`, to row `row` of `span`. Called by whole warps.
  template <int N>
  DEV void store(const float (&x)[N], int half, float factor, Span span, int row, int head, int column = 0) const {
    if (FP32 || item_bytes == 4) return store_fp32(x, half, factor, span, row, head, column);
    char* const start = at(span.entry, span.start + row, head) + 2 * column;
    const int columns = row < span.length ? dim - column : 0;
    const auto pair = [&](int j) { return scaled_pair(x, j, half, factor); };
    UNROLL for (int j = 0; j < N / 4; j += 4) {
      u32 r[4];
      UNROLL for (int i = 0; i < 4; i++) r[i] = j + i < N / 4 ? pack(pair(j + i).x, pair(j + i).y) : 0;
      // A 4 x 4 transpose among the row's four lanes gives each of them 16 adjacent bytes.
      exchange(r[0], r[1], 1), exchange(r[2], r[3], 1), exchange(r[0], r[2], 2), exchange(r[1], r[3], 2);
      const bool held = j + 4 <= N / 4 || j + lane() % 4 < N / 4;
      if (held && 8 * j < columns - lane() % 4 * 8) ((uint4*)start)[j + lane() % 4] = {r[0], r[1], r[2], r[3]};
    }
  }

  // The next two take the arguments of the first `store`, and are for fp32 alone.
  template <int N>
  DEV void store_fp32(const float (&x)[N], int half, float factor, Span span, int row, int head, int column = 0) const {
    for_each_pair<N>(span, row, head, column, [&](int j, float2* to) { *to = scaled_pair(x, j, half, factor); });
  }

  // Adds to `kept` times what is there. The reads go in batches, since none may pass a write.
  template <int N>
  DEV void blend(float kept, const float (&x)[N], int half, float factor, Span span, int row, int head) const {
    UNROLL for (int j = 0; j < N / 4; j += 8) {
      float2 old[8] = {};
      for_each_pair<32>(span, row, head, 8 * j, [&](int i, float2* from) { old[i] = *from; });
      for_each_pair<32>(span, row, head, 8 * j, [&](int i, float2* to) {
        const float2 own = scaled_pair(x, min(j + i, N / 4 - 1), half, factor);
        *to = {old[i].x * kept + own.x, old[i].y * kept + own.y};
      });
    }
  }

  // Brings `count` rows into L2. Called by a whole warp.
  DEV void prefetch(Span span, int row, int count, int head) const {
    NO_UNROLL for (int own = row + lane(); own < min(row + count, span.length); own += 32) {
      NO_UNROLL for (int i = 0; i < dim * item_bytes; i += 128) prefetch_l2(at(span.entry, span.start + own, head) + i);
    }
  }

  DEV void store(float4 x, Span span, int row, int head, int column) const {
    store_four(at(span.entry, span.start + row, head) + column * item_bytes, x, item_bytes);
  }

  // Sets every head of a span to 0, or with `spoilt` to NaN, which all ones is in any type. Called by a whole warp.
  DEV void fill(Span span, bool spoilt = false) const {
    const u32 bits = spoilt ? ~0u : 0;
    uint4* const end = (uint4*)at(span.entry, span.start + span.length, 0);
    NO_UNROLL for (uint4* to = (uint4*)at(span.entry, span.start, 0) + lane(); to < end; to += 32) {
      *to = {bits, bits, bits, bits};
    }
  }

  DEV void clear_row(Span span, int row, int head) const {
    uint4* const start = (uint4*)at(span.entry, span.start + row, head);
    NO_UNROLL for (int i = 0; i < dim * item_bytes / 16; i++) start[i] = {};
  }

  template <int N>
  DEV static float2 scaled_pair(const float (&x)[N], int j, int half, float factor) {
    return {x[4 * j + 2 * half] * factor, x[4 * j + 2 * half + 1] * factor};
  }

  // A Pair is two of the tensor's elements.
  template <int N, class Pair = float2, class Visit>
  DEV void for_each_pair(Span span, int row, int head, int column, Visit visit) const {
    Pair* const start = (Pair*)at(span.entry, span.start + row, head) + column / 2 + lane() % 4;
    const int columns = row < span.length ? dim - column - (FP32 ? lane() % 4 * 2 : 0) : 0;
    UNROLL for (int j = 0; j < N / 4; j++) {
      if (8 * j < columns) visit(j, start + 4 * j);
    }
  }

 private:
  // The lower lane of each pair gives its `high` for the upper lane's `low`.
  DEV static void exchange(u32& low, u32& high, int distance) {
    const bool upper = lane() & distance;
    const u32 received = __shfl_xor_sync(WARP, upper ? low : high, distance);
    low = upper ? received : low, high = upper ? high : received;
  }
};

// What a forward writes.
struct Results {
  Target out;
  float* lse;     // (entries, heads, out.rows); may be null
  float2* stats;  // like the LSE; may be null

  DEV u32 index(Span span, int row, int head) const {
    return ((u32)span.entry * out.heads + head) * out.rows + span.start + row;
  }
  DEV void set(u32 index, float row_lse, float top, float log_sum) const {
    if (lse) lse[index] = row_lse;
    if (stats) stats[index] = {top, log_sum};
  }

  // Gives a span's rows an output of 0 and an LSE of -inf, or with `spoilt`, NaN for both. Called by a whole warp.
  DEV void fill(Span span, bool spoilt) const {
    const float row_lse = spoilt ? __int_as_float(~0) : -INF;
    out.fill(span, spoilt);
    NO_UNROLL for (int head = 0; head < out.heads && span.length > 0; head++) {
      NO_UNROLL for (int row = lane(); row < span.length; row += 32) set(index(span, row, head), row_lse, 0.f, row_lse);
    }
  }

  // Makes NaN of one row, which need not be a multiple of 16 bytes.
  DEV void spoil(int entry, int row, int head) const {
    set(index({entry}, row, head), __int_as_float(~0), 0.f, __int_as_float(~0));
    NO_UNROLL for (int i = 0; i < out.dim * out.item_bytes / 2; i++)((short*)out.at(entry, row, head))[i] = -1;
  }

  // Fills this block's share of the rows that no sequence uses. Called by a whole warp.
  DEV void clear_unused(const Layout& layout) const {
    layout.queries.for_each_gap(layout.batch, [&](Span gap) { fill(gap, false); });
  }
};
