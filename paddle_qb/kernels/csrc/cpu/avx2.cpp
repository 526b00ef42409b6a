// The kernel on 8 lanes of AVX2. portable.cpp says what each primitive does.
#ifdef __x86_64__
#include <immintrin.h>

#include "job.h"

namespace qb {
namespace {

// For each 8-bit mask, the positions of its set bits.
struct SetBits {
  uint8_t positions[256][8] = {};
  constexpr SetBits() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 0, found = 0; bit < 8; ++bit) {
        if (mask >> bit & 1) positions[mask][found++] = bit;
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

float largest(Floats values) {
  values = max(values, _mm256_permute2f128_ps(values, values, 1));
  values = max(values, _mm256_permute_ps(values, 0b01001110));
  return max(values, _mm256_permute_ps(values, 0b10110001))[0];
}

bool any_at_least(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a >= b)); }

float sum_by_halves(Floats values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

Floats swap_middle_pairs(Floats v) { return Floats(_mm256_permute4x64_pd(__m256d(v), 0b11011000)); }
Floats evens(Floats a, Floats b) { return swap_middle_pairs(_mm256_shuffle_ps(a, b, 0b10001000)); }
Floats odds(Floats a, Floats b) { return swap_middle_pairs(_mm256_shuffle_ps(a, b, 0b11011101)); }

Floats from_float16(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
Ints extend(Shorts values) { return Ints(_mm256_cvtepu16_epi32(__m128i(values))); }

Shorts shorten(Ints values) {
  const __m256i both = __m256i(values);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}

Ints count_greater(Ints count, Ints a, Ints b) { return count - (a > b); }

int keep_at_least(Floats values, Floats floor, Ints ids, int32_t* kept) {
  const int keep = _mm256_movemask_ps(Floats(values >= floor));
  const __m128i positions = _mm_cvtsi64_si128(load<int64_t>(kSetBits.positions[keep]));
  store(kept, _mm256_permutevar8x32_epi32(__m256i(ids), _mm256_cvtepu8_epi32(positions)));
  return __builtin_popcount(keep);
}

#include "worker.h"

}  // namespace

const Kernels kAvx2Kernels = {route_tiles, backward_tiles};

}  // namespace qb
QB_END_TARGET
#endif
