// Brings rows into the L2 cache while the products run.
//
// Rows lie too far apart for the hardware to see them coming. A core follows only a couple of dozen misses, so asking
// for a block of them at once would stall it for as long as reading them does.
#pragma once
#include "block_rows.hpp"
#include "tile.hpp"

constexpr int kLine = 64;  // bytes

template <int kCapacity>
class Prefetcher {
 public:
  // Forgets the rows that it has not reached.
  INLINE void clear() { next_ = count_ = 0; }

  INLINE void add(const char* row, int bytes) { rows_[count_++] = {row, row + bytes}; }
  INLINE void add(const BlockRows& block, int dim) {
    add_each(block.count, dim * kKeyBytes, [&](int key) INLINED { return block.rows[key]; });
  }
  INLINE void add(const Tensor& tensor, const Stream& stream, const Tile& tile, int dim) {
    const char* first = tensor.at(stream.queries.entry, stream.queries.start + tile.first_query, 0).data;
    const i64 row_bytes = tensor.row_stride * tensor.item_bytes, head_bytes = tensor.head_stride * tensor.item_bytes;
    add_each(tile.rows, dim * tensor.item_bytes,
             [&](int row) INLINED { return first + tile.query[row] * row_bytes + tile.head[row] * head_bytes; });
  }
  // Rows that lie `apart` bytes from each other.
  INLINE void add(const char* first, i64 apart, int count, int bytes) {
    add_each(count, bytes, [&](int row) INLINED { return first + row * apart; });
  }

  // The first rows of a stream that has no tiles yet: at most kTile.
  INLINE void add_queries(const Tensor& tensor, const Stream& stream, int dim) {
    const int queries = lesser(stream.queries.length, kTile / stream.group);
    for (i64 head = stream.first_head; queries > 0 && head < stream.first_head + stream.group; ++head) {
      add(tensor.at(stream.queries.entry, stream.queries.start, head).data, tensor.row_stride * tensor.item_bytes,
          queries, dim * tensor.item_bytes);
    }
  }

  // Paces the rows so that this many calls of `advance` ask for them all.
  INLINE void spread(int calls) { pace_ = ceil_div(count_, greater(calls, 1)); }

  INLINE void advance() {
    if (next_ == count_) return;
    const int begin = next_, end = next_ = lesser(begin + pace_, count_);
    for (int row = begin; row < end; ++row) {
      const auto [first, past] = rows_[row];
      for (const char* line = first - (u64)first % kLine; line < past; line += kLine) __builtin_prefetch(line, 0, 2);
    }
  }

 private:
  // Any store may alias a member, so a loop that counted in count_ would wait for memory at each row.
  template <class Start>
  INLINE void add_each(int count, int bytes, Start start) {
    auto* to = rows_ + count_;
    count_ += count;
    for (int row = 0; row < count; ++row) {
      const char* first = start(row);
      to[row] = {first, first + bytes};
    }
  }

  struct {
    const char *first, *past;
  } rows_[kCapacity];
  int next_ = 0, count_ = 0, pace_ = 0;
};
