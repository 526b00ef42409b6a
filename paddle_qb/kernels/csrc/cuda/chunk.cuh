// A run of tokens that one pair of launches handles, and what the first kernel leaves the second.
#pragma once
#include <math.h>

#include "warp.cuh"

namespace qb {

// Enough to tell, of any one score of a row, whether it was chosen and which bin it belongs in.
struct __align__(16) Cutoff {
  // Nothing is ahead of this one.
  static QB_DEVICE Cutoff not_counted() { return {INFINITY, 0, -1, 0}; }

  QB_DEVICE bool is_counted() const { return last_expert >= 0; }

  // Not && and ||, which become branches.
  QB_DEVICE bool admits(float biased, int expert) const {
    return (biased > last_in) | ((biased == last_in) & (expert <= last_expert));
  }

  float last_in, first_out;
  int32_t last_expert;  // the k-th choice
  uint32_t jitter_seed;
};

struct __align__(16) BinRange {
  float low, span;
};

// The gap of an allowed group. It is below every distance, so it moves no bin.
constexpr float kAllowed = -1.0f;

// Each lane asks for this many scores before it uses one, to keep the memory system busy.
constexpr int kBatch = 8;

// `scores`, `mask` and `indices` start at the chunk's first row. It has few enough rows for every
// offset into them to fit 32 bits.
struct Chunk : QbRouteArgs {
  __host__ __device__ int padded_rows() const { return divide_up(rows, kBatch) * kBatch; }

  int64_t first_token;
  int rows;
  int group_size;
  bool excludes_groups;
  // These lie in the workspace, and are null unless counting.
  BinRange* bin_range;  // [1], for k3
  Cutoff* cutoffs;      // [padded_rows]
  float* gaps;          // [rows, groups], written if excludes_groups
};

// The dtype is a branch rather than a template parameter: it is the same for all lanes, and is paid
// for once a batch.
QB_DEVICE void load_scores(const Chunk& chunk, const int (&offsets)[kBatch],
                           float (&scores)[kBatch]) {
  const auto load = [&](const auto* stored, auto widen) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) scores[i] = widen(__ldg(stored + offsets[i]));
  };
  const auto* halves = static_cast<const uint16_t*>(chunk.scores);
  if (chunk.dtype == QB_FLOAT32) {
    load(static_cast<const float*>(chunk.scores), [](float score) { return score; });
  } else if (chunk.dtype == QB_BFLOAT16) {
    load(halves, [](uint16_t bits) { return widen_bfloat16(bits); });
  } else {
    load(halves, [](uint16_t bits) { return widen_float16(bits); });
  }
}

}  // namespace qb
