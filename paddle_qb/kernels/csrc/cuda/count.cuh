// The second kernel. A block counts a slice (x) of the rows' bins, for 32 experts (y) and a window
// of the bins (z), in shared memory, and then adds the counters that are not zero to the histogram.
// The blocks past the last expert count the loads, from the indices; qb_count launches those alone.
#pragma once
#include "row.cuh"

namespace qb {

constexpr int kCountThreads = 1024;

struct Tally {
  QbCountArgs choices;   // with a histogram, its mask is there, and says which rows have bins
  const void* row_bins;  // [choices.tokens, experts]
  int32_t* histogram;    // null: only loads are counted
  int bins, window;
  Chunk chunk;  // for its control; all zero without a histogram
};

// One lane counts one expert, so in this layout no two lanes of a warp ever meet in a bank.
struct Tile {
  static constexpr int kSpareRows = 1;  // for other windows' bins
  static __host__ __device__ int words(int bins) { return (bins + kSpareRows) * kLanes; }

  int32_t* counters;  // [bins + 1, 32 experts]
  int first_expert, first_bin, bins;
};

QB_DEVICE void clear_shared(int words) {
  for (int word = threadIdx.x; word < words; word += blockDim.x) block_memory[word] = 0;
  __syncthreads();  // the counters are zero
}

template <class Bin>
QB_DEVICE void count_rows(const Tally& tally, const Tile& tile, int expert) {
  const int rows = tally.choices.tokens, experts = tally.choices.experts;
  const Bin* column = static_cast<const Bin*>(tally.row_bins) + expert;
  const int warp = warp_in_block() * gridDim.x + blockIdx.x;  // shares out the last round evenly
  const int stride = gridDim.x * warps_in_block() * kBatch;
#pragma unroll 1
  for (int first = warp * kBatch; first < rows; first += stride) {
    int bins[kBatch], counted[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = min(first + i, rows - 1);
      bins[i] = __ldg(column + row * experts);
      counted[i] = __ldg(tally.choices.mask + row);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t place = min(uint32_t(bins[i] - tile.first_bin), uint32_t(tile.bins));
      atomicAdd(&tile.counters[place * kLanes + lane()], first + i < rows ? counted[i] : 0);
    }
  }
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

QB_DEVICE void flush(const Tally& tally, const Tile& tile) {
  const int columns = min(kLanes, tally.choices.experts - tile.first_expert);
  for (int column = warp_in_block(); column < columns; column += warps_in_block()) {
    int32_t* bins = tally.histogram + (tile.first_expert + column) * tally.bins + tile.first_bin;
#pragma unroll 4
    for (int bin = lane(); bin < tile.bins; bin += kLanes) {
      const int32_t count = tile.counters[shuffled(bin, column)];
      if (count) atomicAdd(&bins[bin], count);
    }
  }
}

template <class Bin>
QB_DEVICE void count_bins(const Tally& tally) {
  const int first_bin = blockIdx.z * tally.window, first_expert = blockIdx.y * kLanes;
  const Tile tile{block_memory, first_expert, first_bin, min(tally.window, tally.bins - first_bin)};
  clear_shared(Tile::words(tile.bins));
  const int expert = first_expert + lane();
  if (expert < tally.choices.experts) count_rows<Bin>(tally, tile, expert);
  __syncthreads();  // every row is counted
  shuffle_rows(tile);
  __syncthreads();  // every row is shuffled
  flush(tally, tile);
}

template <class Index>
QB_DEVICE void count_indices(const QbCountArgs& args) {
  const Index* indices = static_cast<const Index*>(args.indices);
  const uint32_t top_k = args.top_k, threads = gridDim.x * blockDim.x;
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  // A thread steps through rows and ranks, which spares it a division for each index.
  const uint32_t more_tokens = threads / top_k, more_ranks = threads % top_k;
  uint32_t rank = thread % top_k;
#pragma unroll 1
  for (int64_t token = thread / top_k; token < args.tokens;) {
    Index experts[kBatch];
    bool counted[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = token < args.tokens;
      experts[i] = exists ? __ldg(indices + token * top_k + rank) : -1;
      counted[i] = !(exists && args.mask) || !__ldg(args.mask + token) != !args.counts_masked;
      rank += more_ranks;
      token += more_tokens + (rank >= top_k);
      rank -= rank >= top_k ? top_k : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (counted[i] && names_expert(experts[i], args.experts))
        atomicAdd(&block_memory[experts[i]], 1);
    }
  }
}

QB_DEVICE void count_loads(const QbCountArgs& args) {
  clear_shared(args.experts);
  args.index_bytes == 4 ? count_indices<int32_t>(args) : count_indices<int64_t>(args);
  __syncthreads();  // every index is counted
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
    const int32_t load = block_memory[expert];
    if (load) atomicAdd(&args.load[expert], load);
    if (load && args.micro_batch) atomicAdd(&args.micro_batch[expert], load);
  }
}

// It needs no barrier after the loads: a thread clears only the counters that it has flushed.
QB_DEVICE void count_control(const Chunk& chunk) {
  count_loads({chunk.control_choices, nullptr, chunk.control, nullptr, nullptr, chunk.rows,
               chunk.experts, chunk.top_k, sizeof(int32_t), false, 0});
}

template <class Bin>
__global__ void __launch_bounds__(kCountThreads) count_choices(const Tally tally) {
  if (blockIdx.y + 1 < gridDim.y) {
    count_bins<Bin>(tally);
  } else if (blockIdx.z == 0) {
    count_loads(tally.choices);
    if (is_control_step(tally.chunk)) count_control(tally.chunk);
  }
}

}  // namespace qb
