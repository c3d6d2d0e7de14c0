// Where the band and the sequence's ends cut a warpgroup's 64 outer rows.
#pragma once
#include "mask.cuh"
#include "matrix.cuh"

// The first column that all of HEIGHT outer rows from `row` on keep. Rows past the end do not count.
template <int HEIGHT>
DEV int common_start(const Tile& tile, int row) {
  return min(row + HEIGHT, tile.outer.length) - 1 + tile.lower;
}

// The blocks of N columns that HEIGHT outer rows from `row` on all keep whole, along with `margin` columns after them.
template <int N, int HEIGHT = 64>
DEV Blocks interior(const Tile& tile, int row, int margin) {
  const int start = max(common_start<HEIGHT>(tile, row), 0),
            stop = min(row + tile.upper + 1, tile.inner.length) - margin;
  return {uniform(max(ceil_div(start, N), tile.first)), uniform(max(stop, 0) / N)};
}

// Whether those rows keep nothing of a block of N columns.
template <int N, int HEIGHT = 64>
DEV bool beyond(const Tile& tile, int row, int block) {
  return uniform(block * N > row + HEIGHT - 1 + tile.upper || block * N + N <= row + tile.lower ||
                 row >= tile.outer.length);
}

// Whether the band keeps all that the sequence has of a block, for those rows.
template <int N, int HEIGHT = 64>
DEV bool only_ends(const Tile& tile, int row, int block) {
  return uniform(common_start<HEIGHT>(tile, row) <= block * N && row + tile.upper >= tile.inner.length - 1);
}

// Sets to -inf the columns from `count` on. Most of a block usually lies before that, and is left alone.
template <int C>
DEV void mask_end(float (&s)[C], int count) {
  const int own = count - lane() % 4 * 2;
  UNROLL for (int start = C - 8; start >= 0; start -= 8) {
    if (count >= 2 * start + 16) return;
    UNROLL for (int i = start; i < start + 8; i++) s[i] = i / 4 * 8 + i % 2 < own ? s[i] : -INF;
  }
}

template <int C>
DEV void mask_edges(float (&s)[C], const Tile& tile, int row, int block) {
  mask_edges(s, tile, int2{row + own_row(0), row + own_row(1)}, block * 2 * C);
}
