// Where the rows of one block of keys or values are, in a dense tensor or in pages.
#pragma once
#include "problem.hpp"

constexpr int kKeyBytes = kFp8 ? 1 : kType == Type::fp32 ? 4 : 2;  // of one number of K or V

struct BlockRows {
  char* rows[kBlock];  // the last real row stands in for those after it, so no unused slot is ever read
  i64 stride;
  int count;

  BlockRows() = default;
  BlockRows(const Problem& problem, const Tensor& tensor, const Stream& stream, i64 block) {
    locate(problem, tensor, stream, block);
  }

  NOINLINE void locate(const Problem& problem, const Tensor& tensor, const Stream& stream, i64 block) {
    typedef u64 Addresses __attribute__((vector_size(4 * kLanes)));
    typedef unsigned Columns __attribute__((vector_size(2 * kLanes)));
    constexpr int kAddresses = kLanes / 2;  // to a vector
    const Pages* pages = problem.pages;
    const i64 row_bytes = tensor.row_stride * kKeyBytes, first = block * kBlock;
    const int real = lesser<i64>(stream.keys.length - first, kBlock);  // unlike `count`, no store below can alias it
    stride = tensor.dim_stride, count = real;
    if (kListed && pages) {
      for (int key = 0; key < real; ++key) {
        const unsigned column = stream.columns[first + key], size = lesser<i64>(pages->size, __INT_MAX__);
        rows[key] = tensor.at(pages->number(stream.b, column / size), column % size, stream.kv_head).data;
      }
    } else if (kListed) {
      const u64 start = (u64)stream.key_row(tensor, 0).data;
      const int* columns = stream.columns + first;
      for (int key = 0; key < real; key += kAddresses) {  // a list has room after its end
        const Addresses some = __builtin_convertvector(load<Columns>(columns + key), Addresses);
        store(rows + key, (Vec)(some * u64(row_bytes) + start));
      }
    } else if (pages) {
      i64 page = first / pages->size, slot = first % pages->size;
      for (int key = 0; key < real; ++page, slot = 0) {
        char* row = tensor.at(pages->number(stream.b, page), slot, stream.kv_head).data;
        for (int end = lesser<i64>(real, key + pages->size - slot); key < end; row += row_bytes) rows[key++] = row;
      }
    } else {
      Addresses some;
      UNROLL for (int i = 0; i < kAddresses; ++i) some[i] = i;
      some = some * u64(row_bytes) + (u64)stream.key_row(tensor, first).data;
      for (int key = 0; key < real; key += kAddresses, some += u64(kAddresses * row_bytes))
        store(rows + key, (Vec)some);
    }
    char* const last = rows[real - 1];
    int key = real;
    for (; key % kAddresses; ++key) rows[key] = last;
    for (; key < kBlock; key += kAddresses) store(rows + key, (Vec)(Addresses{} + (u64)last));
  }

  INLINE Row operator[](int key) const { return {rows[key], stride, kKeyBytes}; }
};
