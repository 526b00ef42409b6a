// A warp writes the bin of each of its row's scores, so that the second kernel need not score
// again.
#pragma once
#include "groups.cuh"

namespace qb {

// The experts that a row takes.
struct Choices {
  int experts[kChoicesPerLane];  // -1: none
  float biased[kChoicesPerLane];
  float last_in, first_out;
};

template <class Bin, class BinOf>
QB_DEVICE void write_each_bin(const Chunk& chunk, const Row& row, Bin* bins, BinOf bin_of) {
#pragma unroll 4
  for (int expert = lane(); expert < chunk.experts; expert += kLanes) {
    bins[expert] = bin_of(value_of(row.binned[expert]), expert);
  }
}

// All are binned as passed over, and then the few chosen ones are put right.
QB_DEVICE void write_margin_bins(const Chunk& chunk, const Row& row, const Choices& choices) {
  uint8_t* bins = static_cast<uint8_t*>(chunk.row_bins) + row.index * chunk.experts;
  if (chunk.excludes_groups()) {
    write_each_bin(chunk, row, bins, [&](float biased, int expert) {
      return margin_bin_passed_over(biased, choices.last_in, gap_of(chunk, row, expert));
    });
  } else {
    write_each_bin(chunk, row, bins, [&](float biased, int) {
      return kMarginSide + margin_key(choices.last_in - biased);
    });
  }
  __syncwarp();  // other lanes wrote the bins of the chosen
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int expert = choices.experts[i];
    if (expert >= 0) bins[expert] = margin_bin_chosen(choices.biased[i], choices.first_out);
  }
}

template <class Bin>
QB_DEVICE void write_k3_bins(const Chunk& chunk, const Row& row, float first_out) {
  float least = INFINITY, most = -INFINITY;
#pragma unroll 4
  for (int expert = lane(); expert < chunk.experts; expert += kLanes) {
    const float bias = __ldg(chunk.bias + expert);
    least = fminf(least, bias);
    most = fmaxf(most, bias);
  }
  const float low = -value_of(warp_max(key_of(-least))) - 1;
  const float span = (value_of(warp_max(key_of(most))) + 1) - low;
  write_each_bin(chunk, row, static_cast<Bin*>(chunk.row_bins) + row.index * chunk.experts,
                 [&](float score, int) { return k3_bin(score, first_out, low, span, chunk.bins); });
}

QB_DEVICE void write_bins(const Chunk& chunk, const Row& row, const Choices& choices) {
  if (chunk.method == QB_MARGIN) return write_margin_bins(chunk, row, choices);
  if (chunk.has_wide_bins()) return write_k3_bins<uint16_t>(chunk, row, choices.first_out);
  write_k3_bins<uint8_t>(chunk, row, choices.first_out);
}

}  // namespace qb
