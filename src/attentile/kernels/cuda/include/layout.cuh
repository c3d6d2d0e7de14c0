// Where sequences lie in global memory. Mirrors core/layout.py; job.py gives these structs their values.
// Every value read from an index tensor is clamped, so a bad one cannot lead outside the tensors. checks.cuh finds it.
#pragma once
#include "variant.cuh"

template <class T>
DEV int clamp(T x, int low, int high) {
  return (int)min(max(x, (T)low), (T)high);
}

// An optional int32 or int64 vector.
struct Index {
  const char* data;
  int stride, item_bytes;  // both in bytes

  DEV explicit operator bool() const { return ARRAYS && data != nullptr; }
  // The low word, which is all of any valid row, length or page number.
  DEV int operator[](int i) const { return __ldg((const int*)(data + (i64)i * stride)); }
  DEV i64 wide(int i) const { return item_bytes == 8 ? __ldg((const i64*)(data + (i64)i * stride)) : (*this)[i]; }
};

// Rows `start` to `start + length` of batch entry `entry`.
struct Span {
  int entry, start, length;
};

// Queries, or keys and values.
struct Side {
  Index offsets, skips, lengths, positions;
  int rows;  // of a batch entry

  // A negative one counts as too large, which leaves the sequences before it their rows.
  DEV int offset(int sequence) const { return min((u32)offsets[sequence], (u32)rows); }

  DEV Span owned(int sequence) const {
    if (!offsets) return {sequence, 0, rows};
    const int start = offset(sequence);
    return {0, start, max(offset(sequence + 1), start) - start};
  }

  DEV Span used(int sequence) const {
    Span span = owned(sequence);
    if (skips) {
      const int skip = clamp(skips[sequence], 0, span.length);
      span.start += skip, span.length -= skip;
    }
    if (lengths) span.length = clamp(lengths[sequence], 0, span.length);
    return span;
  }

  // Scratch is laid out in slots of `height` rows, and each sequence starts a new one.
  DEV int first_slot(int sequence, int height) const {
    return offsets ? offset(sequence) / height + sequence : sequence * ceil_div(rows, height);
  }
  // The sequence that a slot belongs to, if any does.
  DEV int sequence_of(int slot, int height, int batch) const {
    if (!offsets) return slot / ceil_div(rows, height);
    int low = 0, high = batch;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_slot(middle, height) <= slot ? low : high) = middle;
    }
    return low;
  }

  // Calls `visit(span)` for this block's share of the rows that no sequence uses.
  template <class Visit>
  DEV void for_each_gap(int batch, Visit visit) const {
    const auto visit_share = [&](int entry, int first, int end, int share, int shares) {
      const int length = ceil_div(end - first, shares), start = min(first + length * share, end);
      visit(Span{entry, start, min(length, end - start)});
    };
    if (offsets) visit_share(0, offset(batch), rows, blockIdx.x, gridDim.x);
    if (!skips && !lengths) return;
    // One warp would take longer over a long gap than the whole grid takes over the attention.
    const u32 shares = max(min(gridDim.x, 512u) / batch, 1u);
    NO_UNROLL for (u32 item = blockIdx.x; item < 2 * batch * shares; item += gridDim.x) {
      const bool after = item / shares >= batch;
      const int sequence = item / shares - after * batch;
      const Span all = owned(sequence), kept = used(sequence);
      const int first = after ? kept.start + kept.length : all.start;
      visit_share(all.entry, first, after ? all.start + all.length : kept.start, item % shares, shares);
    }
  }
};

// The sequence of a packed side that a slot belongs to, if any does. The warp tries 32 at once.
DEV int find_sequence(const Side& side, int slot, int height, int batch) {
  int first = 0;
  NO_UNROLL for (int count = batch; count > 1;) {
    const int step = ceil_div(count, 32), own = first + lane() * step;
    const bool reached = lane() == 0 || (own < batch && side.first_slot(own, height) <= slot);
    first += (31 - __clz(__ballot_sync(WARP, reached))) * step, count = step;
  }
  return first;
}

// Keys in pages. The keys' Side then counts the slots of a sequence's pages, and a page is an entry of K and V.
struct PageTable {
  Index numbers;     // along a row
  i64 row_stride;    // in bytes
  int pages, slots;  // of the pool, and of a page

  DEV Index row(int sequence) const {
    return {numbers.data + sequence * row_stride, numbers.stride, numbers.item_bytes};
  }
  DEV int clamped(int page) const { return clamp(page, 0, pages - 1); }
};

struct Layout {
  Side queries, keys;
  i64 lower, upper;         // the band, of key position - query position
  int batch, heads, group;  // `group` query heads share a key head

  DEV const Side& outer() const { return KEYS_OUTER ? keys : queries; }
  DEV const Side& inner() const { return KEYS_OUTER ? queries : keys; }

  DEV Origin origin(int sequence) const {
    const int key = keys.positions ? keys.positions[sequence] : 0;
    return {sequence, key + (int)shift(sequence, queries.used(sequence).length, keys.used(sequence).length), key};
  }

  // The position of a sequence's first query, less that of its first key.
  DEV i64 shift(int sequence, int query_length, int key_length) const {
    if (!queries.positions) return key_length - query_length;
    return queries.positions.wide(sequence) - (keys.positions ? keys.positions.wide(sequence) : 0);
  }

  // The index of a span's first row in an (entries, heads, rows) tensor, such as the LSE.
  DEV u32 row_index(Span span, int head) const { return ((u32)span.entry * heads + head) * queries.rows + span.start; }
};
