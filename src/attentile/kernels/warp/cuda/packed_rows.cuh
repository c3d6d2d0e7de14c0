// A tile whose rows are `height` queries of `fan` heads each. Those heads share their keys.
#pragma once
#include "loading.cuh"
#include "numbering.cuh"

struct Packing {
  Divisor fan;
  int height;

  // What a row of the tile stands for. One that is left over gets a query past the end.
  DEV int query(const Tile& tile, int row) const {
    return row < height * fan.value ? tile.row + fan.quotient(row) : tile.outer.length;
  }
  DEV int head(const Tile& tile, int row) const { return tile.head * fan.value + fan.take(row); }

  // Loads the tile's rows of the queries, or of something laid out as they are.
  template <int ROWS, int USED, int THREADS, int COLUMNS>
  DEV void load(Matrix<COLUMNS> to, const Strided& from, const Tile& tile) const {
    const Span span = tile.outer;
    const Loader<ROWS, COLUMNS, USED, THREADS> loader(to, threadIdx.x, min(span.length - tile.row, height) * fan.value);
    loader.gather([&](int row) { return from.at(span.entry, span.start + query(tile, row), head(tile, row)); });
  }
};
