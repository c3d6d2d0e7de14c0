// Reads a Selection's own values, which come in any order, with repeats, gaps and perhaps bad ones.
// front/lists.py does the same in PyTorch, and defines the terms.
#include "checks.cuh"

struct Parameters {
  Layout layout;
  PageTable table;
  Index indices;     // along a list
  i64 strides[3];    // of its entries, heads and lists, in bytes
  int heads, lists;  // to an entry, and to a head
  u32 count;         // of all lists
  int length;        // of one
  int query_block, key_block;
  int* prepared;  // `room` words for each list
  int room;
  int pitch;    // `find_rows`: the rows from one entry of the keys to the next, or from one page to the next
  int* counts;  // likewise: how many keys each list keeps,
  int* owners;  // and its sequence
  Results results;
  Report report;
};
static_assert(sizeof(Parameters) <= PARAMETER_BYTES);

constexpr int WINDOW = 1024;  // words of a bitmap, for each of its warps

// One list, read by a warp or by a whole thread block.
template <int THREADS = 32>
class List {
 public:
  const u32 number = blockIdx.x * (HELPER_THREADS / THREADS) + threadIdx.x / THREADS;  // among all
  int entry, head, row, sequence;  // `row` is that of its first query, in q
  Span queries, keys;
  int origin;      // the position of the first key
  int first, end;  // the blocks that the band leaves to its queries
  int limit;       // that no value may reach
  bool used;

  DEV explicit List(const Parameters& p) : p(p) {
    if (number >= p.count) return;
    const Layout& layout = p.layout;
    const u32 place = number % p.lists;
    head = number / p.lists % p.heads, entry = number / p.lists / p.heads, row = place * p.query_block;
    values = p.indices, values.data += entry * p.strides[0] + head * p.strides[1] + place * p.strides[2];
    sequence = layout.queries.offsets ? packed_sequence() : entry;
    queries = layout.queries.used(sequence), keys = layout.keys.used(sequence);
    origin = layout.keys.positions ? clamp(layout.keys.positions[sequence], 0, MAX_POSITION) : 0;
    const int start = max(row - queries.start, 0), stop = min(row + p.query_block - queries.start, queries.length);
    const i64 shift = layout.shift(sequence, queries.length, keys.length);
    const int from = clamp(shift + start + layout.lower, 0, keys.length);
    const int to = clamp(shift + stop + layout.upper, 0, keys.length);
    used = start < stop && keys.length > 0, limit = ceil_div(origin + keys.length, p.key_block);
    first = (origin + from) / p.key_block, end = used && from < to ? ceil_div(origin + to, p.key_block) : 0;
  }

  // Calls `visit(value)` for this thread's share.
  template <class Visit>
  DEV void for_each(Visit visit) const {
    values.item_bytes == 8 ? for_each_as<i64>(visit) : for_each_as<int>(visit);
  }

  // Writes `block + offset` for the blocks that count, in rising order and once each, and gives how many there are.
  // They pass through a bitmap, whose window jumps from one stretch that has any to the next.
  DEV int sort(int offset = 0) const {
    __shared__ u32 bitmaps[HELPER_THREADS / THREADS][WARPS * WINDOW];
    __shared__ int2 findings[HELPER_THREADS / THREADS][WARPS];  // of each warp: its blocks, and the least one to come
    u32* const bits = bitmaps[threadIdx.x / THREADS];
    int2* const found = findings[threadIdx.x / THREADS];
    const int warp = member() / 32;
    int count = 0;
    NO_UNROLL for (int base = first, next; base < end; base = next) {
      const int words = min(ceil_div(end - base, 32), WARPS * WINDOW), stop = min(base + 32 * words, end);
      NO_UNROLL for (int i = member(); i < words; i += THREADS) bits[i] = 0;
      meet(), next = end;
      for_each([&](auto x) {
        if (base <= x && x < stop) atomicOr(&bits[u32(x - base) / 32], 1u << u32(x - base) % 32);
        if (stop <= x && x < next) next = x;
      });
      meet();

      const int share = ceil_div(words, WARPS), from = warp * share, length = min(share, words - from);
      int own = 0, earlier = 0;
      for (int i = lane(); i < length; i += 32) own += __popc(bits[from + i]);
      own = running_sum(own), next = warp_min(next);
      if (lane() == 31) found[warp] = {own, next};
      meet();
      UNROLL for (int i = 0; i < WARPS; i++) {
        if (i == warp) earlier = count;
        count += found[i].x, next = min(next, found[i].y);
      }
      spell_out(own_words() + earlier, bits + from, length, base + 32 * from + offset);
      meet();
    }
    return count;
  }

  DEV int* own_words() const { return p.prepared + (u64)number * p.room; }

 private:
  static constexpr int WARPS = THREADS / 32;
  const Parameters& p;
  Index values;

  DEV static int member() { return threadIdx.x % THREADS; }
  DEV static void meet() { WARPS == 1 ? __syncwarp() : __syncthreads(); }

  // A test of the type between the loads would make each wait for the last.
  template <class T, class Visit>
  DEV void for_each_as(Visit visit) const {
    constexpr int AT_ONCE = 8;
    NO_UNROLL for (int base = member(); base < p.length; base += THREADS * AT_ONCE) {
      T x[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const int place = base + THREADS * i;
        x[i] = place < p.length ? __ldg((const T*)(values.data + (i64)place * values.stride)) : -1;
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) visit(x[i]);
    }
  }

  // A warp writes the numbers of the bits that are set, where the first bit has number `origin`.
  DEV static void spell_out(int* to, const u32* bits, int words, int origin) {
    NO_UNROLL for (int start = 0; start < words; start += 32) {
      u32 word = start + lane() < words ? bits[start + lane()] : 0;
      const int through = running_sum(__popc(word));
      NO_UNROLL for (int at = through - __popc(word); word; word &= word - 1, at++) {
        to[at] = origin + 32 * (start + lane()) + __ffs(word) - 1;
      }
      to += __shfl_sync(WARP, through, 31);
    }
  }

  DEV int packed_sequence() const {
    int low = 0;
    NO_UNROLL for (int high = p.layout.batch; high - low > 1;) {
      const int middle = (low + high) / 2;
      (p.layout.queries.offset(middle) <= row ? low : high) = middle;
    }
    return low;
  }
};

// Each list's blocks in rising order, and then -1.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) sort_blocks(const __grid_constant__ Parameters p) {
  const List<> list(p);
  if (list.number >= p.count) return;
  NO_UNROLL for (int i = list.sort() + lane(); i < p.room; i += 32) { list.own_words()[i] = -1; }
}

// For lists of single keys: the rows of those, in the order of their positions, counted through all entries or pages.
// Such lists are long, and in decoding few, so each gets a thread block.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) find_rows(const __grid_constant__ Parameters p) {
  const List<HELPER_THREADS> list(p);
  const Index pages = p.table.row(list.sequence);
  const int count = list.sort((pages ? 0 : list.keys.entry * p.pitch + list.keys.start) - list.origin);
  if (threadIdx.x == 0) p.counts[list.number] = count, p.owners[list.number] = list.sequence;
  if (!pages) return;
  for (int i = threadIdx.x; i < count; i += HELPER_THREADS) {
    const u32 key = list.own_words()[i];
    list.own_words()[i] = p.table.clamped(pages[key / p.table.slots]) * p.pitch + key % p.table.slots;
  }
}

// A bit for each block. See `Chosen` in tile_map.cuh.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) mark_blocks(const __grid_constant__ Parameters p) {
  const List<> list(p);
  if (list.number >= p.count) return;
  u32* const bits = (u32*)list.own_words();
  NO_UNROLL for (int i = lane(); i < p.room; i += 32) bits[i] = 0;
  __syncwarp();
  list.for_each([&](auto x) {
    if (0 <= x && x < list.limit) atomicOr(&bits[(u32)x / 32], 1u << (u32)x % 32);
  });
}

// Follows a forward. It reports a list with a bad value, and makes NaN of its rows.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) check_lists(const __grid_constant__ Parameters p) {
  const List<> list(p);
  if (list.number >= p.count || !list.used) return;
  bool bad = false;
  list.for_each([&](auto x) { bad |= x < -1 || x >= list.limit; });
  if (!uniform(bad)) return;
  if (lane() == 0) p.report.send(BAD_LIST, list.row);
  const int heads = p.layout.heads / p.heads, rows = min(p.query_block, p.layout.queries.rows - list.row);
  NO_UNROLL for (int i = lane(); i < rows * heads; i += 32) {
    p.results.spoil(list.entry, list.row + i / heads, list.head * heads + i % heads);
  }
}

// For a forward that never saw the call's own layout: clears the rows that no sequence uses, and then checks it.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) clear_unused(const __grid_constant__ Parameters p) {
  if (threadIdx.x < 32) p.results.clear_unused(p.layout);
}
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) check(const __grid_constant__ Parameters p) {
  check_results(p.layout, p.table, p.report, gridDim.x, p.results);
}
