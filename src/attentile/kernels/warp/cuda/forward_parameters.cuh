// What the forward's kernels take.
#pragma once
#include "checks.cuh"
#include "cuts.cuh"
#include "lists.cuh"
#include "packed_rows.cuh"

struct Parameters {
  Strided q, k, v;
  Layout layout;
  Numbering tiles;
  Divisor sharers;  // how many of the tiles' heads have the same key head
  Packing packing;  // unless FEW, only its height counts
  Divisor tile_heads;
  Lists lists;
  int held_keys;   // by the short kernel. A multiple of BN, unless no sequence has more.
  Cuts cuts;       // if FEW, `cuts.most` tiles divide the same keys
  Numbering rows;  // of `merge`
  PageTable table;
  Divisor page_slots;
  Scales k_scales, v_scales;  // if the pages are FP8
  Results results;
  const float* sinks;
  float scale;
  Report report;
  Dropout dropout;
  TileMap map;
  alignas(64) Hooks hooks;

  DEV float exponent_scale() const { return SCORE_HOOK ? LOG2E : scale; }
  DEV float unit() const { return SCORE_HOOK ? 1.f : scale * LN2; }
};
static_assert(sizeof(Parameters) - (sizeof(Hooks) + 63) / 64 * 64 == PARAMETER_BYTES);
