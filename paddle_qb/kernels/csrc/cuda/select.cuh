// The first kernel: one warp a row picks the experts, weighs them, and bins every score.
#pragma once
#include "bins.cuh"
#include "scores.cuh"
#include "weights.cuh"

namespace qb {

constexpr int kSelectWarps = 4;

// False if the row is bad.
template <int kDepth, class BiasOf>
QB_DEVICE bool choose_experts(const Chunk& chunk, const Row& row, float sum, BiasOf bias_of,
                              Choices& choices) {
  if (!load_keys(chunk, row, sum, bias_of)) return false;
  if (chunk.excludes_groups()) exclude_weak_groups<kDepth>(chunk, row);

  Tournament<kDepth> experts(row.keys, chunk.experts);
  Winner last{};
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    Winner mine{0, -1};
#pragma unroll 1
    for (int rank = 0; rank < min(chunk.top_k - i * kLanes, kLanes); ++rank) {
      last = experts.pop();
      if (lane() == rank) mine = last;
    }
    choices.experts[i] = mine.index;
    choices.biased[i] = value_of(mine.key);
  }
  choices.last_in = value_of(last.key);
  choices.first_out = value_of(experts.peek());
  return choices.first_out != -INFINITY;
}

QB_DEVICE int nonzero_bytes(uint32_t word) {
  return __popc((((word & 0x7f7f7f7fu) + 0x7f7f7f7fu) | word) & 0x80808080u);
}

QB_DEVICE int64_t masked_turn(const Chunk& chunk, int64_t token) {
  constexpr int kQuad = sizeof(int4);
  const int before = token % kMaskSpan;
  const uint8_t* span = chunk.mask + (token - before);
  const int head = min(before, int(-reinterpret_cast<uintptr_t>(span) % kQuad));
  const int tail = before - (before - head) % kQuad;
  int real = (lane() < head && span[lane()]) + (tail + lane() < before && span[tail + lane()]);
#pragma unroll 4
  for (int i = head + lane() * kQuad; i < tail; i += kLanes * kQuad) {
    const int4 quad = *reinterpret_cast<const int4*>(span + i);
    real += nonzero_bytes(quad.x) + nonzero_bytes(quad.y) + nonzero_bytes(quad.z) +
            nonzero_bytes(quad.w);
  }
  return token / kMaskSpan + before - warp_sum(real);
}

QB_DEVICE void take_turn(const Chunk& chunk, int64_t turn, int (&experts)[kChoicesPerLane]) {
  const int first = round_robin(turn, 0, chunk.top_k, chunk.experts);
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int rank = i * kLanes + lane(), expert = first + rank;
    experts[i] = rank >= chunk.top_k      ? -1
                 : expert < chunk.experts ? expert
                                          : expert - chunk.experts;
  }
}

// Returns whether the row's own scores chose.
template <int kDepth>
QB_DEVICE bool write_indices(const Chunk& chunk, const Row& row, bool is_padding, float sum,
                             Choices& choices) {
  const auto bias_of = [&](int expert) { return __ldg(chunk.bias + expert); };
  const bool has_chosen = !is_padding && choose_experts<kDepth>(chunk, row, sum, bias_of, choices);
  if (!has_chosen) {
    take_turn(chunk, is_padding ? masked_turn(chunk, row.token) : row.token, choices.experts);
  }
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int expert = choices.experts[i];
    if (expert >= 0) chunk.indices[row.token * chunk.top_k + i * kLanes + lane()] = expert;
  }
  return has_chosen;
}

QB_DEVICE void read_indices(const Chunk& chunk, const Row& row, int (&experts)[kChoicesPerLane]) {
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int rank = i * kLanes + lane();
    const int64_t index = rank < chunk.top_k ? chunk.indices[row.token * chunk.top_k + rank] : -1;
    experts[i] = names_expert(index, chunk.experts) ? index : -1;
  }
}

// The row chooses again, under the control's bias. A barrier has followed every read of another
// lane's shared memory by now, so that may be overwritten.
template <int kDepth>
QB_DEVICE void write_control_choices(const Chunk& chunk, const Row& row, bool is_real) {
  const float* bias = control_bias(chunk);
  const auto bias_of = [&](int expert) { return bias ? __ldg(bias + expert) : 0.0f; };
  const float sum = is_real && selection_score(chunk) == QB_SOFTMAX ? measure_softmax(row).sum : 0;
  Choices choices{};
  const bool is_counted = is_real && choose_experts<kDepth>(chunk, row, sum, bias_of, choices);
  int32_t* experts = chunk.control_choices + row.index * chunk.top_k;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int rank = i * kLanes + lane();
    if (rank < chunk.top_k) experts[rank] = is_counted ? choices.experts[i] : -1;
  }
}

template <int kDepth>
__global__ void __launch_bounds__(kSelectWarps* kLanes) select_experts(const Chunk chunk) {
  const int warp = uniform_warp_in_block(), index = blockIdx.x * warps_in_block() + warp;
  if (index >= chunk.rows) return;
  const Row row(chunk, index, block_memory + warp * RowLayout(chunk).words);
  // A vote's result is known to be the same in all lanes, like the warp's number.
  const bool is_real = lanes_where(!chunk.mask || chunk.mask[row.token]);
  const bool is_padding = !is_real && !chunk.routes_masked;
  const QbSoftmax softmax =
      needs_softmax(chunk) && !is_padding ? measure_softmax(row) : QbSoftmax{};

  Choices choices{};
  if (chunk.is_given) {
    read_indices(chunk, row, choices.experts);
  } else {
    const bool has_chosen = write_indices<kDepth>(chunk, row, is_padding, softmax.sum, choices);
    if (chunk.load && lane() == 0) {
      chunk.counted[index] = is_real && has_chosen;
      if (is_real && !has_chosen) atomicAdd(chunk.bad_rows, 1);
    }
    if (chunk.histogram && is_real && has_chosen) write_bins(chunk, row, choices);
  }
  if (chunk.weights) {
#pragma unroll
    for (int& expert : choices.experts) expert = is_padding ? -1 : expert;
    write_weights(chunk, row, choices.experts, softmax);
  }
  if (lanes_where(is_control_step(chunk))) write_control_choices<kDepth>(chunk, row, is_real);
}

}  // namespace qb
