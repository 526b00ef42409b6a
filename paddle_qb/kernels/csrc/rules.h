// The rules of qb.h for one value at a time, shared by host and device code.
// Compile with contraction off (-ffp-contract=off, -fmad=false): a fused multiply-add moves bins.
#pragma once
#include <stdint.h>
#include <string.h>

#include "qb.h"

#ifdef __CUDACC__
#define QB_RULE static __host__ __device__ __forceinline__
#else
// Static, so that the linker never swaps in a copy that was built for another instruction set.
#define QB_RULE static inline
#endif

namespace qb {

constexpr int kMarginBins = 256;
constexpr int kMarginSide = kMarginBins / 2;
constexpr int kMarginKeyShift = 21;               // keeps the exponent and two mantissa bits
constexpr int kMarginFirstKey = (127 - 20) << 2;  // the key of 2^-20

constexpr uint32_t kJitterStride = 0x61c88647;
constexpr uint32_t kMixFirst = 0x7feb352d, kMixSecond = 0x2c1b3c6d;
constexpr int kNoiseShift = 19, kNoiseMiddle = 4096;

QB_RULE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

QB_RULE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

QB_RULE float widen_bfloat16(uint16_t bits) { return float_of(uint32_t{bits} << 16); }

QB_RULE float widen_float16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, magnitude = bits & 0x7fffu;
  if (magnitude < 0x400) return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24f));
  const uint32_t exponent_shift = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
  return float_of(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

QB_RULE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  return x ^ (x >> 16);
}

QB_RULE uint32_t jitter_seed(int64_t step, int64_t token) {
  return mix(static_cast<uint32_t>(step) * kJitterStride + static_cast<uint32_t>(token));
}

QB_RULE float jittered(float score, uint32_t seed, int expert) {
  const uint32_t noise = mix(seed + static_cast<uint32_t>(expert) * kJitterStride) >> kNoiseShift;
  return score * (1.0f + static_cast<float>(static_cast<int>(noise) - kNoiseMiddle) * 0x1p-23f);
}

QB_RULE float group_gap(float last, float strength) {
  return last > strength ? (last - strength) / 2 : 0.0f;
}

QB_RULE int margin_key(float distance) {
  const int key =
      static_cast<int>((bits_of(distance) & 0x7fffffffu) >> kMarginKeyShift) - kMarginFirstKey;
  const int capped = key < kMarginSide - 1 ? key : kMarginSide - 1;
  return capped > 0 ? capped : 0;
}

QB_RULE int margin_bin_chosen(float biased, float first_out) {
  return kMarginSide - 1 - margin_key(biased - first_out);
}

QB_RULE int margin_bin_passed_over(float biased, float last_in, float gap) {
  const float distance = last_in - biased;
  return kMarginSide + margin_key(distance > gap ? distance : gap);
}

// `low` is min(bias) - 1 and `span` is (max(bias) + 1) - low.
QB_RULE int k3_bin(float score, float first_out, float low, float span, int bins) {
  const float place = (first_out - score - low) / span * static_cast<float>(bins);
  const float last = static_cast<float>(bins - 1);
  return static_cast<int>(place > 0 ? (place < last ? place : last) : 0.0f);
}

// The expert in place `rank` of a masked or bad row.
QB_RULE int64_t round_robin(int64_t token, int rank, int top_k, int experts) {
  return (token * top_k + rank) % experts;
}

// Codes from kFirstLibraryError up belong to each library.
enum Error : int32_t {
  kOk,
  kBadSizes,
  kBadGroups,
  kBadMethod,
  kBadDtype,
  kBadPointers,
  kFirstLibraryError = 100,
};

static inline Error validate(const QbRouteArgs& a) {
  if (a.tokens < 0 || a.experts > QB_MAX_EXPERTS || a.top_k < 1 || a.top_k > QB_MAX_TOP_K ||
      a.top_k >= a.experts) {
    return kBadSizes;
  }
  if (a.top_groups < 1 || a.top_groups > a.groups || a.experts % a.groups != 0 ||
      a.experts / a.groups * a.top_groups <= a.top_k) {
    return kBadGroups;
  }
  const bool is_margin = a.method == QB_MARGIN && a.bins == kMarginBins;
  const bool is_k3 = a.method == QB_K3 && a.bins >= 1 && a.bins <= QB_MAX_BINS;
  if (!is_margin && !is_k3) return kBadMethod;
  if (a.dtype < QB_FLOAT32 || a.dtype > QB_FLOAT16) return kBadDtype;
  if (!a.histogram != !a.load || !a.histogram != !a.bad_rows) return kBadPointers;
  return a.tokens == 0 || (a.scores && a.bias && a.indices) ? kOk : kBadPointers;
}

static inline const char* error_text(int32_t code) {
  switch (code) {
    case kOk:
      return "no error";
    case kBadSizes:
      return "needs tokens >= 0, experts <= 4096, and top_k from 1 to 64 and below experts";
    case kBadGroups:
      return "groups must divide experts, and top_groups of them must hold more than top_k";
    case kBadMethod:
      return "method must be margin with 256 bins, or k3 with 1 to 65536";
    case kBadDtype:
      return "dtype must be float32, bfloat16 or float16";
    case kBadPointers:
      return "needs scores, bias and indices, and all or none of histogram, load and bad_rows";
    default:
      return "unknown error";
  }
}

}  // namespace qb
