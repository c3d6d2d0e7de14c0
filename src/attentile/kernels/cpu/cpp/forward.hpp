// The forward: online softmax over blocks of keys.
//
// Everything is held transposed, S^T = K Q^T and O^T += V^T P^T, so that lanes run along queries and the softmax needs
// no reduction across lanes.
#pragma once
#include "frozen.hpp"
#include "hooks.hpp"
#include "lists.hpp"
#include "normalise.hpp"
#include "pack.hpp"
#include "prefetcher.hpp"
#include "schedule.hpp"

class Forward {
 public:
  using Call = ForwardCall;
  using Job = Stream;
  using Copies = NoCopies;

  struct Shared {
    Shared(const Call&, Arena&) {}
    void prepare(const Call&) {}
  };

  Forward(const Call& call, const Shared&, Arena& arena)
      : call_(call), qk_(call.dim), vo_(call.value_dim), hooks_(call, arena, call.chunk_tiles, call.longest_keys) {
    k_ = arena.take(kSpan * kBlock * qk_.word_pitch);
    float* across = arena.take(kBlock / kPerWord * vo_.pitch);
    for (BlockColumns& block : v_) block = {across, vo_, arena};
    scores_ = arena.take(greater(kSpan / kPerWord, 1) * kBlock * kTile);
    tiles_ = arena.take<State>(call.chunk_tiles);
    q_floats_ = round_up(qk_.steps, kLanes) * kTile;
    q_ = arena.take(call.chunk_tiles * q_floats_);
    out_ = arena.take(call.chunk_tiles * vo_.padded * kTile);
  }

  void run(const Stream& stream, i64 chunk) {
    if (stream.decodes(stream.group)) return;
    scale_ = hooks_.changes_scores() ? 1.0f : stream.score_scale;
    Range rows = stream.chunk(chunk), blocks = blocks_of(stream.keys_of(rows));
    int tiles = ceil_div(rows.end - rows.begin, kTile);
    hooks_.enter(stream);
    for (int t = 0; t < tiles; ++t) {
      place(stream, t, rows & Range{rows.begin + t * kTile, rows.begin + (t + 1) * kTile});
    }
    for (Range span = {0, blocks.begin}; !(span = span_from(span.end, blocks)).empty();) {
      if (call_.stopped()) return;
      bool packed = false;
      for (int t = 0; t < tiles; ++t) {
        for (i64 block = span.begin; block < span.end; ++block) {
          Slice slice = hooks_.select(stream, t, tiles_[t], block);
          if (slice.empty()) continue;
          if (!packed) pack(stream, span, blocks, tiles), packed = true;
          block += visit(stream, tiles_[t], t + 1 < tiles ? &tiles_[t + 1] : nullptr, slice) - 1;
        }
      }
    }
    for (int t = 0; t < tiles; ++t) {  // those that see no key, or whose last block a mask dropped
      if (tiles_[t].stage == Stage::placed) begin(stream, tiles_[t]);
      if (tiles_[t].stage == Stage::begun) finish(stream, tiles_[t]);
    }
  }

 private:
  enum class Stage { placed, begun, finished };

  struct State : Tile {
    Stage stage;
    float* q;             // (qk_.steps, kTile) words
    float* out;           // (vo_.padded, kTile): the sum of weight * value
    Vec top[kVectors];    // the largest score so far, frozen blocks apart, before scale_
    Vec total[kVectors];  // the sum of weights, each exp(scale_ * (score - top))
  };

  struct Ahead {
    Prefetcher<2 * kSpan * kBlock + kTile> span;  // the next of K and V, or the next stream, over this span's steps
    Prefetcher<2 * kTile> rows;                   // this tile's of out and the next one's of q, within one step

    INLINE void advance() { rows.advance(), span.advance(); }
  };

  void place(const Stream& stream, int t, Range rows) {
    State& tile = tiles_[t];
    tile.place(stream, rows);
    hooks_.place(t, tile);
    tile.q = q_ + t * q_floats_;
    tile.out = out_ + t * vo_.padded * kTile;
    tile.stage = Stage::placed;
  }

  // Of the two products, in a step over a tile and a block. Roughly, if either is partly empty.
  int passes(const Stream& stream, const Tile& tile) const {
    return (lesser<i64>(stream.keys.length, kBlock) + vo_.dim) * tile.vectors / (kPassRows * kVectors);
  }

  // Spans end at fixed places, so that a row's result does not depend on its task.
  Range span_from(i64 block, Range blocks) const {
    const i64 first = hooks_.first_needed({block, blocks.end});
    return {first, lesser(round_up(first + 1, kSpan), blocks.end)};
  }
  static int slot_of(Slice slice) { return (u64)slice.first_key / kBlock % kSpan; }
  float* keys_at(int slot) const { return k_ + slot * kBlock * qk_.word_pitch; }

  NOINLINE void pack(const Stream& stream, Range span, Range blocks, int tiles) {
    moderate_ = 0;
    for (i64 block = span.begin; block < span.end; ++block) {
      const int slot = block % kSpan;
      const BlockRows values(call_, call_.v, stream, block);
      pack_along(keys_at(slot), {call_, call_.k, stream, block}, qk_);
      v_[slot].pack(values, vo_);
      if (kFreezes && values.count == kBlock) {
        moderate_ |= are_moderate(v_[slot].across, kBlock / kPerWord, vo_.pitch, vo_.padded) << slot;
      }
    }
    ahead_.span.clear();
    for (i64 block = span.end; block < lesser(span.end + kSpan, blocks.end); ++block) {
      ahead_.span.add({call_, call_.k, stream, block}, qk_.dim);
      ahead_.span.add({call_, call_.v, stream, block}, vo_.dim);
    }
    if (span.end == blocks.end && stream.leads_on(call_)) {
      const Stream next(call_, stream.index + 1);
      ahead_.span.add_queries(call_.q, next, qk_.dim);
      if (next.keys.length) {
        ahead_.span.add({call_, call_.k, next, 0}, qk_.dim), ahead_.span.add({call_, call_.v, next, 0}, vo_.dim);
      }
    }
    ahead_.span.spread((span.end - span.begin) * tiles * passes(stream, tiles_[0]));
  }

  // A tile begins at its first block and finishes at its last, so that a step can fetch the rows that those touch.
  // Returns how many blocks it took.
  NOINLINE int visit(const Stream& stream, State& tile, const State* next, Slice slice) {
    int blocks = freezable(tile, slice);
    const auto is_last = [&] { return slice.first_key + greater(blocks, 1) * kBlock >= tile.kept_by_any.end; };
    if (tile.stage == Stage::placed) begin(stream, tile);
    ahead_.rows.clear();
    if (is_last()) ahead_.rows.add(call_.out, stream, tile, vo_.dim);
    if (next && next->stage == Stage::placed) ahead_.rows.add(call_.q, stream, *next, qk_.dim);
    ahead_.rows.spread(passes(stream, tile));
    with_width(tile.vectors, [&](auto width) {
      if (blocks == 0 || !frozen_step(width, tile, slot_of(slice), blocks))
        step(width, stream, tile, slice), blocks = 1;
    });
    if (is_last()) finish(stream, tile);
    return blocks;
  }

  // How many blocks, from this slice's on, may run frozen.
  int freezable(const State& tile, Slice slice) const {
    if (!kFreezes || tile.stage == Stage::placed || slice.first_key < tile.kept_by_all.begin) return 0;
    return clamp((tile.kept_by_all.end - slice.first_key) / kBlock, 0, __builtin_ctz(~(moderate_ >> slot_of(slice))));
  }

  // Changes nothing and returns false if the scores have outgrown the shift.
  template <int kWidth>
  NOINLINE bool frozen_step(Width<kWidth>, State& tile, int slot, int blocks) {
    if constexpr (kFreezes) {
      Vec shift[kWidth], total[kWidth] = {};
      Ints sound = ~Ints{};
      UNROLL for (int v = 0; v < kWidth; ++v) {
        shift[v] = tile.top[v] * (scale_ * kLog2e);
        sound &= (shift[v] > -256.0f) & (shift[v] < 256.0f);  // or its rounding would show in the weights
      }
      if (lane_bits(~sound)) return false;
      weigh_frozen({keys_at(slot), qk_.word_pitch}, {tile.q, kTile}, blocks * kBlock, qk_.steps, scale_ * kLog2e, shift,
                   total, scores_, ahead_);
      UNROLL for (int v = 0; v < kWidth; ++v) sound &= total[v] < kHeaviest;
      if (lane_bits(~sound)) return false;
      UNROLL for (int v = 0; v < kWidth; ++v) tile.total[v] += total[v];
      add_frozen<kWidth>(v_ + slot, blocks, vo_, scores_, tile.out, ahead_);
    }
    return kFreezes;
  }

  NOINLINE void begin(const Stream& stream, State& tile) {
    tile.stage = Stage::begun;
    for (int v = 0; v < tile.vectors; ++v) {
      pack_transposed(tile.q + v * kLanes, VectorRows(call_.q, stream, tile, v), qk_, stream.query_scale);
      tile.top[v] = splat(-kInfinity);
      tile.total[v] = Vec{};
      for (int d = 0; d < vo_.padded; ++d) store(tile.out + d * kTile + v * kLanes, Vec{});
    }
  }

  template <int kWidth>
  NOINLINE void step(Width<kWidth>, const Stream& stream, State& tile, Slice slice) {
    Vec top[kWidth], carry[kWidth];
    score(tile, slice, top);
    if (hooks_.changes_scores()) hooks_.change_scores(scores_, slice);
    if (slice.masked) {
      const Stream copy = stream;  // which the stores to scores_ cannot alias
      mask(tile, slice, top, [&](int key, int v) INLINED {
        return kHooked ? hooks_.keeps(key, v) : tile.keeps(copy, slice.first_key + key, v);
      });
    } else if (hooks_.changes_scores()) {
      mask(tile, slice, top, [](int, int) INLINED { return ~Ints{}; });
    }
    softmax(tile, slice, top, carry);
    add_values(tile, slice, carry);
  }

  // scores_ = K Q^T; `new_top` becomes the new maximum. Inlined in `step`, GCC 12 keeps some of the bf16 product's sums
  // on the stack, which can cost a quarter of the forward's speed.
  template <int kWidth>
  NOINLINE void score(const State& tile, Slice slice, Vec (&new_top)[kWidth]) {
    Vec top[kWidth];
    UNROLL for (int v = 0; v < kWidth; ++v) top[v] = tile.top[v];
    float* scores = scores_;
    auto keep = [&](int key, int v, Vec s) INLINED {
      store(scores + key * kTile + v * kLanes, s);
      top[v] = maximum(s, top[v]);  // passes over a NaN, which reaches the result through its own weight
    };
    const Left keys = {keys_at(slot_of(slice)), qk_.word_pitch, 1};
    product<kWidth>(keys, {tile.q, kTile}, slice.begin, slice.end, qk_.steps, ahead_,
                    [&](int key, int v, Vec s, Vec next) INLINED { keep(key, v, s), keep(key + 1, v, next); });
    UNROLL for (int v = 0; v < kWidth; ++v) new_top[v] = top[v];
  }

  // Sets dropped scores to -inf, and takes the maximum again.
  template <int kWidth, class Keeps>
  INLINE void mask(const State& tile, Slice slice, Vec (&top)[kWidth], Keeps keeps) {
    UNROLL for (int v = 0; v < kWidth; ++v) top[v] = tile.top[v];
    for (int key = slice.begin; key < slice.end; ++key) {
      float* row = scores_ + key * kTile;
      Ints kept[kWidth];
      UNROLL for (int v = 0; v < kWidth; ++v) kept[v] = keeps(key, v);
      UNROLL for (int v = 0; v < kWidth; ++v) {
        Vec s = select(kept[v], load(row + v * kLanes), splat(-kInfinity));
        store(row + v * kLanes, s);
        top[v] = maximum(s, top[v]);
      }
    }
  }

  // Turns scores_ into weights, packed across keys. `carry` brings earlier sums to the new maximum.
  template <int kWidth>
  INLINE void softmax(State& tile, Slice slice, const Vec (&top)[kWidth], Vec (&carry)[kWidth]) {
    // Subtract first, then scale: one fused multiply-add would leave the largest of huge scores far from 0.
    const float scale = scale_ * kLog2e;
    float* scores = scores_;
    Vec shift[kWidth], total[kWidth];
    UNROLL for (int v = 0; v < kWidth; ++v) {
      shift[v] = select(top[v] == -kInfinity, Vec{}, top[v]);
      carry[v] = (tile.top[v] - shift[v]) * scale;
    }
    exp2(carry);
    UNROLL for (int v = 0; v < kWidth; ++v) {
      float* column = scores + v * kLanes;
      total[v] = Vec{};
      for (int key = slice.begin; key < slice.end; key += 4) {
        Vec p[4];
        UNROLL for (int i = 0; i < 4; ++i) p[i] = (load(column + (key + i) * kTile) - shift[v]) * scale;
        exp2(p);
        total[v] += (p[0] + p[1]) + (p[2] + p[3]);
        if (hooks_.drops_out()) {
          UNROLL for (int i = 0; i < 4; ++i) p[i] = select(hooks_.survives(key + i, v), p[i], Vec{});
        }
        UNROLL for (int i = 0; i < 4; i += 2) store_across(column, kTile, key + i, p[i], p[i + 1]);
      }
    }
    UNROLL for (int v = 0; v < kWidth; ++v) {
      tile.top[v] = top[v];
      tile.total[v] = tile.total[v] * carry[v] + total[v];
    }
  }

  // out = out * carry + V^T P^T
  template <int kWidth>
  INLINE void add_values(const State& tile, Slice slice, const Vec (&carry)[kWidth]) {
    int first = slice.begin / kPerWord, steps = slice.end / kPerWord - first;
    float* out = tile.out;
    const Left values = v_[slot_of(slice)].from(first, vo_);
    product<kWidth>(values, {scores_ + first * kTile, kTile}, 0, round_up(vo_.dim, kRowUnit), steps, ahead_,
                    [&](int d, int v, Vec sum, Vec next) INLINED {
                      float* at = out + d * kTile + v * kLanes;
                      store(at, load(at) * carry[v] + sum);
                      store(at + kTile, load(at + kTile) * carry[v] + next);
                    });
  }

  NOINLINE void finish(const Stream& stream, State& tile) {
    tile.stage = Stage::finished;
    for (int v = 0; v < tile.vectors; ++v) {
      Vec factors = normalise(call_, stream, tile, v, tile.top[v], scale_, tile.total[v]);
      write_transposed(VectorRows(call_.out, stream, tile, v), tile.out + v * kLanes, vo_,
                       factors * hooks_.dropout_scale(), tile.total[v] != 0.0f);
    }
  }

  const Call& call_;
  const Shape qk_, vo_;
  TaskHooks hooks_;
  float scale_;    // what remains to be applied to scores_
  float* k_;       // (kSpan * kBlock, qk_.steps) words
  float* scores_;  // (kBlock, kTile), or a frozen span's weights
  BlockColumns v_[kSpan];
  unsigned moderate_;  // a bit for each of them that may be weighed frozen
  State* tiles_;
  i64 q_floats_;
  float *q_, *out_;  // shared out among tiles_
  Ahead ahead_;
};

EXPORT_KERNEL(Forward)
