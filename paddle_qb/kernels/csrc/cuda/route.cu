// The CUDA library: cuts the tokens into chunks, sizes the launches and enqueues them.
#include <algorithm>

#include "count.cuh"
#include "launch.cuh"
#include "select.cuh"

namespace qb {
namespace {

constexpr int32_t kBadWorkspace = kFirstLibraryError;

constexpr int kMostChunkRows = 1 << 17;
static_assert(int64_t{kMostChunkRows} * QB_MAX_EXPERTS <= INT32_MAX, "offsets are 32 bits");
constexpr int kMostChunkBytes = 8 << 20;  // of workspace
constexpr int kWordBytes = sizeof(int32_t);
constexpr int kSharedWithoutAsking = 48 << 10;
constexpr int kSharedReservedPerBlock = 1 << 10;
constexpr int kLeastSliceRows = 256;  // fewer would not repay clearing and flushing a tile

bool excludes_groups(const QbRouteArgs& args) { return args.top_groups < args.groups; }

int workspace_row_bytes(const QbRouteArgs& args) {
  return sizeof(Cutoff) + (excludes_groups(args) ? args.groups * sizeof(float) : 0);
}

int chunk_rows(const QbRouteArgs& args) {
  const int most = std::min(kMostChunkRows, kMostChunkBytes / workspace_row_bytes(args));
  return static_cast<int>(std::min<int64_t>(args.tokens, most));
}

int64_t workspace_bytes(const QbRouteArgs& args) {
  const int rows = chunk_rows(args), spare_cutoffs = divide_up(rows, kBatch) * kBatch - rows;
  return sizeof(BinRange) + rows * workspace_row_bytes(args) + spare_cutoffs * sizeof(Cutoff);
}

Chunk chunk_at(const QbRouteArgs& args, int64_t first_token) {
  Chunk chunk{};
  static_cast<QbRouteArgs&>(chunk) = args;
  chunk.first_token = first_token;
  chunk.rows = static_cast<int>(std::min<int64_t>(chunk_rows(args), args.tokens - first_token));
  chunk.group_size = args.experts / args.groups;
  chunk.excludes_groups = excludes_groups(args);
  const int64_t score_bytes = args.dtype == QB_FLOAT32 ? 4 : 2;
  chunk.scores = static_cast<const char*>(args.scores) + first_token * args.experts * score_bytes;
  chunk.indices += first_token * args.top_k;
  if (args.mask) chunk.mask += first_token;
  if (args.histogram) {
    BinRange* bin_range = static_cast<BinRange*>(args.workspace);
    chunk.bin_range = args.method == QB_K3 ? bin_range : nullptr;
    chunk.cutoffs = reinterpret_cast<Cutoff*>(bin_range + 1);
    chunk.gaps = reinterpret_cast<float*>(chunk.cutoffs + chunk.padded_rows());
  }
  return chunk;
}

cudaError_t launch_select(const Chunk& chunk) {
  static_assert(Tournament<4>::kCapacity >= QB_MAX_EXPERTS, "a row must fit a tournament");
  const int row_bytes = RowLayout(chunk).words * kWordBytes;
  const int warps = std::min(kSelectWarps, kSharedWithoutAsking / row_bytes);
  auto* kernel = chunk.experts <= Tournament<1>::kCapacity ? select_experts<1> : select_experts<4>;
  return launch(kernel, divide_up(chunk.padded_rows(), warps), warps * kLanes, warps * row_bytes,
                chunk.stream, chunk);
}

auto* count_kernel(const Chunk& chunk) {
  if (chunk.method == QB_K3) {
    return chunk.excludes_groups ? count_bins<QB_K3, true> : count_bins<QB_K3, false>;
  }
  return chunk.excludes_groups ? count_bins<QB_MARGIN, true> : count_bins<QB_MARGIN, false>;
}

struct Device {
  int multiprocessors, shared_limit, thread_limit;
};

cudaError_t launch_count(const Chunk& chunk, const Device& device) {
  const int most_bins = device.shared_limit / (kLanes * kWordBytes) - Tile::kOtherRows;
  const int windows = divide_up(chunk.bins, most_bins), window = divide_up(chunk.bins, windows);
  const int shared_bytes = Tile::words(window) * kWordBytes;
  const int tiles = divide_up(chunk.experts, kLanes);

  // Every slice flushes its own counters, so there are only as many as fill the device once.
  const int blocks_each = 2 * shared_bytes + kSharedReservedPerBlock <= device.shared_limit ? 2 : 1;
  const int room = device.multiprocessors * blocks_each / (tiles * windows);
  const int slices = std::max(1, std::min(room, divide_up(chunk.rows, kLeastSliceRows)));

  auto* kernel = count_kernel(chunk);
  if (shared_bytes > kSharedWithoutAsking) {
    // Always the same limit, so that a call from another thread cannot lower it under this one.
    const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(kernel, attribute, device.shared_limit)) return error;
  }
  const dim3 grid(slices, tiles, windows);
  const int threads = std::min(kCountThreads / blocks_each, device.thread_limit);
  return launch(kernel, grid, threads, shared_bytes, chunk.stream, chunk, window);
}

cudaError_t describe(int index, Device* device) {
  const auto ask = [&](int* to, cudaDeviceAttr what) {
    return cudaDeviceGetAttribute(to, what, index);
  };
  if (auto error = ask(&device->multiprocessors, cudaDevAttrMultiProcessorCount)) return error;
  if (auto error = ask(&device->thread_limit, cudaDevAttrMaxThreadsPerBlock)) return error;
  return ask(&device->shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

// The stream runs the chunks in order, so they can all use the same workspace.
cudaError_t enqueue(const QbRouteArgs& args) {
  Device device;
  if (auto error = describe(args.device, &device)) return error;
  for (int64_t first = 0; first < args.tokens; first += chunk_rows(args)) {
    const Chunk chunk = chunk_at(args, first);
    if (auto error = launch_select(chunk)) return error;
    if (auto error = args.histogram ? launch_count(chunk, device) : cudaSuccess) return error;
  }
  return cudaSuccess;
}

bool lacks_workspace(const QbRouteArgs& args) {
  const auto address = reinterpret_cast<uintptr_t>(args.workspace);
  return args.histogram && (!address || address % alignof(Cutoff));
}

}  // namespace
}  // namespace qb

int32_t qb_abi_version(void) { return QB_ABI_VERSION; }

int64_t qb_workspace_bytes(const QbRouteArgs* args) {
  if (args->tokens < 0 || args->groups < 1 || args->groups > QB_MAX_EXPERTS) return 0;
  return qb::workspace_bytes(*args);
}

int32_t qb_route(const QbRouteArgs* args) {
  if (const qb::Error error = qb::validate(*args)) return error;
  if (args->tokens == 0) return qb::kOk;
  if (qb::lacks_workspace(*args)) return qb::kBadWorkspace;
  return qb::on_device(args->device, [&] { return qb::enqueue(*args); });
}

const char* qb_error_text(int32_t code) {
  if (code == qb::kBadWorkspace) return "counting needs a workspace that is aligned to 16 bytes";
  if (code < qb::kFirstCudaError) return qb::error_text(code);
  return cudaGetErrorString(static_cast<cudaError_t>(code - qb::kFirstCudaError));
}
