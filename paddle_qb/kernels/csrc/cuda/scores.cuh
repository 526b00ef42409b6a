// A warp reads its row: widened, scored, jittered and biased.
#pragma once
#include "row.cuh"

namespace qb {

static_assert(kPartialSums == kLanes, "a lane holds one of softmax's partial sums");

// Leaves the bits of the exponentials in `keys`. Each lane touches only its own experts.
QB_DEVICE QbSoftmax measure_softmax(const Row& row) {
  float peak = -INFINITY, sum = 0;
  row.input.for_each([&](int expert, float logit) {
    row.keys[expert] = bits_of(logit);
    peak = fmaxf(peak, logit);
  });
  peak = value_of(warp_max(key_of(peak)));
#pragma unroll 4
  for (int expert = lane(); expert < row.input.experts; expert += kLanes) {
    const float exponential = exp_of_negative(float_of(row.keys[expert]) - peak);
    row.keys[expert] = bits_of(exponential);
    sum += exponential;
  }
  return {peak, warp_sum(sum)};
}

// One batch of the row, from expert `start`. Returns false if a biased score is NaN or +inf.
template <bool kMayPassTheEnd, class BiasOf>
QB_DEVICE bool load_key_batch(const Chunk& chunk, const Row& row, int start, float reciprocal,
                              uint32_t seed, BiasOf bias_of) {
  const int first = start + lane(), score = selection_score(chunk);
  // The test is the same for all lanes, and spares a short row the work of a whole batch.
  const auto for_each = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!kMayPassTheEnd || start + i * kLanes < chunk.experts) use(i, first + i * kLanes);
    }
  };
  float scores[kBatch] = {}, bias[kBatch] = {};
  for_each([&](int i, int expert) {
    bias[i] = bias_of(kMayPassTheEnd ? min(expert, chunk.experts - 1) : expert);
  });
  if (score == QB_SOFTMAX) {
    for_each([&](int i, int expert) { scores[i] = float_of(row.keys[expert]) * reciprocal; });
  } else {
    row.input.load<kMayPassTheEnd>(first, scores);
  }
  if (score == QB_SIGMOID) for_each([&](int i, int) { scores[i] = sigmoid(scores[i]); });
  if (score == QB_SQRT_SOFTPLUS)
    for_each([&](int i, int) { scores[i] = sqrt_softplus(scores[i]); });
  if (chunk.jitter_step) {
    for_each([&](int i, int expert) { scores[i] = jittered(scores[i], seed, expert); });
  }
  if (row.binned != row.keys) {
    for_each([&](int i, int expert) {
      row.binned[expert] = key_of(chunk.method == QB_K3 ? scores[i] : scores[i] + bias[i]);
    });
  }
  bool is_good = true;
  for_each([&](int i, int expert) {
    const float biased = scores[i] + bias[i];
    const bool is_spare = kMayPassTheEnd && expert >= chunk.experts;
    is_good &= is_spare | (biased < INFINITY);
    row.keys[expert] = is_spare ? kAbsent : key_of(biased);
  });
  return is_good;
}

// Fills `keys` up to a multiple of 32. Choosing on softmax needs the row's `sum`.
template <class BiasOf>
QB_DEVICE bool load_keys(const Chunk& chunk, const Row& row, float sum, BiasOf bias_of) {
  constexpr int kWidth = kBatch * kLanes;
  const uint32_t seed = chunk.jitter_step ? jitter_seed(*chunk.jitter_step, row.token) : 0;
  const float reciprocal = selection_score(chunk) == QB_SOFTMAX ? 1 / sum : 0;
  bool is_good = true;
  int start = 0;
#pragma unroll 1
  for (; start + kWidth <= chunk.experts; start += kWidth) {
    is_good &= load_key_batch<false>(chunk, row, start, reciprocal, seed, bias_of);
  }
  if (start < chunk.experts) {
    is_good &= load_key_batch<true>(chunk, row, start, reciprocal, seed, bias_of);
  }
  return !lanes_where(!is_good);
}

}  // namespace qb
