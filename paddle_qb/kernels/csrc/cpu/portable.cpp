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
// Where it pays, this stops the compiler from putting off the work on `values` until they are used.
Floats in_order(Floats values) { return values; }
bool any_at_least(Floats a, Floats b) {
  const Ints is_so = a >= b;
  return is_so[0] | is_so[1] | is_so[2] | is_so[3];
}

// In each quad, which is four lanes: every other lane of `a`, and then of `b`.
Floats evens(Floats a, Floats b) { return Floats{a[0], a[2], b[0], b[2]}; }
Floats odds(Floats a, Floats b) { return Floats{a[1], a[3], b[1], b[3]}; }

// In memory, the quads lie `step` floats apart.
Floats load_quads(const float* from, size_t /*step*/) { return load<Floats>(from); }
void store_quads(float* to, size_t /*step*/, Floats values) { store(to, values); }

Floats from_float16(Shorts bits) {
  return Floats{widen_float16(bits[0]), widen_float16(bits[1]), widen_float16(bits[2]),
                widen_float16(bits[3])};
}
Ints extend(Shorts values) { return __builtin_convertvector(values, Ints); }
Shorts shorten(Ints values) { return __builtin_convertvector(values, Shorts); }

// The lanes of four vectors in order, each clipped to a byte's range. They fit in 16 bits.
Bytes clip_to_bytes(const Ints* four) {
  int32_t values[sizeof(Bytes)];
  uint8_t bytes[sizeof(Bytes)];
  memcpy(values, four, sizeof values);
  for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = std::clamp<int16_t>(values[i], 0, UINT8_MAX);
  return load<Bytes>(bytes);
}

// 0x01 where the place is 2 * pair, and 0x10 where it is the next; 0 for any other place that, as a
// signed byte, is below 16.
Bytes one_in_nibble(Bytes places, int pair) {
  const Bytes one = (places & 1) == 0 ? Bytes{} + 0x01 : Bytes{} + 0x10;
  return (places & 0xfe) == uint8_t(2 * pair) ? one : Bytes{};
}

bool any_top_bit(Bytes values) {
  typedef uint64_t Halves __attribute__((vector_size(sizeof(Bytes))));
  return (Halves(values)[0] | Halves(values)[1]) & 0x8080808080808080;
}

// `count`, plus one where a > b.
Ints count_greater(Ints count, Floats a, Floats b) { return count - (a > b); }

// Writes the ids of the values that reach `floor`, and returns how many. `ids` are consecutive. It
// may fill a whole vector.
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
