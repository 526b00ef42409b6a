// The kernel on 4 lanes of whatever the compiler has, such as SSE2 or NEON.
//
// Each instruction set defines the primitives below, and then includes the one kernel, worker.h.
#include "job.h"

namespace qb {
namespace {

constexpr int kWidth = 4;
#include "vectors.h"

// Both give `b` where `a` is NaN.
Floats min(Floats a, Floats b) { return a < b ? a : b; }
Floats max(Floats a, Floats b) { return a > b ? a : b; }
Floats square_root(Floats v) {
  return Floats{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
}
float largest(Floats v) { return std::max(std::max(v[0], v[1]), std::max(v[2], v[3])); }
bool any_at_least(Floats a, Floats b) {
  const Ints is_so = a >= b;
  return is_so[0] | is_so[1] | is_so[2] | is_so[3];
}
// Adds the upper half of the lanes to the lower, until one is left.
float sum_by_halves(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }

// Every other lane of `a`, and then of `b`.
Floats evens(Floats a, Floats b) { return Floats{a[0], a[2], b[0], b[2]}; }
Floats odds(Floats a, Floats b) { return Floats{a[1], a[3], b[1], b[3]}; }

Floats from_float16(Shorts bits) {
  return Floats{widen_float16(bits[0]), widen_float16(bits[1]), widen_float16(bits[2]),
                widen_float16(bits[3])};
}
Ints extend(Shorts values) { return __builtin_convertvector(values, Ints); }
Shorts shorten(Ints values) { return __builtin_convertvector(values, Shorts); }

// `count`, plus one where a > b.
Ints count_greater(Ints count, Ints a, Ints b) { return count - (a > b); }

// Writes the ids of the values that reach `floor`, and returns how many. It may fill a whole
// vector.
int keep_at_least(Floats values, Floats floor, Ints ids, int32_t* kept) {
  const Ints keep = values >= floor;
  int count = 0;
  for (int lane = 0; lane < kWidth; ++lane) {
    kept[count] = ids[lane];
    count -= keep[lane];
  }
  return count;
}

#include "worker.h"

}  // namespace

const Kernels kPortableKernels = {route_tiles, backward_tiles};

}  // namespace qb
