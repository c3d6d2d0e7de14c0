// A Selection's lists, as selection.cu sorts them: blocks of keys in rising order, and then -1.
//
// A tile's queries and heads all have the same list. Its blocks are of the keys that the list names, laid end to end,
// and a table in shared memory says which key each column of a block is.
#pragma once
#include "numbering.cuh"
#include "shared_matrix.cuh"

struct Lists {
  const int* data;  // (entries, heads, lists, length)
  int heads, lists, length;
  Divisor sharers;  // query heads to one of those heads
  int query_block;
  Divisor tiles;  // to a list
  Divisor key_block;
};

// The lists turned about, where each query has its own: what listed_backward.cu leaves for choosers_backward.cu.
struct Choosers {
  u32* bits;     // (entries, heads of the lists, blocks, words): a bit for each row of q that chose the block
  float4* rows;  // (entries, rows, heads): top, log-sum in base 2, delta, and the query's number in its sequence
  int blocks, words;

  DEV u32* of(const Lists& lists, int entry, int head, int block) const {
    return bits + (((i64)entry * lists.heads + lists.sharers.quotient(head)) * blocks + block) * words;
  }
};

constexpr int TABLE_BYTES = LISTED ? 2 * BN * 4 : 0;  // this block's and the next one's

class List {
 public:
  // Describes a tile of `height` queries whose row is, so far, its slot in a Numbering of single rows. That ends with
  // its list. `head` is its first. Run by a whole warp.
  DEV List(const Lists& lists, const Layout& layout, Tile& tile, int height, int head) : lists(lists) {
    if (!LISTED) return;
    int number = tile.row;
    tile.row = 0, tile.describe(layout);
    int start = number, stop = number + 1;
    if (layout.queries.offsets) {
      number = min(number + tile.outer.start, lists.lists - 1);
    } else {
      const int place = lists.tiles.take(number), first = number * lists.query_block - tile.outer.start;
      start = first + place * height, stop = min(start + height, first + lists.query_block);
    }
    tile.row = max(start, 0), tile.outer.length = min(tile.outer.length, stop);
    blocks =
        lists.data +
        (((i64)tile.outer.entry * lists.heads + lists.sharers.quotient(head)) * lists.lists + number) * lists.length;
    origin = layout.keys.positions ? layout.keys.positions[tile.sequence] : 0;
    keys = tile.inner.length, count = count_blocks();
    tile.first = 0, tile.end = ceil_div(count * lists.key_block.value, BN);
  }

  // Fills the table of a block. A column that is no key gets -1.
  DEV void tabulate(u32 table, int block) const {
    NO_UNROLL for (int column = threadIdx.x; column < BN; column += blockDim.x) {
      int place = block * BN + column;
      const int within = lists.key_block.take(place);
      const i64 key = place < count ? (i64)__ldg(blocks + place) * lists.key_block.value + within - origin : -1;
      store_word(table + 4 * column, key >= 0 && key < keys ? key : -1);
    }
  }

  // Run by the whole thread block, for a tile of one query.
  DEV void tell(const Choosers& choosers, const Tile& tile, int head) const {
    const u32 row = tile.outer.start + tile.row;
    NO_UNROLL for (int place = threadIdx.x; place < count; place += blockDim.x) {
      atomicOr(choosers.of(lists, tile.outer.entry, head, __ldg(blocks + place)) + row / 32, 1u << row % 32);
    }
  }

 private:
  const Lists& lists;
  const int* blocks;
  int origin, keys, count;

  // The warp tries 32 places at once.
  DEV int count_blocks() const {
    int known = 0;
    NO_UNROLL for (int left = lists.length; left > 0;) {
      const int step = ceil_div(left, 32), last = known + (lane() + 1) * step - 1;
      const u32 empty = __ballot_sync(WARP, last >= lists.length || __ldg(blocks + last) < 0);
      known += (empty ? __ffs(empty) - 1 : 32) * step, left = empty ? step - 1 : 0;
    }
    return known;
  }
};

DEV int listed_key(u32 table, int column) { return load_word(table + 4 * (column % BN)); }

// Sets to -inf the columns that are no key, and what the band denies the thread's two queries.
template <int C>
DEV void mask_listed(float (&s)[C], const Tile& tile, int2 queries, u32 table) {
  UNROLL for (int own = 0; own < C / 2; own++) {
    const int i = own / 2 * 4 + own % 2, key = listed_key(table, own_column(i));
    UNROLL for (int r = 0; r < 2; r++) {
      const int query = r ? queries.y : queries.x;
      if (key < max(query + tile.lower, 0) || key > query + tile.upper || query >= tile.outer.length)
        s[i + 2 * r] = -INF;
    }
  }
}
