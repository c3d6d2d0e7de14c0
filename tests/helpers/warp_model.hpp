// A model of a GPU, on which a C++ compiler runs the `warp` family's kernels. It stands in for their files of PTX.
//
// Each thread is a fiber, and each warp runs as far as it can before the next starts, which shows a missing barrier.
// Shared memory starts as NaN, and so does the target of an asynchronous copy, until its thread waits for it.
#pragma once
#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct int2 {
  int x, y;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From>
To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}
inline float __int_as_float(int x) { return bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return (std::common_type_t<A, B>)a < (std::common_type_t<A, B>)b ? a : b;
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return (std::common_type_t<A, B>)a < (std::common_type_t<A, B>)b ? b : a;
}
template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
T __ldcs(const T* from) {
  return *from;
}
template <class T>
T atomicAdd(T* to, T x) {
  return (*to += x) - x;
}
template <class T>
void atomicAnd(T* to, T x) {
  *to &= x;
}
template <class T>
void atomicMin(T* to, T x) {
  *to = min(*to, x);
}
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned places) {
  unsigned x = 0;
  for (int i = 0; i < 4; i++) x |= (((unsigned long long)high << 32 | low) >> (places >> 4 * i & 7) * 8 & 255) << 8 * i;
  return x;
}
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }

#include "base.cuh"

namespace model {

[[noreturn]] inline void fail(const char* what) {
  fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, what);
  abort();
}

struct Copy {
  u32 to;
  uint4 value;
};
struct Thread {
  enum { RUNS, IN_WARP, AT_BARRIER, ENDED } state;
  bool started;
  void* context[5];
  std::vector<Copy> copies;
  size_t earlier_copies, committed_copies;  // those before the last group, and up to its end
  int turn;                                 // which of its warp's two boards it writes next
};
static Thread threads[1024];
static void* scheduler[5];
static std::vector<char> shared;
static void (*kernel)();
struct alignas(8) Note {
  u32 words[12];
};
static Note boards[32][2][32];

__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void stop(decltype(Thread::state) why) {
  Thread& self = threads[threadIdx.x];
  self.state = why;
  if (!__builtin_setjmp(self.context)) jump(scheduler);
}
static void enter() { kernel(), stop(Thread::ENDED); }

__attribute__((noinline)) static void resume(int number) {
  constexpr size_t STACK_BYTES = 1 << 17;
  static char* const stacks = (char*)malloc(1024 * STACK_BYTES);
  Thread& thread = threads[threadIdx.x = number];
  if (__builtin_setjmp(scheduler)) return;
  if (thread.started) jump(thread.context);
  thread.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks + number * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&start, enter, 0), setcontext(&start);
}

// Odd blocks run their warps from the last.
inline void run_block(int shared_bytes) {
  shared.assign(shared_bytes, -1);
  for (u32 i = 0; i < blockDim.x; i++) threads[i] = {};
  for (bool any = true; any;) {
    any = false;
    for (u32 turn = 0; turn < blockDim.x; turn += 32) {
      const u32 first = blockIdx.x % 2 ? blockDim.x - 32 - turn : turn;
      if (threads[first].state == Thread::ENDED) continue;
      do {
        for (u32 i = first; i < first + 32; i++) resume(i);
        for (u32 i = first; i < first + 32; i++) {
          if (threads[i].state != threads[first].state) fail("the lanes of a warp went different ways");
        }
      } while (threads[first].state == Thread::IN_WARP);
      any |= threads[first].state == Thread::AT_BARRIER;
    }
    for (u32 i = 0; i < blockDim.x && any; i++) {
      if (threads[i].state == Thread::ENDED) fail("a warp ended while others wait at a barrier");
    }
  }
}

// Every lane posts a value, and gets to see those of its whole warp.
template <class T>
const Note* post(const T& x) {
  static_assert(sizeof x <= sizeof(Note));
  Note* const board = boards[threadIdx.x / 32][threads[threadIdx.x].turn ^= 1];
  memcpy(&board[lane()], &x, sizeof x);
  stop(Thread::IN_WARP);
  return board;
}

template <class T>
T& in_shared(u32 at) {
  if (at % sizeof(T) || at + sizeof(T) > shared.size()) fail("a bad address in shared memory");
  return *(T*)&shared[at];
}

inline void finish_copies(size_t count) {
  Thread& self = threads[threadIdx.x];
  for (size_t i = 0; i < count; i++) in_shared<uint4>(self.copies[i].to) = self.copies[i].value;
  self.copies.erase(self.copies.begin(), self.copies.begin() + count);
  self.committed_copies -= min(count, self.committed_copies), self.earlier_copies = 0;
}

// `a` and `b` are this thread's operands as floats, with PAIR adjacent ones to a register.
template <int PAIR>
void multiply(float* c, const float (&a)[4 * PAIR], const float (&b)[2 * PAIR]) {
  struct Operands {
    float a[4 * PAIR], b[2 * PAIR];
  } own;
  memcpy(own.a, a, sizeof a), memcpy(own.b, b, sizeof b);
  const Note* const board = post(own);
  for (int i = 0; i < 4; i++) {
    double sum = c[i];
    for (int holder = 0; holder < 4; holder++) {
      const auto &left = (const Operands&)board[lane() / 4 * 4 + holder],
                 &right = (const Operands&)board[(lane() % 4 * 2 + i % 2) * 4 + holder];
      for (int k = 0; k < 2 * PAIR; k++) sum += (double)left.a[(k / PAIR * 2 + i / 2) * PAIR + k % PAIR] * right.b[k];
    }
    c[i] = sum;
  }
}

}  // namespace model

#define EXPORT(name, Arguments)                                                                 \
  extern "C" void launch_##name(const char* bytes, int blocks, int threads, int shared_bytes) { \
    static Arguments arguments;                                                                 \
    memcpy((void*)&arguments, bytes, sizeof arguments);                                         \
    model::kernel = [] { name(arguments); }, gridDim.x = blocks, blockDim.x = threads;          \
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) model::run_block(shared_bytes);     \
  }

inline void __syncwarp() { model::post(0); }
inline void __syncthreads() { model::stop(model::Thread::AT_BARRIER); }
inline void named_sync(u32, u32) { __syncthreads(); }
template <class T>
T __shfl_sync(u32, T x, int from) {
  return bits_as<T>(model::post(x)[from % 32]);
}
template <class T>
T __shfl_xor_sync(u32, T x, int distance) {
  return __shfl_sync(WARP, x, lane() ^ distance);
}
inline u32 __ballot_sync(u32, bool x) {
  const model::Note* const board = model::post(u32(x));
  u32 all = 0;
  for (int i = 0; i < 32; i++) all |= board[i].words[0] << i;
  return all;
}
inline int warp_max(int x) {
  const model::Note* const board = model::post(x);
  for (int i = 0; i < 32; i++) x = max(x, (int)board[i].words[0]);
  return x;
}
inline int warp_min(int x) { return ~warp_max(~x); }
inline bool uniform(bool x) { return __ballot_sync(WARP, x); }
inline int uniform(int x) { return warp_max(x) == x ? x : (model::fail("a value is not uniform"), 0); }
inline int uniform(u32 x) { return uniform((int)x); }
template <class T>
void pin(T&) {}
inline u32 unhoisted(u32 x) { return x; }
inline void wait_for_last_kernel() {}
inline void add_pair(float2* to, float2 x) { to->x += x.x, to->y += x.y; }
inline void prefetch_l2(const void*) {}

inline u32 shared_start() { return 0; }
inline u32 load_word(u32 from) { return model::in_shared<u32>(from); }
inline float2 load_pair(u32 from) { return model::in_shared<float2>(from); }
inline uint4 load_vector(u32 from) { return model::in_shared<uint4>(from); }
inline void store_word(u32 to, u32 x) { model::in_shared<u32>(to) = x; }
inline void store_pair(u32 to, float x, float y) { model::in_shared<float2>(to) = {x, y}; }
inline void store_vector(u32 to, uint4 x) { model::in_shared<uint4>(to) = x; }
inline void copy_or_clear(u32 to, const uint4* from, bool read) {
  if (read && (size_t)from % 16) model::fail("a misaligned copy");
  store_vector(to, {~0u, ~0u, ~0u, ~0u});
  model::threads[threadIdx.x].copies.push_back({to, read ? *from : uint4{}});
}
inline void commit_copies() {
  model::Thread& self = model::threads[threadIdx.x];
  self.earlier_copies = self.committed_copies, self.committed_copies = self.copies.size();
}
inline void wait_for_copies() { model::finish_copies(model::threads[threadIdx.x].copies.size()); }
template <int GROUPS_LEFT>
void wait_for_copies_but() { static_assert(GROUPS_LEFT == 1); model::finish_copies(model::threads[threadIdx.x].earlier_copies); }

inline void load_matrices(u32* r, u32 from) {
  const model::Note* const rows = model::post(load_vector(from));
  for (int i = 0; i < 4; i++) r[i] = rows[8 * i + lane() / 4].words[lane() % 4];
}
inline void load_matrices_transposed(u32* r, u32 from) {
  const model::Note* const rows = model::post(load_vector(from));
  const auto at = [&](int row) { return rows[row].words[lane() / 8] >> lane() / 4 % 2 * 16 & 0xffff; };
  for (int i = 0; i < 4; i++) r[i] = at(8 * i + lane() % 4 * 2) | at(8 * i + lane() % 4 * 2 + 1) << 16;
}

inline float exp2_fast(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float log2_fast(float x) { return log2f(x); }
inline float reciprocal_fast(float x) { return 1.f / x; }
template <bool BRAIN = BF16>
u32 pack(float low, float high) {
  const auto round = [](float x) -> u32 {
    const u32 bits = __float_as_uint(x);
    return !BRAIN ? bits_as<unsigned short>((_Float16)x) : x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}
template <bool BRAIN = BF16>
float2 unpack(u32 pair) {
  if (BRAIN) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return {(float)bits_as<_Float16>((unsigned short)pair), (float)bits_as<_Float16>((unsigned short)(pair >> 16))};
}
inline u32 round_to_tf32(u32 x) { return (x & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (x + 0x1000) & 0xffffe000; }

inline void mma_16_bits(float* c, const u32* a, const u32* b) {
  float left[8], right[4];
  for (int i = 0; i < 4; i++) left[2 * i] = unpack(a[i]).x, left[2 * i + 1] = unpack(a[i]).y;
  for (int i = 0; i < 2; i++) right[2 * i] = unpack(b[i]).x, right[2 * i + 1] = unpack(b[i]).y;
  model::multiply<2>(c, left, right);
}
inline void mma_tf32(float* c, const u32* a, const u32* b) {
  const auto cut = [](u32 x) { return __uint_as_float(x & 0xffffe000); };
  model::multiply<1>(c, {cut(a[0]), cut(a[1]), cut(a[2]), cut(a[3])}, {cut(b[0]), cut(b[1])});
}

// Hopper's products, which are over when they return. `operand` is the low word of a descriptor, and a line has 64
// elements.
inline float element_of(u32 operand, int row, int line, int column) {
  const u32 group_bytes = 1024 * ceil_div(max(D, DV), 64), line_bytes = (operand >> 16) * 16;
  const u32 at = (operand & 0x3fff) * 16 + row / 8 * group_bytes + line * line_bytes + row % 8 * 128 + 2 * column;
  return unpack(model::in_shared<unsigned short>(at ^ (at >> 7 & 7) << 4)).x;
}
template <bool, bool, int N>
void mma_shared(float (&c)[N], u32 a, u32 b, int add) {
  for (int i = 0; i < N; i++) {
    const int row = threadIdx.x / 32 % 4 * 16 + i / 2 % 2 * 8 + lane() / 4, column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
    double sum = add ? c[i] : 0;
    for (int k = 0; k < 16; k++) sum += (double)element_of(a, row, 0, k) * element_of(b, column, 0, k);
    c[i] = sum;
  }
}
template <bool, int N>
void mma_registers(float (&c)[N], const u32* a, u32 b, int) {
  for (int column = 0; column < 2 * N; column += 8) {
    const int own = column + lane() / 4, k = lane() % 4 * 2;
    const auto pair = [&](int row) {
      return pack(element_of(b, row, own / 64, own % 64), element_of(b, row + 1, own / 64, own % 64));
    };
    const u32 right[2] = {pair(k), pair(k + 8)};
    mma_16_bits(c + column / 2, a, right);
  }
}
inline void fence_async_shared() {}
inline void mma_fence() {}
inline void mma_commit() {}
template <int>
void mma_wait() {}
