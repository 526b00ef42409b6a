// The rules of qb.h for one value at a time, shared by the CPU and CUDA code.
// Compile with contraction off (-ffp-contract=off, -fmad=false): a fused multiply-add moves bins.
#pragma once
#include <float.h>
#include <math.h>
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
constexpr int kMarginKeyShift = 22;               // keeps the exponent and one mantissa bit
constexpr int kMarginFirstKey = (127 - 40) << 1;  // the key of 2^-40

constexpr uint32_t kJitterStride = 0x61c88647;
constexpr uint32_t kMixFirst = 0x7feb352d, kMixSecond = 0x2c1b3c6d;
constexpr int kNoiseShift = 19, kNoiseMiddle = 4096;
constexpr float kJitterFloor = 0x1p-6f;  // so that scores of zero are parted too

constexpr float kLeastExponent = -78.0f;
constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer
constexpr float kLog2E = 1.442695f, kLn2High = 0.693359375f, kLn2Low = -0.00021219444f;
// Minimax fits of exp(r) for |r| <= ln(2) / 2, and of log((1 + u) / (1 - u)) for u <= 1/3.
constexpr float kExp2 = 0.4999923f, kExp3 = 0.16667116f, kExp4 = 0.041890297f, kExp5 = 0.008312521f;
constexpr float kLog1 = 0.6666642f, kLog2 = 0.4002153f, kLog3 = 0.28001764f, kLog4 = 0.28012207f;
// Below this logit, sigmoid and softplus are exp to within rounding.
constexpr float kExponentialBelow = -20.0f;
constexpr int kPartialSums = 32;

constexpr int kMaskSpan = 1 << 14;  // bounds what a row must read to find its turn

constexpr int kControlPeriod = 8;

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
  const float size = fminf(fabsf(score), FLT_MAX) + kJitterFloor;  // -inf must stay as it is
  return score + size * (static_cast<float>(static_cast<int>(noise) - kNoiseMiddle) * 0x1p-23f);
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
QB_RULE int round_robin(int64_t turn, int rank, int top_k, int experts) {
  return static_cast<int>((turn * top_k + rank) % experts);
}

QB_RULE bool names_expert(int64_t index, int experts) {
  return uint64_t(index) < uint64_t(experts);
}

QB_RULE int dtype_bytes(int dtype) { return dtype == QB_FLOAT32 ? 4 : 2; }

QB_RULE float widened(const void* scores, int dtype, int64_t offset) {
  if (dtype == QB_FLOAT32) return static_cast<const float*>(scores)[offset];
  const uint16_t bits = static_cast<const uint16_t*>(scores)[offset];
  return dtype == QB_BFLOAT16 ? widen_bfloat16(bits) : widen_float16(bits);
}

// The score function that comes before the bias.
QB_RULE int selection_score(const QbRouteArgs& a) {
  return a.select_on_logits ? QB_IDENTITY : a.score;
}

// Whether a weight depends on the row's every logit.
QB_RULE bool weighs_whole_row(const QbRouteArgs& a) {
  return a.weights && a.score == QB_SOFTMAX && !a.renormalize;
}

QB_RULE bool needs_softmax(const QbRouteArgs& a) {
  return weighs_whole_row(a) || (!a.is_given && selection_score(a) == QB_SOFTMAX);
}

QB_RULE bool takes_masked_turn(const QbRouteArgs& a, int64_t token) {
  return a.mask && !a.routes_masked && !a.mask[token];
}

// These two read the estimator's state, so on CUDA only a kernel may call them.
QB_RULE bool is_control_step(const QbRouteArgs& a) {
  return a.control && (*a.steps & (kControlPeriod - 1)) == (*a.gain < 0 ? 0 : kControlPeriod - 1);
}

// Null for a bias of zero.
QB_RULE const float* control_bias(const QbRouteArgs& a) { return *a.gain < 0 ? a.drift : nullptr; }

// One token's part of `saved`.
struct SavedRow {
  QbSoftmax* softmax;
  QbChoice* choices;
};

QB_RULE SavedRow saved_row(const void* saved, int top_k, int64_t token) {
  const int64_t row_bytes = sizeof(QbSoftmax) + top_k * sizeof(QbChoice);
  char* row = static_cast<char*>(const_cast<void*>(saved)) + token * row_bytes;
  return {reinterpret_cast<QbSoftmax*>(row), reinterpret_cast<QbChoice*>(row + sizeof(QbSoftmax))};
}

// Codes from kFirstLibraryError up belong to each library.
enum Error : int32_t {
  kOk,
  kBadSizes,
  kBadGroups,
  kBadMethod,
  kBadDtype,
  kBadPointers,
  kBadScore,
  kBadSplit,
  kFirstLibraryError = 100,
};

static inline bool sizes_fit(int64_t tokens, int experts, int top_k) {
  return tokens >= 0 && experts <= QB_MAX_EXPERTS && top_k >= 1 && top_k <= QB_MAX_TOP_K &&
         top_k < experts;
}

static inline bool is_dtype(int dtype) { return dtype >= QB_FLOAT32 && dtype <= QB_FLOAT16; }

static inline Error validate(const QbRouteArgs& a) {
  if (!sizes_fit(a.tokens, a.experts, a.top_k)) return kBadSizes;
  if (a.top_groups < 1 || a.top_groups > a.groups || a.experts % a.groups != 0 ||
      a.experts / a.groups * a.top_groups <= a.top_k) {
    return kBadGroups;
  }
  const bool is_margin = a.method == QB_MARGIN && a.bins == kMarginBins;
  const bool is_k3 = a.method == QB_K3 && a.bins >= 1 && a.bins <= QB_MAX_BINS;
  if (!is_margin && !is_k3) return kBadMethod;
  if (!is_dtype(a.dtype)) return kBadDtype;
  if (a.score < QB_IDENTITY || a.score > QB_SQRT_SOFTPLUS) return kBadScore;
  if (a.load ? !a.bad_rows || a.is_given : a.bad_rows || a.histogram || a.micro_batch) {
    return kBadPointers;
  }
  if (a.control && !(a.histogram && a.steps && a.gain && a.drift)) return kBadPointers;
  if (a.tokens == 0) return kOk;
  if (!a.weights && (a.saved || a.is_given)) return kBadPointers;
  return a.scores && a.bias && a.indices ? kOk : kBadPointers;
}

static inline Error validate(const QbBackwardArgs& a) {
  if (!sizes_fit(a.tokens, a.experts, a.top_k)) return kBadSizes;
  if (!is_dtype(a.dtype)) return kBadDtype;
  return a.tokens == 0 || (a.saved && a.weights_grad && a.logits_grad) ? kOk : kBadPointers;
}

static inline Error validate(const QbCountArgs& a) {
  if (a.tokens < 0 || a.experts < 1 || a.experts > QB_MAX_EXPERTS || a.top_k < 1) return kBadSizes;
  if (a.index_bytes != 4 && a.index_bytes != 8) return kBadDtype;
  return a.tokens == 0 || (a.indices && a.load) ? kOk : kBadPointers;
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
      return "dtype must be float32, bfloat16 or float16, and indices int32 or int64";
    case kBadPointers:
      return "a tensor is missing, or was given without another that it needs";
    case kBadScore:
      return "score must be the identity, sigmoid, softmax or sqrt-softplus";
    case kBadSplit:
      return "a split needs 1 to 1024 ranks that divide at most 4096 experts, at most 2048 copies, "
             "one of those ranks, and under 2^31 ids";
    default:
      return "unknown error";
  }
}

}  // namespace qb
