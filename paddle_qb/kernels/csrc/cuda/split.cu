// The split on a GPU, in three launches: one counts, one finds the quotas, and one assigns.
#include "../split_rule.h"
#include "launch.cuh"
#include "warp.cuh"

namespace qb {
namespace {

constexpr int kScanThreads = 1024, kSolveThreads = 256;
constexpr int kBlocksWithoutCopies = 16;
constexpr size_t kSharedWithoutAsking = 48 << 10;

struct WholeBlock {
  template <class Work>
  QB_DEVICE void each(int n, Work work) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) work(i);
    __syncthreads();
  }
};

// -1 for an id of no expert.
QB_DEVICE int expert_at(const QbSplitArgs& args, int64_t i) {
  const int64_t id = args.index_bytes == 4 ? __ldg(static_cast<const int32_t*>(args.ids) + i)
                                           : __ldg(static_cast<const int64_t*>(args.ids) + i);
  return names_expert(id, args.network.experts) ? static_cast<int>(id) : -1;
}

QB_DEVICE void set_slot(const QbSplitArgs& args, int64_t i, int32_t slot) {
  if (args.index_bytes == 4) {
    static_cast<int32_t*>(args.slots)[i] = slot;
  } else {
    static_cast<int64_t*>(args.slots)[i] = slot;
  }
}

// One block, since several would need the counts cleared by a launch of its own.
__global__ void __launch_bounds__(kScanThreads) split_count(const QbSplitArgs args) {
  WholeBlock team;
  team.each(args.network.experts, [&](int expert) { block_memory[expert] = 0; });
  team.each(blockDim.x, [&](int thread) {
#pragma unroll 8
    for (int64_t i = thread; i < args.choices; i += blockDim.x) {
      if (const int expert = expert_at(args, i); expert >= 0) atomicAdd(&block_memory[expert], 1);
    }
  });
  team.each(args.network.experts, [&](int e) { args.own_counts[e] = block_memory[e]; });
}

// One thread searches, and waits for each read. So all that it reads is in shared memory if it
// fits.
template <bool kFitsInBlock>
__global__ void __launch_bounds__(kSolveThreads, 1) split_solve(const QbSplitArgs args) {
  WholeBlock team;
  const int32_t* words = args.network.words;
  int64_t* scratch = args.workspace + args.network.holders;
  if constexpr (kFitsInBlock) {
    scratch = reinterpret_cast<int64_t*>(block_memory);
    int32_t* copy = reinterpret_cast<int32_t*>(scratch + Flow::words(args.network));
    team.each(Network::size(args.network), [&](int i) { copy[i] = words[i]; });
    words = copy;
  }
  Flow(Network(args.network, words), scratch).split(team, args.counts, args.rank, args.workspace);
}

// Each warp takes a stretch of the ids, and first counts the expert in it for the warps behind it.
QB_DEVICE void assign_copied(const QbSplitArgs& args, const Network& network, int index) {
  const int expert = network.expert_of[index];
  const int64_t stretch = mean_rounded_up(args.choices, blockDim.x) * kLanes;
  const int64_t begin = warp_in_block() * stretch + lane(), end = begin + stretch;
  const auto is_chosen = [&](int64_t i) {
    return i < args.choices && expert_at(args, i) == expert;
  };
  int32_t found = 0;
#pragma unroll 8
  for (int64_t i = begin; i < end; i += kLanes) found += is_chosen(i);
  found = warp_sum(found);
  if (lane() == 0) block_memory[warp_in_block()] = found;
  __syncthreads();
  int32_t before = warp_sum(lane() < warp_in_block() ? block_memory[lane()] : 0);
  int holder = network.holders_begin(index);
  int64_t quota_end = args.workspace[holder];
  for (int64_t i = begin; i < end; i += kLanes) {
    const unsigned lanes = lanes_where(is_chosen(i));
    if (lanes >> lane() & 1) {
      const int32_t turn = before + __popc(lanes & ((1u << lane()) - 1));
      while (turn >= quota_end) quota_end += args.workspace[++holder];
      set_slot(args, i, network.slot_of[holder]);
    }
    before += __popc(lanes);
  }
}

// A block for each copied expert, whose choices must be numbered in order, and a few for the rest.
__global__ void __launch_bounds__(kScanThreads) split_assign(const QbSplitArgs args) {
  const Network network(args.network, args.network.words);
  const int block = static_cast<int>(blockIdx.x) - network.copied;
  if (block < 0) return assign_copied(args, network, blockIdx.x);
  const int stride = kBlocksWithoutCopies * blockDim.x;
  for (int64_t i = block * blockDim.x + threadIdx.x; i < args.choices; i += stride) {
    const int expert = expert_at(args, i);
    if (expert < 0) {
      set_slot(args, i, -1);
    } else if (network.targets[expert] >= 0) {
      set_slot(args, i, network.targets[expert]);
    }
  }
}

cudaError_t enqueue_count(const QbSplitArgs& args, int threads) {
  const size_t shared_bytes = args.network.experts * sizeof(int32_t);
  return launch(split_count, 1, threads, shared_bytes, args.stream, args);
}

cudaError_t enqueue_assign(const QbSplitArgs& args, int threads) {
  const QbNetwork& network = args.network;
  if (network.copied) {
    const size_t bytes =
        Flow::words(network) * sizeof(int64_t) + Network::size(network) * sizeof(int32_t);
    const bool fits = bytes <= kSharedWithoutAsking;
    const auto error = launch(fits ? split_solve<true> : split_solve<false>, 1,
                              fewer(threads, kSolveThreads), fits ? bytes : 0, args.stream, args);
    if (error) return error;
  }
  const int blocks = network.copied + kBlocksWithoutCopies;
  return launch(split_assign, blocks, threads, kLanes * sizeof(int32_t), args.stream, args);
}

template <class Enqueue>
int32_t run(const QbSplitArgs& args, Enqueue enqueue) {
  return on_device(args.device, [&] {
    int limit;
    const auto error = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxThreadsPerBlock, args.device);
    return error ? error : enqueue(args, fewer(limit, kScanThreads));
  });
}

}  // namespace
}  // namespace qb

int32_t qb_split_workspace_words(const QbNetwork* network) {
  return qb::split_workspace_words(*network);
}

int32_t qb_split_count(const QbSplitArgs* args) {
  if (const qb::Error error = qb::validate_count(*args)) return error;
  return qb::run(*args, qb::enqueue_count);
}

int32_t qb_split_assign(const QbSplitArgs* args) {
  if (const qb::Error error = qb::validate_assign(*args)) return error;
  return args->choices == 0 ? qb::kOk : qb::run(*args, qb::enqueue_assign);
}
