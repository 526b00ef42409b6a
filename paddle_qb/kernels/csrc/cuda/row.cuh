// A run of tokens that one pair of launches handles, and one row of it, which is one warp's.
#pragma once
#include "tournament.cuh"

namespace qb {

using Floats = float;
QB_DEVICE float splat(float value) { return value; }
QB_DEVICE float square_root(float value) { return sqrtf(value); }
QB_DEVICE float in_order(float value) { return value; }
#define QB_LANEWISE QB_DEVICE
#include "../score_functions.h"

struct Chunk : QbRouteArgs {
  __host__ __device__ bool excludes_groups() const { return top_groups < groups; }
  __host__ __device__ bool has_wide_bins() const { return bins > 256; }

  int64_t first_token;
  int rows;
  int group_size;
  uint32_t group_multiplier;  // see group_of
  // What the first kernel leaves the second, in the workspace; null unless counting.
  void* row_bins;            // [rows, experts] of uint8, or uint16 if has_wide_bins
  uint8_t* counted;          // [rows]
  int32_t* control_choices;  // [rows, top_k], -1 if not counted; written in a control step
};

// Where a warp keeps what, in words from the start of its share of the block's memory.
struct RowLayout {
  // Margins are read from the keys, unless groups strike some out.
  __host__ __device__ explicit RowLayout(const Chunk& chunk)
      : binned(chunk.histogram && (chunk.method == QB_K3 || chunk.excludes_groups())
                   ? padded(chunk.experts)
                   : 0),
        groups(binned + padded(chunk.experts)),
        words(groups + (chunk.excludes_groups() ? padded(chunk.groups) : 0)) {}

  int binned, groups, words;
};

// Lane i holds the choices of rank i and i + 32.
constexpr int kChoicesPerLane = QB_MAX_TOP_K / kLanes;

// Each lane asks for this many values before it uses one, to keep the memory system busy.
constexpr int kBatch = 8;

// One token's row of the input.
struct InputRow {
  QB_DEVICE InputRow(const void* input, int dtype, int experts, int64_t token)
      : start(static_cast<const char*>(input) + token * experts * dtype_bytes(dtype)),
        dtype(dtype),
        experts(experts) {}

  // A lane's batch of experts, 32 apart from `first`. Past the row's end it reads the last again.
  // The dtype is a branch rather than a template parameter, as it is paid for once a batch.
  template <bool kMayPassTheEnd = true>
  QB_DEVICE void load(int first, float (&values)[kBatch]) const {
    const auto read = [&](const auto* stored, auto widen) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int expert = first + i * kLanes;
        values[i] = widen(__ldg(stored + (kMayPassTheEnd ? min(expert, experts - 1) : expert)));
      }
    };
    const auto* halves = static_cast<const uint16_t*>(start);
    if (dtype == QB_FLOAT32) {
      read(static_cast<const float*>(start), [](float value) { return value; });
    } else if (dtype == QB_BFLOAT16) {
      read(halves, [](uint16_t bits) { return widen_bfloat16(bits); });
    } else {
      read(halves, [](uint16_t bits) { return widen_float16(bits); });
    }
  }

  // Calls `use(expert, value)` for this lane's experts.
  template <class Use>
  QB_DEVICE void for_each(Use use) const {
#pragma unroll 1
    for (int first = lane(); first < experts; first += kBatch * kLanes) {
      float values[kBatch];
      load(first, values);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes < experts) use(first + i * kLanes, values[i]);
      }
    }
  }

  const void* start;
  int dtype, experts;
};

struct Row {
  QB_DEVICE Row(const Chunk& chunk, int index, int32_t* memory)
      : index(index),
        token(chunk.first_token + index),
        input(chunk.scores, chunk.dtype, chunk.experts, token),
        keys(memory),
        binned(memory + RowLayout(chunk).binned),
        groups(memory + RowLayout(chunk).groups) {}

  int index;  // in the chunk
  int64_t token;
  InputRow input;
  // In shared memory.
  Key* keys;    // [experts]: the biased scores
  Key* binned;  // [experts]: for `margin` those again, and for `k3` the scores
  Key* groups;  // [groups]: their strengths, and later their gaps
};

// expert / group_size without a division. It is exact, as expert * group_size < 2^24.
constexpr int kGroupShift = 24;
QB_DEVICE int group_of(const Chunk& chunk, int expert) {
  return static_cast<int>(uint64_t(uint32_t(expert)) * chunk.group_multiplier >> kGroupShift);
}

}  // namespace qb
