// What the threads of one call share, whatever their instruction set.
#pragma once
#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <memory>
#include <new>
#include <optional>
#include <utility>

#include "../rules.h"
#include "pages.h"

namespace qb {

constexpr int kCacheLine = 64;
// Threads take tokens a tile at a time, and count a tile's bins together.
constexpr int kTileTokens = 128;

// Uninitialised memory that starts on a cache line. An empty one is null, and costs nothing.
template <typename T>
class Buffer {
 public:
  explicit Buffer(size_t size) : memory_(size ? new char[size * sizeof(T) + kSlack] : nullptr) {
    data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_.get()) + kSlack) & ~kSlack);
  }
  Buffer(size_t size, T value) : Buffer(size) { std::fill_n(get(), size, value); }
  T* get() const { return data_; }
  T& operator[](size_t index) const { return data_[index]; }

 private:
  // An aligned allocation is much slower than one with slack. Only speed needs a cache line, so
  // the sanitizer gets less than one value of slack, in which it cannot miss an overrun.
#ifdef __SANITIZE_ADDRESS__
  static constexpr uintptr_t kSlack = sizeof(T) - 1;
#else
  static constexpr uintptr_t kSlack = kCacheLine - 1;
#endif
  std::unique_ptr<char[]> memory_;
  T* data_;
};

// Where one thread counts. Each is null where that of QbRouteArgs is, and so is `control` in the
// steps that do not count it.
struct Counters {
  int32_t *histogram, *load, *bad_rows, *control;
};

class Tiles {
 public:
  // The first token of a tile that no thread has yet; it may lie past the last token.
  int64_t claim() { return next_.fetch_add(kTileTokens, std::memory_order_relaxed); }

 private:
  alignas(kCacheLine) std::atomic<int64_t> next_{0};
};

// One instruction set's code. Each function takes tiles until none is left.
struct Kernels {
  // If it throws std::bad_alloc, it has claimed none.
  void (*route)(const QbRouteArgs& args, Tiles& tiles, Counters counters);
  void (*backward)(const QbBackwardArgs& args, Tiles& tiles, const OutputPages& pages);
};
extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace qb

// Code between these two may use the named features. Standard headers stay outside, so that no
// inline function that is shared with the other instruction sets does.
#define QB_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define QB_BEGIN_TARGET(features) \
  QB_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define QB_END_TARGET QB_PRAGMA(clang attribute pop)
#else
#define QB_BEGIN_TARGET(features) QB_PRAGMA(GCC push_options) QB_PRAGMA(GCC target(features))
#define QB_END_TARGET QB_PRAGMA(GCC pop_options)
#endif
