// Attention for few queries, which is bound by reading the keys and values. The queries of all heads that share a key
// head are packed into the rows of one product, and long sequences are cut among thread blocks and merged afterwards.
//
// One warpgroup loads and one computes. A third may widen FP8, or, if the values are the LATENT keys' first columns,
// take the second half of the output.
#include "decode_merge.cuh"
#include "edges.cuh"

constexpr int COLUMNS = LATENT ? DV / 2 : DV;  // of the output, to a warpgroup
// With a stage to spare, the wait for a block's values is put off until the next block's scores are issued.
constexpr bool DEFERS = STAGES > 2;

// Of a thread, where there are three warpgroups.
constexpr int LOADER_REGISTERS = FP8 && LATENT ? 120 : 96, FIRST_REGISTERS = FP8 && LATENT ? 208 : 224;

enum NamedBarrier { WEIGHTS_WRITTEN = 1, WEIGHTS_READ };

class Consumer {
 public:
  DEV Consumer(const Parameters& p, Shared& shared)
      : p(p), shared(shared), q(shared.q_barriers), kv(shared.kv_barriers), owed(shared.kv_barriers) {}

  DEV void attend() {
    if (threadIdx.x == 128) p.cuts[blockIdx.x] = {};
    shared.queue.for_each([&](const Piece& piece) {
      const Row rows[2] = {row(piece, 0), row(piece, 1)};
      // The softmax applies the scale's magnitude, unless that is extreme or a score function has to see it.
      const float scale = p.scale * p.k_scales.of(owner(piece), piece.head);
      const bool moderate = fabsf(scale) >= SMALLEST_FLOAT && fabsf(scale) <= LARGEST_FLOAT / 2;
      const float unit = !SCORE_HOOK && moderate ? fabsf(scale) : 1.f;
      const bool scaled = !SCORE_HOOK && uniform(unit != scale);
      const bool halved = uniform(piece.outer.length * p.layout.group - piece.row <= 32);
      float o[COLUMNS / 2] = {};
      Softmax softmax;
      const int first = uniform(piece.first), end = uniform(piece.end);
      NO_UNROLL for (int block = first; block < end; block++) {
        float s[BN / 2];
        u32 weights[BN / 4];
        if (block == first) q.wait();
        kv.wait(), fence_async_shared();
        issue_abt(s, shared.q[q.stage()], 0, shared.k[kv.stage()]), mma_commit();
        const MaskBits<BN / 2> bits(MASK_HOOK, p.hooks, [&](int i) { return site(piece, rows, block, i); });

        mma_wait<0>(), pin(s), pin(o);
        if (DEFERS && block != first) owed.release();
        if (block == end - 1) q.release();
        if (scaled) {
          UNROLL for (int i = 0; i < BN / 2; i++) s[i] *= moderate ? -1.f : scale;
        }
        shape_scores(s, scale, bits, piece, rows, block);
        halved ? softmax.step<1>(s, unit * LOG2E) : softmax.lazy_step(s, unit * LOG2E);
        drop_out(s, piece, rows, block);
        pack<BF16 && !RAW>(weights, s);
        if (LATENT) send(weights, softmax.carry);
        rescale(o, softmax.carry);
        issue_values(o, weights, 0);
        if (!DEFERS) mma_wait<0>(), pin(o), owed.release();
      }
      mma_wait<0>(), pin(o);
      if (DEFERS && first < end) owed.release();
      if (PREFIXES && uniform(piece.starts && p.earlier.skipped[piece.sequence] > 0))
        add_prefix(o, softmax, piece, rows);

      float factors[2];
      UNROLL for (int r = 0; r < 2; r++) {
        const float2 progress = softmax.progress(r);
        factors[r] = p.v_scales.of(owner(piece), piece.head) * (DROPOUT ? p.dropout.scale : 1.f);
        if (piece.parts == 1) {
          factors[r] *= conclude(p, progress, unit, piece.outer, rows[r], lane() % 4 == 0);
        } else if (packed_row(own_row(r)) < p.partial.rows) {
          p.progress[piece.slot() * p.partial.rows + packed_row(own_row(r))] = progress;
        }
      }
      if (LATENT) send({}, factors);
      write(o, factors, piece, 0);
      if (threadIdx.x == 128 && piece.parts > 1)
        p.cuts[blockIdx.x] = {piece.parts, piece.head, piece.row, piece.outer, unit};
    });
  }

  DEV void take_second_half() {
    named_arrive(WEIGHTS_READ, 256);
    shared.queue.for_each([&](const Piece& piece) {
      float o[COLUMNS / 2] = {}, factors[2];
      u32 weights[BN / 4];
      NO_UNROLL for (int left = uniform(piece.end - piece.first); left > 0; left--) {
        kv.wait(), fence_async_shared();
        receive(weights, factors);
        rescale(o, factors);
        issue_values(o, weights, COLUMNS);
        mma_wait<0>(), pin(o), owed.release();
      }
      receive(weights, factors);
      write(o, factors, piece, COLUMNS);
    });
  }

 private:
  const Parameters& p;
  Shared& shared;
  Pipe<Q_STAGES> q;
  Pipe<STAGES> kv, owed;  // the next stage to read, and the next to release

  DEV Row row(const Piece& piece, int r) const { return Row(p.layout, piece.head, piece.row + packed_row(own_row(r))); }

  DEV int owner(const Piece& piece) const {
    return TOKENS && FP8 ? p.division.tokens.owners[piece.sequence] : piece.sequence;
  }

  // Takes in the results over the sequence's shared prefix.
  DEV void add_prefix(float (&o)[COLUMNS / 2], Softmax& softmax, const Piece& piece, const Row (&rows)[2]) const {
    const Results& earlier = p.earlier.results;
    const Span span = {0, piece.outer.entry * p.layout.queries.rows + piece.outer.start, piece.outer.length};
    UNROLL for (int r = 0; r < 2; r++) {
      const auto [query, head] = rows[r];
      if (query >= span.length) continue;
      const float2 stats = earlier.stats[earlier.index(span, query, head)];
      float2 theirs[COLUMNS / 8] = {};
      earlier.out.for_each_pair<COLUMNS / 2>(span, query, head, 0, [&](int j, float2* from) { theirs[j] = *from; });
      const float factor = softmax.absorb(r, stats, p.scale);
      UNROLL for (int j = 0; j < COLUMNS / 8; j++) {
        float* const own = o + 4 * j + 2 * r;
        own[0] = own[0] * softmax.carry[r] + theirs[j].x * factor,
        own[1] = own[1] * softmax.carry[r] + theirs[j].y * factor;
      }
    }
    __syncwarp();
  }

  DEV static Site site(const Piece& piece, const Row (&rows)[2], int block, int i) {
    const Row own = half(i) ? rows[1] : rows[0];
    return piece.origin.site(own.head, own.query, block * BN + own_column(i));
  }

  DEV void shape_scores(float (&s)[BN / 2], float scale, const MaskBits<BN / 2>& bits, const Piece& piece,
                        const Row (&rows)[2], int block) const {
    const auto modify = [&](int i, float& x) { x = p.hooks.score(site(piece, rows, block, i), x, scale); };
    if (SCORE_HOOK) for_each_score<BN / 2>(modify, s);
    bits.apply(s);
    const int start = piece.outer.length - 1 + piece.lower, stop = min(piece.upper + 1, piece.inner.length);
    if (uniform(block * BN < start || (block + 1) * BN > stop))
      mask_edges(s, piece, int2{rows[0].query, rows[1].query}, block * BN);
  }

  DEV void drop_out(float (&s)[BN / 2], const Piece& piece, const Row (&rows)[2], int block) const {
    DropoutKeys<BN> dropout(
        p.dropout, [&](i64 seed, int r) { return query_key(seed, piece.origin, rows[r].head, rows[r].query); },
        [&](i64 seed, int column) { return key_key(seed, piece.origin, block * BN + column); });
    UNROLL for (int i = 0; i < BN / 2; i++) s[i] = dropout.keeps(i) ? s[i] : 0.f;
  }

  DEV void issue_values(float (&o)[COLUMNS / 2], u32 (&weights)[BN / 4], int column) {
    LATENT ? issue_add_ab(o, weights, shared.k[kv.stage()], column / 64)
           : issue_add_ab(o, weights, shared.v[kv.stage()]);
    mma_commit(), kv.advance();
  }

  DEV void write(const float (&o)[COLUMNS / 2], const float (&factors)[2], const Piece& piece, int column) const {
    const bool whole = uniform(piece.parts == 1);
    const Span partial = {piece.slot(), 0, min(piece.outer.length * p.layout.group - piece.row, 64)};
    UNROLL for (int r = 0; r < 2; r++) {
      if (uniform(32 * r + 8 * warp_in_group() >= partial.length)) return;
      const Row own = row(piece, r);
      (whole ? p.results.out : p.partial)
          .store(o, r, factors[r], whole ? piece.outer : partial, whole ? own.query : packed_row(own_row(r)),
                 whole * own.head, column);
    }
  }

  // From each thread of the first half to its twin in the second.
  DEV void send(const u32 (&weights)[BN / 4], const float (&factors)[2]) {
    named_sync(WEIGHTS_READ, 256);
    UNROLL for (int j = 0; j < 4; j++) {
      shared.weights[j][threadIdx.x % 128] = {weights[4 * j], weights[4 * j + 1], weights[4 * j + 2],
                                              weights[4 * j + 3]};
    }
    ((float2*)shared.weights[4])[threadIdx.x % 128] = {factors[0], factors[1]};
    named_arrive(WEIGHTS_WRITTEN, 256);
  }

  DEV void receive(u32 (&weights)[BN / 4], float (&factors)[2]) {
    named_sync(WEIGHTS_WRITTEN, 256);
    UNROLL for (int j = 0; j < 4; j++)((uint4*)weights)[j] = shared.weights[j][threadIdx.x % 128];
    *(float2*)factors = ((float2*)shared.weights[4])[threadIdx.x % 128];
    named_arrive(WEIGHTS_READ, 256);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) decode(const __grid_constant__ Parameters p) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_last_kernel(), start_next_kernel();
  const int group = uniform(threadIdx.x / 128);
  if (group == 1) prefetch_first_needs(p);
  if (group == 0) {
    if (THREADS > 256) shrink_registers<LOADER_REGISTERS>();
    load(p, shared);
  } else if (group == 1) {
    if (THREADS > 256) grow_registers<FIRST_REGISTERS>();
    Consumer(p, shared).attend();
  } else if (THREADS > 256) {
    grow_registers<504 - LOADER_REGISTERS - FIRST_REGISTERS>();
    LATENT ? Consumer(p, shared).take_second_half() : widen_all(shared);
  }
}
