// The second kernel: a block counts a slice of the rows (x), for 32 experts (y) and a window of the
// bins (z), in shared memory. Then it adds the counters that are not zero to the histogram.
#pragma once
#include "chunk.cuh"

namespace qb {

constexpr int kCountThreads = 1024;

// One lane counts one expert, so in this layout no two lanes of a warp ever meet in a bank.
struct Tile {
  static constexpr int kOtherRows = 2;  // the load, and the spare
  static __host__ __device__ int words(int bins) { return (bins + kOtherRows) * kLanes; }

  int32_t* load;      // [32 experts]
  int32_t* counters;  // [bins + 1, 32 experts]; the spare row takes other windows' bins
  int first_expert, first_bin, bins;
};

// One expert's scores in kBatch rows. Those past the chunk's end repeat the last, and do not count.
struct Batch {
  QB_DEVICE Batch(const Chunk& chunk, int first_row, int expert) {
    int offsets[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      offsets[i] = min(first_row + i, chunk.rows - 1) * chunk.experts + expert;
      cutoffs[i] = (chunk.cutoffs + first_row)[i];
    }
    load_scores(chunk, offsets, scores);
    if (!chunk.jitter_step) return;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      scores[i] = jittered(scores[i], cutoffs[i].jitter_seed, expert);
    }
  }

  Cutoff cutoffs[kBatch];
  float scores[kBatch];
};

// margin_bin_chosen or margin_bin_passed_over, without a branch for the lanes to part at.
QB_DEVICE int margin_bin(float biased, const Cutoff& cutoff, float gap, bool is_chosen) {
  const float distance = cutoff.last_in - biased;
  const float behind = gap == kAllowed ? distance : fmaxf(distance, gap);
  const int key = margin_key(is_chosen ? biased - cutoff.first_out : behind);
  return key ^ (is_chosen ? kMarginSide - 1 : kMarginSide);  // 127 - key, or 128 + key
}

template <QbMethod kMethod, bool kExcludesGroups>
QB_DEVICE void count_rows(const Chunk& chunk, const Tile& tile, int expert) {
  const float bias = chunk.bias[expert];
  const BinRange range = kMethod == QB_K3 ? *chunk.bin_range : BinRange{};
  const uint32_t group = expert / chunk.group_size;
  const int warp = warp_in_block() * gridDim.x + blockIdx.x;  // shares out the last round evenly
  const int stride = gridDim.x * warps_in_block() * kBatch;
  int32_t* column = tile.counters + lane();
  int load = 0;
#pragma unroll 1
  for (int first = warp * kBatch; first < chunk.rows; first += stride) {
    const Batch batch(chunk, first, expert);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Cutoff& cutoff = batch.cutoffs[i];
      const bool has_gap = kExcludesGroups && cutoff.is_counted();
      const float gap =
          has_gap ? __ldg(chunk.gaps + ((first + i) * chunk.groups + group)) : kAllowed;
      const float score = batch.scores[i], biased = score + bias;
      const bool is_chosen = cutoff.admits(biased, expert) & (gap == kAllowed);
      const int bin = kMethod == QB_MARGIN
                          ? margin_bin(biased, cutoff, gap, is_chosen)
                          : k3_bin(score, cutoff.first_out, range.low, range.span, chunk.bins);
      const uint32_t place = min(uint32_t(bin - tile.first_bin), uint32_t(tile.bins));
      atomicAdd(&column[place * kLanes], cutoff.is_counted());
      load += is_chosen;
    }
  }
  atomicAdd(&tile.load[lane()], load);
}

// The histogram has each expert's bins side by side, so the lanes of a flush read down a column.
// Shuffling each row in its own way first spreads every column over all the banks.
QB_DEVICE int shuffled(int bin, int column) { return bin * kLanes + (column ^ (bin % kLanes)); }

QB_DEVICE void shuffle_rows(const Tile& tile) {
  for (int bin = warp_in_block(); bin < tile.bins; bin += warps_in_block()) {
    const int32_t count = tile.counters[bin * kLanes + lane()];
    __syncwarp();  // another lane is about to write here
    tile.counters[shuffled(bin, lane())] = count;
  }
}

QB_DEVICE void flush(const Chunk& chunk, const Tile& tile) {
  const int columns = min(kLanes, chunk.experts - tile.first_expert);
  for (int column = warp_in_block(); column < columns; column += warps_in_block()) {
    int32_t* bins = chunk.histogram + (tile.first_expert + column) * chunk.bins + tile.first_bin;
#pragma unroll 4
    for (int bin = lane(); bin < tile.bins; bin += kLanes) {
      const int32_t count = tile.counters[shuffled(bin, column)];
      if (count) atomicAdd(&bins[bin], count);
    }
  }
  if (tile.first_bin == 0 && warp_in_block() == 0 && lane() < columns) {
    atomicAdd(&chunk.load[tile.first_expert + lane()], tile.load[lane()]);
  }
}

template <QbMethod kMethod, bool kExcludesGroups>
__global__ void __launch_bounds__(kCountThreads) count_bins(const Chunk chunk, int window) {
  const int first_bin = blockIdx.z * window, first_expert = blockIdx.y * kLanes;
  const Tile tile{block_memory, block_memory + kLanes, first_expert, first_bin,
                  min(window, chunk.bins - first_bin)};
  for (int word = threadIdx.x; word < Tile::words(tile.bins); word += blockDim.x) {
    block_memory[word] = 0;
  }
  __syncthreads();  // the counters are zero
  const int expert = first_expert + lane();
  if (expert < chunk.experts) count_rows<kMethod, kExcludesGroups>(chunk, tile, expert);
  __syncthreads();  // every row is counted
  shuffle_rows(tile);
  __syncthreads();  // every row is shuffled
  flush(chunk, tile);
}

}  // namespace qb
