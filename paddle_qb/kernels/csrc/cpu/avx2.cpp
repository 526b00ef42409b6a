// The kernel on 8 lanes of AVX2. portable.cpp says what each primitive does.
#ifdef __x86_64__
#include <immintrin.h>

#include "job.h"

namespace qb {
namespace {

// For each 8-bit mask, how many clear bits come before each of its set bits.
struct SetBits {
  alignas(32) int32_t clear_before[256][8] = {};
  constexpr SetBits() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 0, found = 0; bit < 8; ++bit) {
        if (!(mask >> bit & 1)) continue;
        clear_before[mask][found] = bit - found;
        ++found;
      }
    }
  }
};
constexpr SetBits kSetBits;

}  // namespace
}  // namespace qb

QB_BEGIN_TARGET("avx2,f16c,bmi2,popcnt")
namespace qb {
namespace {

constexpr int kWidth = 8;
#include "vectors.h"

Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
Floats square_root(Floats v) { return _mm256_sqrt_ps(v); }

Floats in_order(Floats values) {
  asm volatile("" : "+x"(values));
  return values;
}

bool any_at_least(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a >= b)); }

Floats evens(Floats a, Floats b) { return _mm256_shuffle_ps(a, b, 0b10001000); }
Floats odds(Floats a, Floats b) { return _mm256_shuffle_ps(a, b, 0b11011101); }

Floats load_quads(const float* from, size_t step) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from)), _mm_loadu_ps(from + step),
                              1);
}

void store_quads(float* to, size_t step, Floats values) {
  _mm_storeu_ps(to, _mm256_castps256_ps128(values));
  _mm_storeu_ps(to + step, _mm256_extractf128_ps(values, 1));
}

Floats from_float16(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
Ints extend(Shorts values) { return Ints(_mm256_cvtepu16_epi32(__m128i(values))); }

Shorts shorten(Ints values) {
  const __m256i both = __m256i(values);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}

Bytes clip_to_bytes(const Ints* four) {
  const __m256i quads = _mm256_packus_epi16(_mm256_packs_epi32(__m256i(four[0]), __m256i(four[1])),
                                            _mm256_packs_epi32(__m256i(four[2]), __m256i(four[3])));
  return Bytes(_mm256_permutevar8x32_epi32(quads, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

Bytes one_in_nibble(Bytes places, int pair) {
  Shorts table = {};
  table[pair] = 0x1001;
  return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(places)));
}

bool any_top_bit(Bytes values) { return _mm256_movemask_epi8(__m256i(values)); }

Ints count_greater(Ints count, Floats a, Floats b) { return count - (a > b); }

int keep_at_least(Floats values, Floats floor, Ints ids, int32_t* kept) {
  const unsigned keep = _mm256_movemask_ps(Floats(values >= floor));
  store(kept, ids + load<Ints>(kSetBits.clear_before[keep]));
  return __builtin_popcount(keep);
}

#include "worker.h"

}  // namespace

const Kernels kAvx2Kernels = {route_tiles, backward_tiles};

}  // namespace qb
QB_END_TARGET
#endif
