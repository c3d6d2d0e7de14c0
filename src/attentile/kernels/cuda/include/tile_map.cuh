// Which blocks a mask function leaves to each tile: a few bits a block, built by map_kernels.cuh before every call.
#pragma once
#include "layout.cuh"

// Inner blocks `first` to `end`.
struct alignas(8) Blocks {
  int first, end;
  DEV bool contains(int block) const { return first <= block && block < end; }
};

// 32 inner blocks.
struct alignas(16) MapWord {
  u32 kept;     // some score is kept
  u32 partial;  // some score may be dropped
  int before;   // the last kept block of the earlier words
};

// The ranges of the mask's terms over one outer tile or one inner block, and what the map found there.
struct OuterRecord {
  Blocks kept;  // from the first kept block to the last; {0, 0} if there is none
  Ranges<KEYS_OUTER> ranges;
};
struct InnerRecord {
  int tiles, first_tile;  // the backward's: how many tiles keep this block, and the first that does
  Ranges<!KEYS_OUTER> ranges;
};
static_assert(sizeof(OuterRecord) <= RECORD_BYTES && sizeof(InnerRecord) <= RECORD_BYTES);

// A Selection whose blocks are whole tiles, as (entries, heads, lists, words): a bit for each block of keys.
struct Chosen {
  const u32* bits;
  int heads, lists, words;
  int query_block, key_block;

  DEV bool keeps(const Layout& layout, int sequence, int head, u32 query, u32 key) const {
    const u32 list = ((u32)sequence * heads + head / (layout.heads / heads)) * lists + query / query_block;
    return bits[(u64)list * words + key / key_block / 32] >> key / key_block % 32 & 1;
  }
};

// Each array is [head][slot], with one head and one sequence standing for all if the mask cannot tell them apart.
struct TileMap {
  OuterRecord* outer;
  InnerRecord* inner;
  MapWord* words;  // [head][slot][word]; only the words that the band reaches are written
  int outer_slots, inner_slots, row_words;
  int by_sequence;
  Chosen chosen;  // if SELECTED

  DEV u32 outer_index(const Layout& layout, int sequence, int head) const {
    return (MASK_BY_HEAD ? head * outer_slots : 0) + layout.outer().first_slot(sequence * by_sequence, OUTER_ROWS);
  }
  DEV u32 inner_index(const Layout& layout, int sequence, int head) const {
    return (MASK_BY_HEAD ? head * inner_slots : 0) + layout.inner().first_slot(sequence * by_sequence, INNER_ROWS);
  }
  DEV MapWord* row(u32 outer_index) const { return words + (u64)outer_index * row_words; }
};
