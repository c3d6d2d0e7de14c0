// Divides decoding evenly among the thread blocks, whatever the lengths, with no planning call and no atomics.
//
// An item is 64 packed rows (query * group + head in the group) of one key head of one sequence. A team of thread
// blocks takes neighbouring items side by side, so that it reads whole tokens and shares them in L2. All teams' work
// lies on one line, a unit for each block of keys and one more for each start, and every team takes an equal stretch.
#pragma once
#include "schedule.cuh"

// If TOKENS, the layout's sequences are the call's queries. See tokens.py.
struct Tokens {
  int rows;           // to an entry of q and of the results
  const int* owners;  // each query's real sequence
};

struct Division {
  int few;        // sequences with more queries than this are left to the forward kernel
  int team_bits;  // a team has 2^team_bits thread blocks
  u32 teams;
  int key_heads;
  int split;  // whether an item may be cut. If not, a sequence's result does not depend on the rest of the batch.
  Tokens tokens;

  DEV int team() const { return 1 << team_bits; }
};

// A thread block's part of an item: the Tile's `head` is the key head, and its `row` is packed.
struct Piece : Tile {
  int parts;    // into how many the item is cut
  bool starts;  // whether this is the first

  // Of the partial results. A thread block can cut short only its first piece and its last.
  DEV int slot() const { return 2 * blockIdx.x + starts; }
};

// Where a thread block stands on the line. It lies in shared memory, to leave the registers to the loads.
struct Stretch {
  u64 from, to, at;  // `at` is where the current round starts
  u64 share;         // units to a team,
  u32 longer;        // and how many teams take one more
  int sequence, round;
};

// Run by a whole warp.
class Pieces {
 public:
  DEV Pieces(const Layout& layout, const Division& division, const int* skipped, Stretch& stretch)
      : layout(layout), division(division), skipped(skipped), stretch(stretch) {}

  DEV void start() const {
    u64 total = 0;
    _Pragma("unroll 2") for (int sequence = lane(); sequence < layout.batch; sequence += 32) total += cost(sequence);
    total = ((u64)__reduce_add_sync(WARP, u32(total >> 24)) << 24) + __reduce_add_sync(WARP, (u32)total & 0xffffff);
    const u32 teams = division.teams;
    const u64 share = total / teams;
    const u32 longer = total - share * teams;
    const u64 from = team() * share + min(team(), longer), to = from + share + (team() < longer);
    u64 at = from < to ? 0 : to;
    const int sequence = from < to ? find(from, at) : 0;
    if (lane() == 0) stretch = {from, to, at, share, longer, sequence, 0};
  }

  // Run by the first lane alone. Gives STOP after the last.
  DEV void next(Piece& result) const {
    auto [from, to, at, share, longer, sequence, round] = stretch;
    while (at < to) {
      Piece piece;
      piece.sequence = sequence;
      const int row_tiles = measure(piece), units = piece.end - piece.first + 1;
      const int items = row_tiles * division.key_heads;
      if (round * division.team() >= items) {
        sequence++, round = 0;
        continue;
      }
      if (at + units <= from) round = (from - at) / units, at += (u64)round * units;
      const u64 start = at, end = at += units;
      const int item = round++ * division.team() + (blockIdx.x & division.team() - 1);
      piece.starts = start >= from;
      if (item >= items || !(division.split || piece.starts)) continue;

      piece.head = row_tiles == 1 ? item : item / row_tiles;
      piece.row = (item - piece.head * row_tiles) * 64, piece.parts = piece.starts;
      if (division.split && end > to) {
        piece.end -= end - to;
        const bool among_longer = end <= longer * (share + 1);
        if (piece.starts) piece.parts += (end - 1 - (among_longer ? 0 : longer)) / (share + among_longer) - team();
      }
      if (!piece.starts) piece.first += from - start - 1;
      clip(piece);
      if (TOKENS) piece.outer = {sequence / division.tokens.rows, sequence % division.tokens.rows, 1};
      result = piece, stretch.at = at, stretch.sequence = sequence, stretch.round = round;
      return;
    }
    result.set_rowless(STOP);
  }

 private:
  const Layout& layout;
  const Division& division;
  const int* const skipped;
  Stretch& stretch;

  DEV u32 team() const { return blockIdx.x >> division.team_bits; }

  // Describes a whole sequence, and returns how many items each of its key heads has.
  DEV int measure(Tile& tile) const {
    tile.row = 0;
    tile.describe(layout);
    if (PREFIXES) tile.first = min(tile.first + skipped[tile.sequence], tile.end);
    return tile.outer.length <= division.few ? ceil_div(tile.outer.length * layout.group, 64) : 0;
  }

  DEV u64 cost(int sequence) const {
    Tile tile;
    tile.sequence = sequence;
    const int items = measure(tile) * division.key_heads;
    return (u64)(items + division.team() - 1 >> division.team_bits) * (tile.end - tile.first + 1);
  }

  // The sequence that holds `unit`. Moves `at` to where it starts.
  DEV int find(u64 unit, u64& at) const {
    if (unit == 0 || layout.batch == 1) return 0;
    for (int base = 0;; base += 32) {
      const u64 end = at + running_sum(base + lane() < layout.batch ? cost(base + lane()) : 0);
      const int passed = __popc(__ballot_sync(WARP, end <= unit));
      if (passed > 0) at = __shfl_sync(WARP, end, passed - 1);
      if (passed < 32) return base + passed;
    }
  }

  // Leaves out the blocks that only the sequence's other queries see.
  DEV void clip(Piece& piece) const {
    if (piece.outer.length * layout.group <= 64) return;
    const int start = piece.row / layout.group + piece.lower, stop = (piece.row + 63) / layout.group + piece.upper + 1;
    piece.first = max(piece.first, max(start, 0) / BN), piece.end = min(piece.end, ceil_div(max(stop, 0), BN));
  }
};
