// Hands out tiles to a persistent grid. Lengths live on the device, so the work is counted there too.
#pragma once
#include "pipeline.cuh"
#include "tile.cuh"
#include "transfers.cuh"

struct Plan {
  // Tiles claimed, and blocks finished: zero before a launch, and again after it. If a forward has none, its blocks
  // take the tiles in turn.
  u32* counters;
  int heads;    // tiles for each range of outer rows
  int section;  // about how many tiles a section has,
  int tail;     // and the last one
  int few;      // sequences with no more outer rows than this are left to the decode kernel
};

// Sets up a persistent block's shared memory, and fetches the descriptors of the inputs that it will load.
template <class Shared, class... Sources>
DEV Shared& start_block(const Plan& plan, const Sources&... sources) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) (tma_prefetch_map(sources.map), ...), shared.init(plan), fence_async_shared();
  __syncthreads();
  return shared;
}

struct Section {
  int sequence, sequences, head, heads;
};

// Says how many thread blocks share each range of a sequence's outer rows.
template <int COUNT>
struct FixedShares {
  DEV int of(int) const { return COUNT; }
};

// Numbers all tiles, and finds the tile of a number. Run by a whole warp; numbers must rise from call to call.
//
// A section is up to 32 sequences, or some heads of one: few enough that what they stream stays in L2. Within it,
// tiles go out longest first under a causal band, and the last section is large, so that the blocks finish together.
// A tile's level counts from the short end of its sequence, and the levels that the same sequences reach form a run,
// which is indexed by division.
template <class Shares = FixedShares<1>>
class Scheduler {
 public:
  // `section` lies in shared memory, since a producer warp has few registers.
  DEV Scheduler(const Layout& layout, const Plan& plan, const TileMap& map, Section& section, Shares sharing = {})
      : layout(layout), plan(plan), map(map), section(section), sharing(sharing) {}

  // Claims a tile and describes it. After it returns false it must not be called again. The default order of a
  // sequence's rows is the one that starts with the longest.
  DEV bool next(Tile& tile, bool first_rows_first = KEYS_OUTER) {
    const bool counted = KEYS_OUTER || plan.counters;
    const u32 number = counted ? uniform(lane() == 0 ? atomicAdd(&plan.counters[0], 1) : 0) : turn += gridDim.x;
    while (level > 0 || next_section()) {
      if (level == 0) continue;
      const u32 members = __ballot_sync(WARP, levels >= level);
      const int floor = __reduce_max_sync(WARP, levels < level ? levels : 0);
      const u32 heads = section.heads, width = __popc(members) * heads, at = number - base;
      if (at < width * (level - floor)) {
        const u32 member = at % width / heads;
        if (levels >= level && __popc(members & ((1u << lane()) - 1)) == member) {
          const int own_level = level - 1 - at / width;
          tile.sequence = section.sequence + lane(), tile.head = section.head + at % width % heads;
          const u32 place = first_rows_first ? levels - 1 - own_level : own_level;
          tile.row = place / shares * OUTER_ROWS, tile.share = place % shares, tile.shares = shares;
        }
        __syncwarp();
        if (lane() == 0) tile.describe(layout);
        if (TILE_MAP && lane() == 0) tile.narrow(layout, map);
        __syncwarp();
        return true;
      }
      base += width * (level - floor), level = floor;
    }
    if (counted && lane() == 0 && atomicInc(&plan.counters[1], gridDim.x - 1) == gridDim.x - 1) plan.counters[0] = 0;
    return false;
  }

 private:
  static constexpr int PLENTY = 4096;
  const Layout& layout;
  const Plan& plan;
  const TileMap& map;
  Section& section;
  const Shares sharing;
  u32 turn = blockIdx.x - gridDim.x;  // the last number, without counters
  int shares = sharing.of(0);         // of this lane's sequence in it,
  int levels = 0;                     // which has a level for each share of each tile
  int level = 0;                      // the run lies below this level
  u32 base = 0;                       // the number of the run's first tile

  DEV bool next_section() {
    auto [sequence, sequences, head, heads] = section;
    head += heads;
    if (head == plan.heads) head = 0, sequence += sequences;
    const int remaining = layout.batch - sequence;
    if (remaining <= 0) return false;
    const int length = lane() < remaining ? layout.outer().used(sequence + lane()).length : 0;
    shares = sharing.of(min(sequence + lane(), layout.batch - 1));
    levels = length > plan.few ? ceil_div(length, OUTER_ROWS) * shares : 0;
    // Counted only so far as sections go, and then summed up to this lane.
    const int tiles = running_sum(min(levels, PLENTY) * min(plan.heads - (lane() == 0 ? head : 0), PLENTY));
    const int left = remaining <= 32 ? __shfl_sync(WARP, tiles, 31) : PLENTY;
    const int limit = 2 * left <= 3 * plan.tail ? left : min(plan.section, left - plan.tail);
    sequences = head > 0 ? 0 : __popc(__ballot_sync(WARP, tiles <= limit));
    heads = plan.heads - head;
    if (sequences == 0) {
      sequences = 1;
      const int fitting = ceil_div(limit, __shfl_sync(WARP, levels, 0));
      if (2 * heads > 3 * fitting) heads = fitting;
    }
    if (lane() >= sequences) levels = 0;
    level = __reduce_max_sync(WARP, levels);
    __syncwarp(), section = {sequence, sequences, head, heads}, __syncwarp();
    return true;
  }
};

// Carries tiles from the scheduler's warp to all the others.
template <class Entry, int LENGTH = 4>
struct Ring {
  static constexpr int SLOTS = LENGTH;

  Entry tiles[SLOTS];
  Barriers<SLOTS> barriers;

  // Calls `visit(tile)` for every entry up to STOP.
  template <class Visit>
  DEV void for_each(Visit visit) {
    for (Pipe<SLOTS> pipe(barriers);; __syncwarp(), pipe.release()) {
      pipe.wait();
      const Entry& tile = tiles[pipe.stage()];
      if (uniform(tile.order) == STOP) return;
      visit(tile);
    }
  }
};

struct Queue : Ring<Tile> {
  u64 appetite;
  Section section;

  DEV void init(int reading_warps, const Plan& plan) {
    section = {0, 0, 0, plan.heads};
    barriers.init(1, reading_warps);
    barrier_init(address(&appetite), 1);
    UNROLL for (int i = 0; i < SLOTS; i++) tiles[i].failed = 0;
  }

  // Waits until the loading warp has asked for another entry.
  DEV Tile& next_slot(const Pipe<SLOTS>& pipe) {
    barrier_wait(address(&appetite), pipe.count % 2 ^ 1);
    pipe.wait_free();
    return tiles[pipe.stage()];
  }
};

// A loading warp asks once for each entry that it takes, when it is near the tile's end: soon enough to hide the
// claim, late enough that the block that is free first gets the longest tile.
class Appetite {
 public:
  DEV Appetite(Queue& queue, const Tile& tile, bool asks = true) : queue(queue), asked(!asks) {
    ask_if(uniform(tile.end - tile.first <= LEAD));
  }
  DEV void loaded(const Walk& walk) { ask_if(walk.block - walk.first <= LEAD); }

 private:
  static constexpr int LEAD = 2;  // blocks
  Queue& queue;
  bool asked;

  DEV void ask_if(bool near) {
    barrier_arrive_if(address(&queue.appetite), near && !asked && lane() == 0);
    asked |= near;
  }
};
