// The weights of a row's experts, and the kernel that gives their gradient. A warp takes a row.
#pragma once
#include "row.cuh"

namespace qb {

constexpr int kBackwardWarps = 4;

// `experts` holds -1 where there is none. `softmax` is needed if weighs_whole_row.
QB_DEVICE void write_weights(const Chunk& chunk, const Row& row,
                             const int (&experts)[kChoicesPerLane], QbSoftmax softmax) {
  float logits[kChoicesPerLane], top = -FLT_MAX;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    logits[i] = experts[i] < 0 ? -INFINITY : widened(row.input.start, chunk.dtype, experts[i]);
    top = fmaxf(top, logits[i]);
  }
  const bool is_whole = weighs_whole_row(chunk);
  top = chunk.renormalize ? value_of(warp_max(key_of(top))) : is_whole ? softmax.peak : 0;
  Scored scored[kChoicesPerLane] = {};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (experts[i] < 0) continue;
    scored[i] = score_and_slope(chunk.score, clear_of_underflow(chunk.score, logits[i], top));
    sum += scored[i].value;
  }
  sum = chunk.renormalize ? warp_sum(sum) : is_whole ? softmax.sum : 1;
  const float divisor = sum == 0 ? 1 : sum;
  const SavedRow saved = chunk.saved ? saved_row(chunk.saved, chunk.top_k, row.token) : SavedRow{};
  if (chunk.saved && lane() == 0) *saved.softmax = softmax;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int rank = i * kLanes + lane();
    if (rank >= chunk.top_k) continue;
    const float share = experts[i] < 0 ? 0 : scored[i].value / divisor;
    chunk.weights[row.token * chunk.top_k + rank] = share * chunk.scale;
    if (!chunk.saved) continue;
    const float slope = scored[i].slope / divisor * chunk.scale;
    saved.choices[rank] = {experts[i], slope, chunk.renormalize ? share : 0};
  }
}

__global__ void __launch_bounds__(kBackwardWarps* kLanes)
    route_backward(const QbBackwardArgs args) {
  const int64_t token = int64_t{blockIdx.x} * warps_in_block() + uniform_warp_in_block();
  if (token >= args.tokens) return;
  const SavedRow saved = saved_row(args.saved, args.top_k, token);
  QbChoice choices[kChoicesPerLane];
  float given[kChoicesPerLane], by_share = 0, by_slope = 0;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int rank = i * kLanes + lane();
    choices[i] = rank < args.top_k ? saved.choices[rank] : QbChoice{-1, 0, 0};
    given[i] = rank < args.top_k ? args.weights_grad[token * args.top_k + rank] : 0;
    if (!names_expert(choices[i].expert, args.experts)) continue;
    by_share += given[i] * choices[i].share;
    by_slope += given[i] * choices[i].slope;
  }
  by_share = warp_sum(by_share);
  by_slope = args.logits ? warp_sum(by_slope) : 0;

  float* gradient = args.logits_grad + token * args.experts;
  // A masked row has no slope, and its logits may be NaN.
  if (by_slope != 0) {
    const float peak = saved.softmax->peak, factor = -by_slope / saved.softmax->sum;
    InputRow(args.logits, args.dtype, args.experts, token).for_each([&](int expert, float logit) {
      gradient[expert] = exp_of_negative(logit - peak) * factor;
    });
  } else {
#pragma unroll 4
    for (int expert = lane(); expert < args.experts; expert += kLanes) gradient[expert] = 0;
  }
  __syncwarp();  // other lanes wrote the gradients of the chosen
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (!names_expert(choices[i].expert, args.experts)) continue;
    // Given indices may name an expert twice.
    atomicAdd(&gradient[choices[i].expert], choices[i].slope * (given[i] - by_share));
  }
}

}  // namespace qb
