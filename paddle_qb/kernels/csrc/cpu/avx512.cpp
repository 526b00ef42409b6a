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

Floats in_order(Floats values) {
  asm volatile("" : "+v"(values));
  return values;
}

bool any_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

Floats evens(Floats a, Floats b) { return _mm512_shuffle_ps(a, b, 0b10001000); }
Floats odds(Floats a, Floats b) { return _mm512_shuffle_ps(a, b, 0b11011101); }

Floats load_quads(const float* from, size_t step) {
  __m512 values = _mm512_castps128_ps512(_mm_loadu_ps(from));
  values = _mm512_insertf32x4(values, _mm_loadu_ps(from + step), 1);
  values = _mm512_insertf32x4(values, _mm_loadu_ps(from + 2 * step), 2);
  return _mm512_insertf32x4(values, _mm_loadu_ps(from + 3 * step), 3);
}

void store_quads(float* to, size_t step, Floats values) {
  _mm_storeu_ps(to, _mm512_castps512_ps128(values));
  _mm_storeu_ps(to + step, _mm512_extractf32x4_ps(values, 1));
  _mm_storeu_ps(to + 2 * step, _mm512_extractf32x4_ps(values, 2));
  _mm_storeu_ps(to + 3 * step, _mm512_extractf32x4_ps(values, 3));
}

Floats from_float16(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
Ints extend(Shorts values) { return Ints(_mm512_cvtepu16_epi32(__m256i(values))); }
Shorts shorten(Ints values) { return Shorts(_mm512_cvtepi32_epi16(__m512i(values))); }

Bytes clip_to_bytes(const Ints* four) {
  const __m512i quads = _mm512_packus_epi16(_mm512_packs_epi32(__m512i(four[0]), __m512i(four[1])),
                                            _mm512_packs_epi32(__m512i(four[2]), __m512i(four[3])));
  return Bytes(_mm512_permutexvar_epi32(__m512i(lanes() % 4 * 4 + lanes() / 4), quads));
}

Bytes one_in_nibble(Bytes places, int pair) {
  uint16_t table[8] = {};
  table[pair] = 0x1001;
  return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(places)));
}

bool any_top_bit(Bytes values) { return _mm512_movepi8_mask(__m512i(values)); }

Ints count_greater(Ints count, Floats a, Floats b) {
  const __mmask16 greater = _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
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
