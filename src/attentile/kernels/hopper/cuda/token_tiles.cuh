// What both passes over lists of single tokens share. A tile is up to 64 heads of one query, all of one key head.
#pragma once
#include "matrix.cuh"
#include "tensors.cuh"

static_assert(D == DV + 64 && DV == 512);

// As `find_rows` in selection.cu leaves them.
struct Lists {
  const int *chosen, *counts;  // for each query, `room` places for rows of k, and how many it uses
  int room;
};

struct TokenTile {
  Span query;
  int key_head, first_head, heads;  // `heads` counts on to the end of their group
  const int* list;
  int count;

  // A query's tiles have neighbouring numbers, so that they run side by side and share its keys in L2.
  DEV TokenTile(const Layout& layout, const Lists& lists, u32 key_heads, u32 number) {
    const u32 parts = ceil_div(layout.group, 64), row = number / parts / key_heads, rows = layout.queries.rows;
    key_head = number / parts % key_heads, first_head = key_head * layout.group + number % parts * 64;
    heads = layout.group - number % parts * 64;
    query = {int(row / rows), int(row % rows), 1};
    list = lists.chosen + (u64)row * lists.room, count = uniform(__ldg(lists.counts + row));
  }

  // The row of k at a place in the list, or -1.
  DEV int key(int place) const { return place < count ? __ldg(list + place) : -1; }

  // A row of the tile in q or a tensor like it, or null.
  DEV const uint4* row_of(const Strided& x, int row) const {
    return row < heads ? x.at(query.entry, query.start, first_head + row) : nullptr;
  }
};

// The row that a thread fills in round `i` of a gather. Eight threads share a row.
template <int THREADS>
DEV u32 gathered_row(int i) {
  return THREADS / 8 * i + threadIdx.x / 8;
}

// The block's first THREADS threads fill a matrix with the columns from `column` on. `locate(i)` gives the source of
// `gathered_row(i)`. If that is null, and past `dim`, the matrix gets zeros.
template <int THREADS, int ROWS, int COLUMNS, class Locate>
DEV void gather(Matrix<ROWS, COLUMNS>& to, const uint4* anywhere, int dim, Locate locate, int column = 0) {
  const u32 vector = threadIdx.x % 8, first = to.vector_address(gathered_row<THREADS>(0), vector);
  UNROLL for (int i = 0; i < 8 * ROWS / THREADS; i++) {
    const uint4* const from = locate(i);
    const int columns = from ? dim - column - 8 * (int)vector : 0;
    UNROLL for (int panel = 0; panel < to.PANELS; panel++) {
      copy_or_clear(first + 16 * THREADS * i + panel * to.PANEL_BYTES,
                    (from ? from : anywhere) + column / 8 + vector + 8 * panel, 64 * panel < columns);
    }
  }
}
