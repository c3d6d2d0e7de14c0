// The backward's shared memory, and the steps of a tile.
#pragma once
#include "backward_parameters.cuh"

constexpr int ROLE_THREADS = 32 * WARPS, WARP_KEYS = 16 * STACK;
static_assert(BN == WARPS * WARP_KEYS);

constexpr bool WAITS = STAGES == 1 && !HELD;  // whether the first role waits for its loads at every step

DEV u32 role_thread() { return threadIdx.x % ROLE_THREADS; }
DEV int warp_key() { return role_thread() / 32 * WARP_KEYS; }  // its first in the tile
DEV void sync_roles() { named_sync(0, 2 * ROLE_THREADS); }

// A value for each score of a step. It passes between two threads with the same place in their roles, and so lies in
// the order of their registers.
template <bool WIDE>
struct Handover {
  static constexpr int VECTORS = BM / (WIDE ? 8 : 16), BYTES = BN * BM * (WIDE ? 4 : 2);
  u32 start;

  DEV void write(const float (&x)[BM / 2], int m) const {
    UNROLL for (int j = 0; j < VECTORS; j++) {
      const auto word = [&](int i) {
        if constexpr (WIDE)
          return __float_as_uint(x[4 * j + i]);
        else
          return pack(x[8 * j + 2 * i], x[8 * j + 2 * i + 1]);
      };
      store_vector(at(m, j), {word(0), word(1), word(2), word(3)});
    }
  }

  DEV void read(float (&x)[BM / 2], int m) const {
    UNROLL for (int j = 0; j < VECTORS; j++) {
      const uint4 all = load_vector(at(m, j));
      const u32 words[4] = {all.x, all.y, all.z, all.w};
      UNROLL for (int i = 0; i < 4; i++) {
        if constexpr (WIDE)
          x[4 * j + i] = __uint_as_float(words[i]);
        else
          x[8 * j + 2 * i] = unpack(words[i]).x, x[8 * j + 2 * i + 1] = unpack(words[i]).y;
      }
    }
  }

 private:
  DEV u32 at(int m, int j) const { return start + 16 * ((m * VECTORS + j) * ROLE_THREADS + role_thread()); }
};

// The inputs of one step.
struct Stage {
  static constexpr int BYTES = BM * (Matrix<D>::PITCH + Matrix<DV>::PITCH + 16);
  Matrix<D> q;
  Matrix<DV> d_out;
  u32 terms;  // a vector to a query

  DEV explicit Stage(u32 start) : q{start}, d_out{q.start + BM * q.PITCH}, terms(d_out.start + BM * d_out.PITCH) {}

  // Of the query that an accumulator's element `i` has.
  DEV float2 top_and_log_sum(int i) const { return load_pair(terms + 16 * own_column(i)); }
  DEV float delta(int i) const { return __uint_as_float(load_word(terms + 16 * own_column(i) + 8)); }
};

struct Shared {
  static constexpr int V = BN * Matrix<D>::PITCH, DS = V + BN * Matrix<DV>::PITCH,
                       WEIGHTS = DS + BN * Matrix<BM>::PITCH;
  static constexpr int PRODUCTS = WEIGHTS + Handover<WIDE_WEIGHTS>::BYTES;
  static constexpr int FIRST_STAGE = PRODUCTS + (HANDS_PRODUCTS ? Handover<true>::BYTES : 0);
  static_assert(FIRST_STAGE + STAGES * Stage::BYTES == SHARED_BYTES);

  DEV static Matrix<D> k() { return {shared_start()}; }
  DEV static Matrix<DV> v() { return {shared_start() + V}; }
  DEV static Matrix<BM> ds() { return {shared_start() + DS}; }  // keys by queries
  DEV static Handover<WIDE_WEIGHTS> weights() { return {shared_start() + WEIGHTS}; }
  DEV static Handover<true> products() { return {shared_start() + PRODUCTS}; }
  DEV static Stage stage(int count) { return Stage(shared_start() + FIRST_STAGE + count % STAGES * Stage::BYTES); }
  // If SUMS: the sum of dS over the thread block's sequences, for each block of queries. The launch adds room for them.
  DEV static Handover<true> sums(int block) { return {shared_start() + SHARED_BYTES + block * Handover<true>::BYTES}; }
};

// A block of queries of one head.
struct Step {
  int block, head;
  bool partial;

  // Of element `i` of the thread's warp tile `m`.
  DEV static int key(const Tile& tile, int m, int r) { return tile.row + warp_key() + 16 * m + 8 * r + lane() / 4; }
  DEV Site site(const Tile& tile, int m, int i) const {
    return tile.origin.site(head, block * BM + own_column(i), key(tile, m, half(i)));
  }
};

// Walks a tile's blocks, and takes each for all of its heads.
class Steps {
 public:
  DEV Steps(const Parameters& p, const Tile& tile) : walk(tile, p.map), first_head(tile.head * p.fan), fan(p.fan) {}

  DEV bool done() const { return walk.done(); }
  DEV Step current() const { return {walk.block, first_head + member, walk.partial()}; }
  DEV void advance() {
    if (++member == fan) member = 0, walk.advance();
  }

 private:
  Walk walk;
  const int first_head, fan;
  int member = 0;
};
