// The first kernel: one warp a row picks the experts, and notes the row's cutoff.
#pragma once
#include "chunk.cuh"
#include "groups.cuh"
#include "tournament.cuh"

namespace qb {

constexpr int kSelectWarps = 4;

// Where a warp keeps what, in words from the start of its share of the block's memory.
struct RowLayout {
  __host__ __device__ explicit RowLayout(const Chunk& chunk)
      : strengths(padded(chunk.experts)),
        chosen(strengths + (chunk.excludes_groups ? padded(chunk.groups) : 0)),
        words(chosen + padded(chunk.top_k)) {}

  static constexpr int keys = 0;
  int strengths, chosen, words;
};

// A lane's batch of experts, 32 apart from `first`. Past the row's end it reads the last again.
// Returns false if a biased score is NaN or +inf.
template <bool kMayPassTheEnd>
QB_DEVICE bool load_key_batch(const Chunk& chunk, int row, int first, uint32_t seed, Key* keys) {
  int experts[kBatch], offsets[kBatch];
  float scores[kBatch], bias[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    experts[i] = kMayPassTheEnd ? min(first + i * kLanes, chunk.experts - 1) : first + i * kLanes;
    offsets[i] = row * chunk.experts + experts[i];
    bias[i] = __ldg(chunk.bias + experts[i]);
  }
  load_scores(chunk, offsets, scores);
  if (chunk.jitter_step) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) scores[i] = jittered(scores[i], seed, experts[i]);
  }
  bool is_good = true;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const float biased = scores[i] + bias[i];
    is_good &= biased < INFINITY;
    if (experts[i] == first + i * kLanes) keys[first + i * kLanes] = key_of(biased);
  }
  return is_good;
}

QB_DEVICE bool load_keys(const Chunk& chunk, int row, uint32_t seed, Key* keys) {
  constexpr int kWidth = kBatch * kLanes;
  bool is_good = true;
  int start = 0;
#pragma unroll 1
  for (; start + kWidth <= chunk.experts; start += kWidth) {
    is_good &= load_key_batch<false>(chunk, row, start + lane(), seed, keys);
  }
  if (start < chunk.experts)
    is_good &= load_key_batch<true>(chunk, row, start + lane(), seed, keys);
  const int spare = chunk.experts + lane();
  if (spare < padded(chunk.experts)) keys[spare] = kAbsent;
  return !lanes_where(!is_good);
}

// Fills the row's `chosen` and returns its cutoff, which is not counted if the row is bad.
template <int kDepth>
QB_DEVICE Cutoff choose_experts(const Chunk& chunk, int row, int32_t* memory) {
  const RowLayout layout(chunk);
  const uint32_t seed =
      chunk.jitter_step ? jitter_seed(*chunk.jitter_step, chunk.first_token + row) : 0;
  Key* keys = memory + layout.keys;
  if (!load_keys(chunk, row, seed, keys)) return Cutoff::not_counted();
  if (chunk.excludes_groups) {
    exclude_weak_groups<kDepth>(chunk, row, keys, memory + layout.strengths);
  }

  Tournament<kDepth> experts(keys, chunk.experts);
  Winner last{};
#pragma unroll 1
  for (int rank = 0; rank < chunk.top_k; ++rank) {
    last = experts.pop();
    if (lane() == 0) memory[layout.chosen + rank] = last.index;
  }
  const float first_out = value_of(experts.pop().key);
  if (first_out == -INFINITY) return Cutoff::not_counted();
  return {value_of(last.key), first_out, last.index, seed};
}

QB_DEVICE void write_indices(const Chunk& chunk, int row, const int32_t* chosen) {
  __syncwarp();  // lane 0 wrote `chosen`
#pragma unroll 1
  for (int rank = lane(); rank < chunk.top_k; rank += kLanes) {
    chunk.indices[row * chunk.top_k + rank] =
        chosen ? chosen[rank]
               : round_robin(chunk.first_token + row, rank, chunk.top_k, chunk.experts);
  }
}

QB_DEVICE void write_bin_range(const Chunk& chunk) {
  Key most = kAbsent, most_negated = kAbsent;
#pragma unroll 4
  for (int expert = lane(); expert < chunk.experts; expert += kLanes) {
    most = max(most, key_of(chunk.bias[expert]));
    most_negated = max(most_negated, key_of(-chunk.bias[expert]));
  }
  const float low = -value_of(warp_max(most_negated)) - 1;
  const float high = value_of(warp_max(most)) + 1;
  if (lane() == 0) *chunk.bin_range = {low, high - low};
}

template <int kDepth>
__global__ void __launch_bounds__(kSelectWarps* kLanes) select_experts(const Chunk chunk) {
  // A reduction's result is known to be the same in all lanes, which spares checks for divergence.
  const int warp = warp_max(warp_in_block());
  const int row = blockIdx.x * warps_in_block() + warp;
  if (row >= chunk.padded_rows()) return;
  if (row == 0 && chunk.bin_range) write_bin_range(chunk);

  const RowLayout layout(chunk);
  int32_t* memory = block_memory + warp * layout.words;
  const bool is_real = row < chunk.rows && (!chunk.mask || chunk.mask[row]);
  const Cutoff cutoff =
      is_real ? choose_experts<kDepth>(chunk, row, memory) : Cutoff::not_counted();
  if (row < chunk.rows) {
    write_indices(chunk, row, cutoff.is_counted() ? memory + layout.chosen : nullptr);
  }
  if (chunk.cutoffs && lane() == 0) {
    chunk.cutoffs[row] = cutoff;
    if (is_real && !cutoff.is_counted()) atomicAdd(chunk.bad_rows, 1);
  }
}

}  // namespace qb
