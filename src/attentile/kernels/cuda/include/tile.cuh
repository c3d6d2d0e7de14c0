// A tile is some rows of one head of one sequence on the outer side, with the blocks of the inner side that the band
// and the mask leave to them. The forward's outer side is the queries; the backward's is the keys.
#pragma once
#include "tile_map.cuh"

constexpr bool TILE_MAP = MASK_HOOK && MAPPED;

enum Order : int {
  WORK,
  REDO,  // forward: the tile again, without the frozen max
  IDLE,  // nothing to do, but more may follow
  STOP,
};

struct alignas(16) Tile {
  Order order;
  int first, end;  // inner blocks, walked from the last; both 0 if there are none
  int row;         // the first outer row
  Span outer;
  int head;
  Span inner;
  int sequence;
  int lower, upper;  // the band, of inner row - outer row
  u32 failed;        // a bit for each warp that asks for a REDO,
  u32 redone;        // and for each that asked for this one
  int part;          // backward: the head of dK and dV that it writes
  Origin origin;
  u32 inner_index;    // of its sequence's first InnerRecord
  u32 map_index;      // of its OuterRecord
  int share, shares;  // which of the thread blocks that share these rows it is for, and how many there are
  MapWord last_word;  // the one that holds block `end - 1`

  DEV void set_rowless(Order kind) { order = kind, first = end = 0; }

  // Fills in the rest from `sequence` and `row`.
  DEV void describe(const Layout& layout, int height = OUTER_ROWS) {
    const int rows = (outer = layout.outer().used(sequence)).length;
    const int columns = (inner = layout.inner().used(sequence)).length;
    const i64 shift = layout.shift(sequence, KEYS_OUTER ? columns : rows, KEYS_OUTER ? rows : columns);
    const int low = clamp(KEYS_OUTER ? -(layout.upper + shift) : layout.lower + shift, -rows, columns);
    const int high = clamp(KEYS_OUTER ? -(layout.lower + shift) : layout.upper + shift, -rows, columns);
    const int start = max(row + low, 0), stop = min(min(row + height, rows) + high, columns);
    const bool any = start < stop && low <= high;
    order = WORK, lower = low, upper = high;
    first = any ? start / INNER_ROWS : 0, end = any ? ceil_div(stop, INNER_ROWS) : 0;
    if (MASK_HOOK || SCORE_HOOK || DROPOUT) origin = layout.origin(sequence);
  }

  // Makes `cuts` heads into one, whose tiles divide the sequence's blocks. All tiles of a sequence cut at the same
  // places.
  DEV void cut(u32 cuts) {
    part = head;
    if (cuts == 1) return;
    const int blocks = ceil_div(ceil_div(inner.length, INNER_ROWS), cuts), start = head % cuts * blocks;
    head /= cuts, first = max(first, start), end = min(end, start + blocks);
    if (first >= end) set_rowless(WORK);
  }

  // Leaves out the empty blocks at both ends.
  DEV void narrow(const Layout& layout, const TileMap& map) {
    map_index = map.outer_index(layout, sequence, head) + row / OUTER_ROWS;
    inner_index = map.inner_index(layout, sequence, head);
    const Blocks kept = map.outer[map_index].kept;
    first = max(first, kept.first), end = min(end, kept.end);
    if (first >= end) return set_rowless(WORK);
    last_word = map.row(map_index)[(end - 1) / 32];
  }

  // Keeps one of `count` equal stretches of its blocks. Under a mask, that may end in empty ones.
  DEV void keep_stretch(u32 place, u32 count, const TileMap& map) {
    const u32 blocks = end - first;
    end = first + blocks * (place + 1) / count, first += blocks * place / count;
    if (first >= end) return set_rowless(WORK);
    if (TILE_MAP) last_word = map.row(map_index)[(end - 1) / 32];
  }
};

// Steps through a tile's blocks from the last to the first, past the empty ones. Run by a whole warp.
class Walk {
 public:
  const int first;
  int block;

  DEV Walk(const Tile& tile, const TileMap& map)
      : first(uniform(tile.first)), block(uniform(tile.end) - 1), tile(tile), map(map) {
    if (TILE_MAP) take(tile.last_word);
  }

  DEV bool done() const { return block < first; }
  DEV bool last() const { return block == first; }
  DEV bool partial() const { return TILE_MAP ? word.partial >> block % 32u & 1 : MASK_HOOK; }

  DEV void advance() {
    if (!TILE_MAP || last()) {
      block--;
      return;
    }
    const u32 below = word.kept & ((1u << block % 32u) - 1);
    const int start = block & ~31;
    block = max(below ? start + 31 - __clz(below) : min(word.before, start - 1), first);
    if (block < start) take(map.row(tile.map_index)[block / 32u]);
  }

 private:
  const Tile& tile;
  const TileMap& map;
  MapWord word;

  // The ends of a stretch are visited even if they are empty, and must then be masked.
  DEV void take(MapWord x) {
    word = {(u32)uniform(x.kept), (u32)uniform(KEYS_OUTER ? x.partial : x.partial | ~x.kept), uniform(x.before)};
  }
};
