// Threads, barriers and asynchronous work. Each thread is a fiber, and the lanes of a warp run one after the other.
//
// A few blocks are resident at once. One warp runs as far as it can, or for a random while, and asynchronous work ends
// at random times. So a missing wait gives a wrong result, and a wait that never ends is reported.
#pragma once
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <vector>

#include "language.hpp"

namespace model {

constexpr int MOST_RESIDENT = 3, MOST_THREADS = 1024, MOST_SHARED = 228 << 10;
constexpr size_t STACK_BYTES = 1 << 17;

struct Copy {
  u32 to;
  uint4 value;
};

// One of Hopper's products, as a lane has issued it.
struct Product {
  float* c;
  int columns;
  bool add, transpose_a, transpose_b, from_registers;
  u32 a[4], b;  // `a[0]` is a descriptor unless `from_registers`
};

// A copy from shared to global memory, which the copy engine has yet to finish.
struct BulkStore {
  float* to;
  u32 from;
  bool add, read;
  std::vector<float> values;
};

struct Thread {
  enum State { RUNS, IN_WARP, SPINS, ENDED } state;
  bool started;
  void* context[5];
  int turn;                 // which of its warp's two boards it writes next
  std::deque<Copy> copies;  // asynchronous ones that have not landed
  size_t landed;            // how many have
  std::deque<size_t> ends;  // of each committed group of them, by that count
  std::vector<Product> products;
  std::vector<BulkStore> stores;
};

struct alignas(8) Note {
  u32 words[12];
};

struct Warp {
  Thread lanes[32];
  Note boards[2][32];
  std::function<bool()> may_go_on;  // empty unless it waits
  const char* waits_for;
  std::deque<std::function<void()>> product_groups;  // each finishes one
  int running_groups;
  bool ended;
};

struct NamedBarrier {
  u32 arrived, generation;
  bool any, outcome;  // of __syncthreads_or
};

struct Block {
  u32 number, warps_left, shared_bytes;
  alignas(1024) char shared[MOST_SHARED];
  Warp warps[MOST_THREADS / 32];
  NamedBarrier barriers[16];
};

struct Event {
  Block* owner;
  std::function<void()> happen;
};

static Block blocks[MOST_RESIDENT], *block;
static std::vector<Event> events;
static u64 random_state;
static void (*kernel)();
static void *scheduler[5], *launcher[5];
static char message[2048];

inline u32 chance() { return (random_state = random_state * 6364136223846793005 + 1442695040888963407) >> 33; }
inline Warp& this_warp() { return block->warps[threadIdx.x / 32]; }
inline Thread& this_thread() { return this_warp().lanes[lane()]; }

__attribute__((noinline, noreturn)) static void jump(void** to) { __builtin_longjmp(to, 1); }

[[noreturn]] inline void fail(const char* what) {
  snprintf(message, sizeof message, "block %u, thread %u: %s", blockIdx.x, threadIdx.x, what);
  jump(launcher);
}

__attribute__((noinline)) static void stop(Thread::State why) {
  Thread& self = this_thread();
  self.state = why;
  if (!__builtin_setjmp(self.context)) jump(scheduler);
}

// Every lane posts a value, and gets to see those of its whole warp.
template <class T>
const Note* post(const T& x) {
  static_assert(sizeof x <= sizeof(Note));
  Note* const board = this_warp().boards[this_thread().turn ^= 1];
  memcpy(&board[lane()], &x, sizeof x);
  stop(Thread::IN_WARP);
  return board;
}

// Runs `action` once the whole warp is here, and before any lane goes on.
template <class Action>
void for_the_warp(Action action) {
  post(0);
  if (lane() == 0) action();
}

inline void wait_until(const char* what, std::function<bool()> condition) {
  for_the_warp([&] { this_warp().waits_for = what, this_warp().may_go_on = condition; });
  post(0);
}

inline void later(std::function<void()> happen) { events.push_back({block, happen}); }

template <class T>
T& in_shared(u32 at) {
  if (at % sizeof(T) || at + sizeof(T) > block->shared_bytes) fail("a bad address in shared memory");
  return *(T*)&block->shared[at];
}

inline void write_stores() {
  for (const BulkStore& x : this_thread().stores) {
    if (!x.read) fail("a thread ended while the copy engine was reading for it");
    for (size_t i = 0; i < x.values.size(); i++) x.to[i] = x.add ? x.to[i] + x.values[i] : x.values[i];
  }
  this_thread().stores.clear();
}

static void enter() { kernel(), write_stores(), stop(Thread::ENDED); }

__attribute__((noinline)) static void resume(int number) {
  static char* const stacks = (char*)malloc(MOST_RESIDENT * MOST_THREADS * STACK_BYTES);
  threadIdx.x = number;
  Thread& thread = this_thread();
  if (__builtin_setjmp(scheduler)) return;
  if (thread.started) jump(thread.context);
  thread.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks + ((block - blocks) * MOST_THREADS + number) * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&start, enter, 0), setcontext(&start);
}

// Takes each lane to its next meeting with the others. Gives false if the warp could only wait.
inline bool step(int number) {
  Warp& warp = block->warps[number];
  if (warp.ended || (warp.may_go_on && !warp.may_go_on())) return false;
  warp.may_go_on = nullptr;
  const auto count = [&](Thread::State state) {
    int found = 0;
    for (const Thread& x : warp.lanes) found += x.state == state;
    return found;
  };
  const bool spun = count(Thread::SPINS);
  for (int i = 0; i < 32; i++) {
    if (!spun || warp.lanes[i].state == Thread::SPINS) resume(32 * number + i);
  }
  if (count(Thread::SPINS)) return warp.waits_for = "a word of global memory", !spun;
  if (count(Thread::ENDED) % 32) fail("the lanes of a warp went different ways");
  if ((warp.ended = count(Thread::ENDED))) block->warps_left--;
  return true;
}

inline void finish_an_event() {
  std::swap(events[chance() % events.size()], events.back());
  const Event event = std::move(events.back());
  events.pop_back();
  block = event.owner, blockIdx.x = block->number, event.happen();
}

[[noreturn]] inline void report_deadlock(int resident) {
  char* end = message + sprintf(message, "a deadlock");
  for (Block* x = blocks; x < blocks + resident; x++) {
    for (u32 i = 0; x->warps_left && i < blockDim.x / 32 && end < message + sizeof message - 100; i++) {
      if (!x->warps[i].ended)
        end += sprintf(end, "; warp %u of block %u waits for %s", i, x->number, x->warps[i].waits_for);
    }
  }
  jump(launcher);
}

// Shared memory starts as NaN.
inline void start(Block& x, u32 number, int shared_bytes) {
  x.number = number, x.warps_left = blockDim.x / 32, x.shared_bytes = shared_bytes;
  memset(x.shared, -1, shared_bytes), memset(x.barriers, 0, sizeof x.barriers);
  for (u32 i = 0; i < x.warps_left; i++) {
    Warp& warp = x.warps[i];
    warp.may_go_on = nullptr, warp.product_groups.clear(), warp.running_groups = 0, warp.ended = false;
    for (Thread& own : warp.lanes) {
      own.state = Thread::RUNS, own.started = false, own.turn = own.landed = 0;
      own.copies.clear(), own.ends.clear(), own.products.clear(), own.stores.clear();
    }
  }
}

inline void run_grid(int shared_bytes) {
  // Static shared memory is one variable here, so only blocks with the dynamic kind can be resident together.
  const int resident = shared_bytes ? MOST_RESIDENT : 1, warps = blockDim.x / 32, places = resident * warps;
  const u32 patience = chance() % 2 ? ~0u : 1 + chance() % 64, haste = chance() % 3;
  for (Block& x : blocks) x.warps_left = 0;
  events.clear();
  for (u32 next = 0;;) {
    bool busy = false, moved = false;
    for (Block* x = blocks; x < blocks + resident; x++) {
      if (!x->warps_left && next < gridDim.x) start(*x, next++, shared_bytes);
      busy |= x->warps_left;
    }
    if (!busy) return;
    for (int tried = 0, place = chance() % places; tried < places && !moved; tried++, place = (place + 1) % places) {
      block = blocks + place / warps, blockIdx.x = block->number;
      for (u32 steps = 0; block->warps_left && steps < patience && step(place % warps); steps++) moved = true;
    }
    if (moved && !block->warps_left) {
      for (const Event& x : events) {
        if (x.owner == block) fail("a block ended before its asynchronous work did");
      }
    }
    if (!moved && events.empty()) report_deadlock(resident);
    for (u32 count = !moved + haste * (chance() % 8); count > 0 && !events.empty(); count--) finish_an_event();
  }
}

// Gives what went wrong, or null.
__attribute__((noinline)) inline const char* launch(int blocks, int threads, int shared_bytes, u32 seed) {
  gridDim.x = blocks, blockDim.x = threads, random_state = seed, chance();
  if (__builtin_setjmp(launcher)) return message;
  return run_grid(shared_bytes), nullptr;
}

}  // namespace model

#define EXPORT(name, Arguments)                                                 \
  extern "C" __attribute__((visibility("default"))) const char* launch_##name(  \
      const char* bytes, int blocks, int threads, int shared_bytes, u32 seed) { \
    static Arguments arguments;                                                 \
    memcpy((void*)&arguments, bytes, sizeof arguments);                         \
    model::kernel = [] { name(arguments); };                                    \
    return model::launch(blocks, threads, shared_bytes, seed);                  \
  }
