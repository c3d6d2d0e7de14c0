// The gradients of keys and values, which every chunk of a stream adds to.
#pragma once
#include "pack.hpp"
#include "prefetcher.hpp"
#include "turns.hpp"

// A gradient while it is being summed in fp32. A 16-bit tensor holds the upper halves of the sums until the last turn
// rounds them, so the extra memory is only that of the lower halves.
struct KeySums {
  Tensor result;
  char* lower_halves;  // laid out like `result`; unused if that is fp32, and under a Selection

  // Adds `part`, (kBlock, shape.padded), and clears it for the next block. The finished sum is multiplied by `factor`.
  NOINLINE void add(const Stream& stream, i64 block, Turn turn, float* part, Shape shape, float factor) const {
    int count = lesser<i64>(stream.keys.length - block * kBlock, kBlock), dim = shape.dim;
    for (int key = 0; key < count; ++key) {
      Row row = stream.key_row(result, block * kBlock + key);
      Row lower = {lower_halves + (row.data - result.data), 1, 2};
      for (int column = 0; column < dim; column += kLanes) {
        Vec sum = load(part + key * shape.pitch + column);
        if (!turn.first) {
          sum += row.is_fp32() ? read(row, column, dim)
                               : (Vec)(halves(row, column, dim) << 16 | halves(lower, column, dim));
        }
        if (turn.last || row.is_fp32()) {
          write(row, column, dim, turn.last ? sum * factor : sum);
        } else {
          write_bits(row, column, dim, low_halves((Bits)sum >> 16));
          write_bits(lower, column, dim, low_halves((Bits)sum));
        }
      }
    }
    __builtin_memset(part, 0, round_up(count, kRowUnit) * shape.pitch * sizeof(float));
  }

  // Gives `prefetcher` the rows that `add` will touch: at most 2 * kBlock.
  template <int kCapacity>
  INLINE void announce(Prefetcher<kCapacity>& prefetcher, const Stream& stream, i64 block, Shape shape) const {
    const Row first = stream.key_row(result, block * kBlock);
    const int count = lesser<i64>(stream.keys.length - block * kBlock, kBlock), bytes = shape.dim * first.item_bytes;
    const i64 apart = result.row_stride * first.item_bytes;
    prefetcher.add(first.data, apart, count, bytes);
    if (!first.is_fp32()) prefetcher.add(lower_halves + (first.data - result.data), apart, count, bytes);
  }

  void clear(const Stream& stream, Range keys, Shape shape) const {
    for (i64 key = keys.begin; key < keys.end; ++key) {
      __builtin_memset(stream.key_row(result, key).data, 0, shape.dim * result.item_bytes);
    }
  }

 private:
  static INLINE Bits halves(Row row, int column, int dim) {
    const u16* from = (const u16*)row.data + column;
    return zero_extend(column + kLanes <= dim ? *(const Shorts*)from
                                              : load_first<Shorts>((const char*)from, 2 * (dim - column)));
  }
};

struct BackwardCall : Problem {
  Tensor out, d_out;
  RowValues stats;  // of pairs: see ForwardCall
  RowValues d_lse;  // the data may be null
  Tensor dq;
  KeySums dk, dv;
  Extents extents;
};
