// The decode kernel's parameters and shared memory, and the warpgroups that feed it.
// Keys are gathered 16 bytes at a time, so pages may be of any size. What lies past a sequence's end arrives as zeros.
#pragma once
#include "checks.cuh"
#include "decode_schedule.cuh"

// An item that was cut, as the thread block with its first part leaves it for the merge.
struct alignas(16) Cut {
  int parts;  // 0 if the block started none
  int head, row;
  Span queries;
  float unit;  // of its tops
};

// If PREFIXES: what the pass over shared prefixes has done. Its results have all queries in one entry.
struct Earlier {
  const int* skipped;  // each sequence's first blocks
  Results results;
};

struct Parameters {
  Strided q, k, v;
  Layout layout;
  PageTable table;  // without numbers, keys are not paged
  Division division;
  int dim;
  u32 table_lines, query_lines;  // of 128 bytes, from their starts, that are worth prefetching
  Results results;
  Earlier earlier;
  Report report;
  const float* sinks;  // may be null
  Scales k_scales, v_scales;
  Target partial;    // fp32 (slots, rows, 1, dim): outputs that are not yet normalised
  float2* progress;  // [slot][row]: their Softmax::progress
  Cut* cuts;         // [thread block]
  bool* faulty;      // for each warp that looks: whether it found a bad index value
  int blocks;
  float scale;
  Dropout dropout;
  alignas(64) Hooks hooks;
};
static_assert(sizeof(Parameters) - (sizeof(Hooks) + 63) / 64 * 64 == PARAMETER_BYTES);

// Eight threads share a row of keys, 16 bytes each a round, and each thread serves four rows.
constexpr int ELEMENTS = FP8 ? 16 : 8, K_ROUNDS = ceil_div(D, 8 * ELEMENTS), V_ROUNDS = ceil_div(DV, 8 * ELEMENTS);
// FP8 waits in RAW stages to be widened, except latent keys, which leave shared memory no room for those. With two
// thread blocks to a multiprocessor there are no registers for a warpgroup that only widens.
constexpr bool RAW = FP8 && !LATENT, WIDENER = RAW && BLOCKS == 1, LOADER_WIDENS = RAW && !WIDENER;
constexpr int THREADS = WIDENER || LATENT ? 384 : 256;
static_assert(BN == 64);

struct Shared {
  Matrix<64, D> q[Q_STAGES];
  Matrix<BN, D> k[STAGES];
  Optional<!LATENT, Matrix<BN, DV>, STAGES> v;
  Optional<RAW, uint4[4][K_ROUNDS + V_ROUNDS][128], RAW_STAGES> raw;  // as the threads loaded them
  Optional<LATENT, uint4[128], 5> weights;                            // and factors, in register order
  Ring<Piece> queue;
  Stretch stretch;
  Barriers<Q_STAGES> q_barriers;
  Barriers<STAGES> kv_barriers;
  Barriers<RAW_STAGES> raw_barriers;

  DEV void init() {
    queue.barriers.init(1, THREADS / 32);
    q_barriers.init(128, 4), kv_barriers.init(FP8 ? 4 : 128, LATENT ? 8 : 4);
    if (WIDENER) raw_barriers.init(128, 4);
  }
};

DEV int served_row(int i) { return threadIdx.x % 128 / 8 + 16 * i; }
DEV int served_vector(int round) { return 8 * round + threadIdx.x % 8; }
template <int ROWS, int COLUMNS>
DEV u32 served_address(const Matrix<ROWS, COLUMNS>& x, int i, int round) {
  return x.vector_address(served_row(0), served_vector(0)) + 16 * 128 * i + x.PANEL_BYTES * round;
}

// The address that the lane for served row `i` holds, in the lower or the upper half of the warp.
DEV const uint4* served_source(const uint4* own, int i, int upper) {
  return (const uint4*)__shfl_sync(WARP, (u64)own, 16 * upper + 4 * i + lane() / 8) + served_vector(0);
}
// The row whose address this lane works out, for the lanes that serve it.
DEV int located_row() { return 4 * warp_in_group() + lane() % 4 + lane() % 16 / 4 * 16; }

// The packed row in a row of the product. The first 32 are the upper halves of the warps' rows, and when there are no
// more, the softmax leaves out the lower halves.
DEV int packed_row(int row) { return row / 8 % 2 * 32 + row / 16 * 8 + row % 8; }

DEV void load_queries(const Parameters& p, const Piece& piece, Matrix<64, D>& to) {
  const u32 row = piece.row + packed_row(located_row()), query = row / p.layout.group;
  const uint4* const own =
      p.q.at(piece.outer.entry, piece.outer.start + query, piece.head * p.layout.group + row % p.layout.group);
  const int rows = piece.outer.length * p.layout.group - piece.row;
  NO_UNROLL for (int i = 0; i < 4; i++) {
    const uint4* const from = served_source(own, i, 0);
    const int columns = packed_row(served_row(i)) < rows ? p.dim - 8 * served_vector(0) : 0;
    UNROLL for (int round = 0; round < to.PANELS; round++) {
      copy_or_clear(served_address(to, i, round), from + 8 * round, 64 * round < columns);
    }
  }
}

// Finds one row of each block in turn: of K in the lower half of a warp, and of V in the upper. It looks up the page
// a block ahead, so that no copy waits for the table.
class Locator {
 public:
  DEV Locator(const Parameters& p, const Piece& piece, int block)
      : p(p), table(p.table.row(piece.sequence)), keys(piece.inner), key(block * BN + located_row()) {
    const Strided& tensor = lane() < 16 || LATENT ? p.k : p.v;
    base = tensor.at(0, 0, piece.head), entry_stride = tensor.strides[0], row_stride = tensor.strides[1];
    look_up();
  }

  DEV const uint4* next() {
    const uint4* const address =
        base + (p.table.numbers ? p.table.clamped(entry) : entry) * entry_stride + row * row_stride;
    key += BN;
    look_up();
    return address;
  }

 private:
  const Parameters& p;
  const Index table;
  const Span keys;
  const uint4* base;
  i64 entry_stride, row_stride;
  u32 key, entry, row;

  DEV void look_up() {
    const u32 used = min(key, keys.length - 1), index = used / p.table.slots;
    entry = keys.entry, row = keys.start + used;
    if (p.table.numbers) entry = table[index], row = used - index * p.table.slots;
  }
};

// Copies a block into a stage. `rows` of it lie in the sequence.
DEV void load_block(const Parameters& p, Shared& shared, int stage, const uint4* own, int rows) {
  const auto copy = [&](int upper, int dim, auto& to, int rounds) {
    UNROLL for (int i = 0; i < 4; i++) {
      const uint4* const from = served_source(own, i, upper);
      const int columns = served_row(i) < rows ? dim - ELEMENTS * served_vector(0) : 0;
      UNROLL for (int round = 0; round < rounds; round++) {
        const auto& raw = shared.raw[stage][i][upper * K_ROUNDS + round][threadIdx.x];
        copy_or_clear(FP8 ? address(&raw) : served_address(to, i, round), from + 8 * round,
                      8 * ELEMENTS * round < columns);
      }
    }
  };
  copy(0, p.dim, shared.k[FP8 ? 0 : stage], K_ROUNDS);
  if (!LATENT) copy(1, p.results.out.dim, shared.v[FP8 ? 0 : stage], V_ROUNDS);
}

// Eight FP8 values become a row's 16 bytes number `vector`.
template <bool BRAIN, int COLUMNS>
DEV void widen_half(Matrix<BN, COLUMNS>& to, uint2 x, int i, int vector) {
  const uint2 low = widen_fp8<BRAIN>(x.x), high = widen_fp8<BRAIN>(x.y);
  store_vector(to.vector_address(served_row(0), vector) + 16 * 128 * i, {low.x, low.y, high.x, high.y});
}

// Widens one round of the thread's row `i`.
template <bool BRAIN, int COLUMNS>
DEV void widen_vector(Matrix<BN, COLUMNS>& to, uint4 x, int i, int round) {
  const bool swapped = threadIdx.x & 4;  // these lanes write to the next panel, and so start with the other banks
  UNROLL for (int second = 0; second < 2; second++) {
    const int own = 2 * served_vector(round) + (second != swapped);
    if (2 * round + 2 > to.PANELS && own >= 8 * to.PANELS) continue;
    widen_half<BRAIN>(to, own % 2 ? uint2{x.z, x.w} : uint2{x.x, x.y}, i, own);
  }
}

template <bool BRAIN, int COLUMNS>
DEV void widen_block(Matrix<BN, COLUMNS>& to, const uint4 (&raw)[4][K_ROUNDS + V_ROUNDS][128], int first_round) {
  UNROLL for (int round = 0; round < ceil_div(COLUMNS, 128); round++) {
    uint4 x[4];
    UNROLL for (int i = 0; i < 4; i++) x[i] = raw[i][first_round + round][threadIdx.x % 128];
    UNROLL for (int i = 0; i < 4; i++) widen_vector<BRAIN>(to, x[i], i, round);
  }
}

// Latent FP8 keys wait in the registers, half a block of them, and the next block in L2. A thread asks for one of its
// rows whenever it has widened another. They serve as the values too, so the weights keep the queries' type. Rows past
// the sequence's end repeat its last key.
class HeldBlock {
 public:
  DEV HeldBlock(const Parameters& p, const uint4* first) : p(p), own(first) {
    UNROLL for (int i = 0; i < ROWS; i++) fetch(own, i);
  }

  DEV void ask_for(const uint4* next) const {
    if (lane() < 16) bulk_prefetch(next, p.dim);
  }

  DEV void widen(Matrix<BN, D>& to, const uint4* next) {
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int round = 0; round < ROUNDS; round++) widen_vector<BF16>(to, held[i % ROWS][round], i, round);
      widen_half<BF16>(to, ends[i % ROWS], i, served_vector(2 * ROUNDS));
      fetch(i + ROWS < 4 ? own : next, (i + ROWS) % 4);
    }
    own = next;
  }

 private:
  static constexpr int ROWS = 2;                            // of a thread's four
  static constexpr int ROUNDS = LATENT ? K_ROUNDS - 1 : 1;  // whole ones. Half of one is left.
  const Parameters& p;
  const uint4* own;
  uint4 held[ROWS][ROUNDS];
  uint2 ends[ROWS];

  // Columns past the head dim repeat its last ones, and meet zeros in the queries.
  DEV void fetch(const uint4* block, int i) {
    const uint4* const row = served_source(block, i, 0) - served_vector(0);
    const int last = unhoisted(p.dim / 16 - 1);
    UNROLL for (int round = 0; round < ROUNDS; round++) held[i % ROWS][round] =
        __ldcg(row + min(served_vector(round), last));
    ends[i % ROWS] = __ldcg((const uint2*)row + min(served_vector(2 * ROUNDS), 2 * last + 1));
  }
};

// Turns the block in a raw stage into 16 bits, which is exact; the scales are applied to the scores and to the output.
// Keys take the queries' type. Values always become fp16, which is a third of the work, and the weights follow them.
DEV void widen(Shared& shared, Pipe<STAGES>& kv, int stage) {
  kv.wait_free();
  widen_block<BF16>(shared.k[kv.stage()], shared.raw[stage], 0);
  widen_block<false>(shared.v[kv.stage()], shared.raw[stage], K_ROUNDS);
  kv.publish();
}

DEV void widen_all(Shared& shared) {
  Pipe<RAW_STAGES> raw(shared.raw_barriers);
  Pipe<STAGES> kv(shared.kv_barriers);
  shared.queue.for_each([&](const Piece& piece) {
    NO_UNROLL for (int left = uniform(piece.end - piece.first); left > 0; left--) {
      raw.wait(), widen(shared, kv, raw.stage()), raw.release();
    }
  });
}

// Loads a piece's blocks a few ahead of widening them. A thread widens what it loaded, and so waits for no other.
template <class KeysPipe>
DEV void load_and_widen(const Parameters& p, Shared& shared, KeysPipe& kv, Locator& locator, int blocks, int rows) {
  NO_UNROLL for (u32 step = 0; step < blocks + RAW_STAGES - 1; step++) {
    if (step < blocks) load_block(p, shared, step % RAW_STAGES, locator.next(), rows - step * BN);
    commit_copies();
    if (step + 1 >= RAW_STAGES) wait_for_copies_but<RAW_STAGES - 1>(), widen(shared, kv, (step + 1) % RAW_STAGES);
  }
}

// Looks through this warp's share of the index tensors, for `merge`. It runs while the last keys are on their way.
DEV void look_for_faults(const Parameters& p) {
  if (!p.report.mailbox) return;
  const u32 warp = warp_in_group() * gridDim.x + blockIdx.x;
  bool found = false;
  for_each_fault(p.layout, p.table, warp, 4 * gridDim.x, [&](int, int) { found = true; });
  if (lane() == 0) p.faulty[warp] = found;
}

// The first warp also schedules.
DEV void load(const Parameters& p, Shared& shared) {
  Pipe<Q_STAGES> q(shared.q_barriers);
  Pipe<WIDENER ? RAW_STAGES : STAGES> pipe(WIDENER ? address(&shared.raw_barriers) : address(&shared.kv_barriers));
  const Pieces pieces(p.layout, p.division, p.earlier.skipped, shared.stretch);
  const bool schedules = uniform(threadIdx.x < 32);
  if (schedules) pieces.start();
  for (Pipe<Ring<Piece>::SLOTS> queue(shared.queue.barriers);; __syncwarp(), queue.release()) {
    Piece& piece = shared.queue.tiles[queue.stage()];
    if (schedules) {
      queue.wait_free();
      if (lane() == 0) pieces.next(piece);
      Pipe<Ring<Piece>::SLOTS>(queue).publish();
    }
    queue.wait();
    if (uniform(piece.order) == STOP) break;
    const int first = uniform(piece.first), end = uniform(piece.end), length = uniform(piece.inner.length);
    if (first >= end) continue;
    Locator locator(p, piece, first);
    const auto give_queries = [&] { q.wait_free(), load_queries(p, piece, shared.q[q.stage()]), q.publish_copies(); };
    if (!LATENT) give_queries();  // latent ones have one stage, which the last piece still holds
    if constexpr (LOADER_WIDENS) {
      load_and_widen(p, shared, pipe, locator, end - first, length - first * BN);
    } else if constexpr (FP8 && LATENT) {
      give_queries();
      HeldBlock held(p, locator.next());
      NO_UNROLL for (int left = end - first; left > 0; left--) {
        const uint4* const next = locator.next();
        held.ask_for(next);
        pipe.wait_free(), held.widen(shared.k[pipe.stage()], next), pipe.publish();
      }
    } else {
      NO_UNROLL for (int block = first; block < end; block++) {
        const uint4* const own = locator.next();
        pipe.wait_free();
        load_block(p, shared, pipe.stage(), own, length - block * BN);
        pipe.publish_copies();
        if (LATENT && block == first) give_queries();
      }
    }
  }
  if (schedules) p.results.clear_unused(p.layout);
  look_for_faults(p);
  wait_for_copies();
}

// The page table and the queries are needed only once the lengths are read, so an idle warpgroup asks for them now.
DEV void prefetch_first_needs(const Parameters& p) {
  const u32 line = blockIdx.x * 128 + threadIdx.x % 128;
  if (line < p.table_lines) prefetch_l2(p.table.numbers.data + 128 * line);
  if (line < p.query_lines) prefetch_l2(p.q.data + 8 * line);
}
