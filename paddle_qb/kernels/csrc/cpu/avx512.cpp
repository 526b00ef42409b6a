// The kernel on 16 lanes of AVX-512. portable.cpp says what each primitive does.
#ifdef __x86_64__
#include <immintrin.h>

#include "job.h"

QB_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,bmi2,popcnt")
namespace qb {
namespace {

constexpr int kWidth = 16;
#include "vectors.h"

Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
Floats square_root(Floats v) { return _mm512_sqrt_ps(v); }
float largest(Floats values) { return _mm512_reduce_max_ps(values); }
bool any_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

float sum_by_halves(Floats values) {
  const __m256 eight = _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

Floats evens(Floats a, Floats b) { return _mm512_permutex2var_ps(a, __m512i(lanes() * 2), b); }
Floats odds(Floats a, Floats b) { return _mm512_permutex2var_ps(a, __m512i(lanes() * 2 + 1), b); }

Floats from_float16(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
Ints extend(Shorts values) { return Ints(_mm512_cvtepu16_epi32(__m256i(values))); }
Shorts shorten(Ints values) { return Shorts(_mm512_cvtepi32_epi16(__m512i(values))); }

Ints count_greater(Ints count, Ints a, Ints b) {
  const __mmask16 greater = _mm512_cmpgt_epi32_mask(__m512i(a), __m512i(b));
  return Ints(_mm512_mask_add_epi32(__m512i(count), greater, __m512i(count), _mm512_set1_epi32(1)));
}

int keep_at_least(Floats values, Floats floor, Ints ids, int32_t* kept) {
  const __mmask16 keep = _mm512_cmp_ps_mask(values, floor, _CMP_GE_OQ);
  // Compressing straight to memory is microcoded on Zen 4.
  store(kept, _mm512_mask_compress_epi32(__m512i(ids), keep, __m512i(ids)));
  return __builtin_popcount(keep);
}

#include "worker.h"

}  // namespace

const Kernels kAvx512Kernels = {route_tiles, backward_tiles};

}  // namespace qb
QB_END_TARGET
#endif
