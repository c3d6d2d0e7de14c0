// The ways between the tensors of a call and a block that only Hopper has.
#pragma once
#include "matrix.cuh"
#include "tensors.cuh"

// An input, read by TMA. Rows past the sequence's end and columns past the head dim arrive as zeros.
struct Source {
  TensorMap map;
  // 0: each sequence is a whole entry. Otherwise the rows from one entry to the next, and the map is ragged: its row
  // axis ends at RAGGED_ROWS, and the next two axes slide the sequence's end there (see job.py).
  int pitch;

  template <int ROWS, int COLUMNS>
  DEV void load(Matrix<ROWS, COLUMNS>& to, u32 barrier, Span span, int row, int head, int column = 0) const {
    const int3 at = coordinates(span, row);
    UNROLL for (int panel = 0; panel < to.PANELS; panel++) {
      tma_load(address(&to) + panel * to.PANEL_BYTES, map, barrier, column + 64 * panel, at.x, head, at.y, at.z);
    }
  }

  // Loads as many rows as the map's box has, into `to` from `to_row` on.
  template <int ROWS, int COLUMNS>
  DEV void load_piece(Matrix<ROWS, COLUMNS>& to, int to_row, u32 barrier, Span span, int row, int head,
                      int column) const {
    load(*(Matrix<ROWS, COLUMNS>*)(to.bytes + 128 * to_row), barrier, span, row, head, column);
  }

  // Brings into L2 what `load` will read.
  template <int COLUMNS>
  DEV void prefetch(Span span, int row, int head) const {
    const int3 at = coordinates(span, row);
    UNROLL for (int column = 0; column < COLUMNS; column += 64) tma_prefetch(map, column, at.x, head, at.y, at.z);
  }

 private:
  DEV int3 coordinates(Span span, int row) const {
    if (pitch == 0) return {row, span.entry, 0};
    return {RAGGED_ROWS - span.length + row, span.entry * pitch + span.start + span.length, RAGGED_ROWS};
  }
};

// Writes both of a thread's rows in 16 bits, as the warpgroup's 64 from `row` on. Each warp turns its columns through
// its own part of `stage`, which takes a third of the instructions that shuffles do. The 64 rows are those of FAN
// heads, one head after the other.
template <int FAN = 1, int N>
DEV void store_staged(const Target& to, const float (&x)[N], const float (&factors)[2], Matrix<64, 64>& stage,
                      Span span, int row, int head) {
  const int own = 16 * warp_in_group() + lane() / 8;
  const u64 pitch = (u64)(u32)to.heads * (u32)to.dim / 8;
  uint4* const start = (uint4*)to.at(span.entry, span.start + row + own, head) + lane() % 8;
  UNROLL for (int panel = 0; panel < ceil_div(N, 32); panel++) {
    u32 r[16] = {};
    UNROLL for (int i = 0; i < 16 && 32 * panel + 2 * i < N; i++) {
      r[i] = pack(x[32 * panel + 2 * i] * factors[i % 2], x[32 * panel + 2 * i + 1] * factors[i % 2]);
    }
    __syncwarp(), stage.write(r), __syncwarp();
    const bool inside = 64 * panel + lane() % 8 * 8 < to.dim;
    const int rows = inside ? span.length - row - own : 0;
    UNROLL for (int i = 0; i < 16; i += 4) {
      const u32 from = stage.vector_address(own + i, lane() % 8);
      if (FAN == 1) copy_out_if(i < rows, start + i * pitch + 8 * panel, from);
      const int query = (own + i) % (64 / FAN), member = (own + i) / (64 / FAN);
      uint4* const packed = (uint4*)to.at(span.entry, span.start + row + query, head + member) + lane() % 8;
      if (FAN > 1) copy_out_if(inside && row + query < span.length && member < FAN, packed + 8 * panel, from);
    }
  }
}

// Adds to an fp32 result. Takes the arguments of Target::store.
template <int N>
DEV void add_to(const Target& target, const float (&x)[N], int half, float factor, Span span, int row, int head,
                int column = 0) {
  target.for_each_pair<N>(span, row, head, column,
                          [&](int j, float2* to) { add_vector(to, Target::scaled_pair(x, j, half, factor)); });
}
