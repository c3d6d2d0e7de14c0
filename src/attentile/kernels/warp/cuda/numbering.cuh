// Finds a tile from its number. Every tile has a thread block of its own, and the hardware hands those out in order.
#pragma once
#include "tile.cuh"

// Divides numbers below 2^31 by multiplying: see `magic` in variants/narrowing.py.
struct Divisor {
  int value, magic, shift;

  DEV int quotient(int x) const { return __umulhi(2u * x, magic) >> shift; }
  // Gives the remainder, and leaves the quotient in `x`.
  DEV int take(int& x) const {
    const int whole = x;
    x = quotient(x);
    return whole - x * value;
  }
};

// A line is the tiles of one head: those of one sequence, or in a packed batch, of all. A section is a few lines, whose
// keys fit L2 together. Within it the longest tiles of a causal band go first, so that the blocks finish together.
struct Numbering {
  Divisor section, slots, heads;  // lines to a section, tiles to a line, and lines to a sequence
  int lines;
  int packed;

  // Sets the tile's sequence, head and row, if the number has a tile. Run by a whole warp.
  DEV bool find(Tile& tile, int number, const Side& side, int batch, int height) const {
    const int place = section.take(number), turn = slots.take(number);
    int line = number * section.value + place, slot = KEYS_OUTER ? turn : slots.value - 1 - turn;
    if (line >= lines) return false;
    tile.head = heads.take(line), tile.sequence = line;
    if (ARRAYS && packed) {
      tile.sequence = find_sequence(side, slot, height, batch);
      slot -= side.first_slot(tile.sequence, height);
    }
    tile.row = slot * height;
    return slot >= 0;
  }
};

// Whether outer rows `first` to `last`, both included, keep all of `count` inner rows from `column` on.
DEV bool keeps_all(const Tile& tile, int first, int last, int column, int count) {
  return last < tile.outer.length && column >= last + tile.lower &&
         column + count <= min(first + tile.upper + 1, tile.inner.length);
}
