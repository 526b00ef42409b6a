// The CUDA library: cuts the tokens into chunks, sizes the launches and enqueues them.
#include <algorithm>

#include "count.cuh"
#include "launch.cuh"
#include "select.cuh"

namespace qb {
namespace {

constexpr int32_t kBadWorkspace = kFirstLibraryError;

constexpr int kMostChunkRows = 1 << 17;
constexpr int kMostChunkBytes = 16 << 20;  // of workspace, which should stay in the L2 cache
constexpr int kWordBytes = sizeof(int32_t);
constexpr int kSharedWithoutAsking = 48 << 10;
constexpr int kSharedReservedPerBlock = 1 << 10;
constexpr int kLeastSliceRows = 256;  // fewer would not repay clearing and flushing a tile
constexpr int kLoadThreads = 512;

int row_bin_bytes(const Chunk& chunk) {
  return chunk.histogram ? chunk.experts * (chunk.has_wide_bins() ? 2 : 1) : 0;
}

int row_control_bytes(const Chunk& chunk) { return chunk.control ? chunk.top_k * kWordBytes : 0; }

int row_workspace_bytes(const Chunk& chunk) {
  return row_control_bytes(chunk) + row_bin_bytes(chunk) + 1;
}

Chunk chunk_at(const QbRouteArgs& args, int64_t first_token) {
  Chunk chunk{};
  static_cast<QbRouteArgs&>(chunk) = args;
  const int most = std::min(kMostChunkRows, kMostChunkBytes / row_workspace_bytes(chunk));
  chunk.first_token = first_token;
  chunk.rows = static_cast<int>(std::min<int64_t>(most, args.tokens - first_token));
  chunk.group_size = args.experts / args.groups;
  chunk.group_multiplier = divide_up(1 << kGroupShift, chunk.group_size);
  if (args.load && args.workspace) {
    chunk.control_choices = static_cast<int32_t*>(args.workspace);
    chunk.row_bins = static_cast<uint8_t*>(args.workspace) + chunk.rows * row_control_bytes(chunk);
    chunk.counted = static_cast<uint8_t*>(chunk.row_bins) + chunk.rows * row_bin_bytes(chunk);
  }
  return chunk;
}

cudaError_t launch_select(const Chunk& chunk) {
  static_assert(Tournament<4>::kCapacity >= QB_MAX_EXPERTS, "a row must fit a tournament");
  static_assert(3 * QB_MAX_EXPERTS * kWordBytes <= kSharedWithoutAsking, "and shared memory");
  const int row_bytes = RowLayout(chunk).words * kWordBytes;
  const int warps = std::min(kSelectWarps, kSharedWithoutAsking / row_bytes);
  auto* kernel = chunk.experts <= Tournament<1>::kCapacity ? select_experts<1> : select_experts<4>;
  return launch(kernel, divide_up(chunk.rows, warps), warps * kLanes, warps * row_bytes,
                chunk.stream, chunk);
}

struct Device {
  int multiprocessors, shared_limit, thread_limit;
};

cudaError_t launch_loads(const QbCountArgs& choices, const Device& device) {
  const int threads = std::min(kLoadThreads, device.thread_limit);
  const int64_t batches = (choices.tokens * choices.top_k - 1) / (threads * kBatch) + 1;
  const int slices = static_cast<int>(std::min<int64_t>(batches, 2 * device.multiprocessors));
  return launch(count_choices<uint8_t>, slices, threads, choices.experts * kWordBytes,
                choices.stream, Tally{choices, nullptr, nullptr, 0, 0, {}});
}

cudaError_t launch_count(const Chunk& chunk, const Device& device) {
  const QbCountArgs choices{chunk.indices + chunk.first_token * chunk.top_k,
                            chunk.counted,
                            chunk.load,
                            chunk.micro_batch,
                            chunk.stream,
                            chunk.rows,
                            chunk.experts,
                            chunk.top_k,
                            sizeof(int64_t),
                            false,
                            chunk.device};
  if (!chunk.histogram) return launch_loads(choices, device);
  const int most_bins = device.shared_limit / (kLanes * kWordBytes) - Tile::kSpareRows;
  const int windows = divide_up(chunk.bins, most_bins), window = divide_up(chunk.bins, windows);
  const int shared_bytes = std::max(Tile::words(window), chunk.experts) * kWordBytes;
  const int columns = divide_up(chunk.experts, kLanes) + 1;

  // Every slice flushes its own counters, so there are only as many as fill the device once.
  const int blocks_each = 2 * shared_bytes + kSharedReservedPerBlock <= device.shared_limit ? 2 : 1;
  const int room = device.multiprocessors * blocks_each / (columns * windows);
  const int slices = std::max(1, std::min(room, divide_up(chunk.rows, kLeastSliceRows)));

  auto* kernel = chunk.has_wide_bins() ? count_choices<uint16_t> : count_choices<uint8_t>;
  if (shared_bytes > kSharedWithoutAsking) {
    // Always the same limit, so that a call from another thread cannot lower it under this one.
    const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(kernel, attribute, device.shared_limit)) return error;
  }
  const int threads = std::min(kCountThreads / blocks_each, device.thread_limit);
  return launch(kernel, dim3(slices, columns, windows), threads, shared_bytes, chunk.stream,
                Tally{choices, chunk.row_bins, chunk.histogram, chunk.bins, window, chunk});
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
  for (int64_t first = 0; first < args.tokens;) {
    const Chunk chunk = chunk_at(args, first);
    if (auto error = launch_select(chunk)) return error;
    if (auto error = args.load ? launch_count(chunk, device) : cudaSuccess) return error;
    first += chunk.rows;
  }
  return cudaSuccess;
}

cudaError_t enqueue(const QbBackwardArgs& args) {
  const auto blocks = static_cast<unsigned>((args.tokens - 1) / kBackwardWarps + 1);
  return launch(route_backward, blocks, kBackwardWarps * kLanes, 0, args.stream, args);
}

cudaError_t enqueue(const QbCountArgs& args) {
  Device device;
  if (auto error = describe(args.device, &device)) return error;
  return launch_loads(args, device);
}

template <class Args>
int32_t check_and_enqueue(const Args& args) {
  if (const Error error = validate(args)) return error;
  return args.tokens == 0 ? kOk : on_device(args.device, [&] { return enqueue(args); });
}

bool lacks_workspace(const QbRouteArgs& args) {
  const auto address = reinterpret_cast<uintptr_t>(args.workspace);
  return args.tokens > 0 && args.load && (!address || address % alignof(int32_t));
}

}  // namespace
}  // namespace qb

int32_t qb_abi_version(void) { return QB_ABI_VERSION; }

int64_t qb_workspace_bytes(const QbRouteArgs* args) {
  if (qb::validate(*args) || !args->load) return 0;
  const qb::Chunk first = qb::chunk_at(*args, 0);
  return first.rows * qb::row_workspace_bytes(first);
}

int32_t qb_route(const QbRouteArgs* args) {
  return qb::lacks_workspace(*args) ? qb::kBadWorkspace : qb::check_and_enqueue(*args);
}

int32_t qb_route_backward(const QbBackwardArgs* args) { return qb::check_and_enqueue(*args); }

int32_t qb_count(const QbCountArgs* args) { return qb::check_and_enqueue(*args); }

const char* qb_error_text(int32_t code) {
  if (code == qb::kBadWorkspace) return "counting needs a workspace that is aligned to 4 bytes";
  if (code < qb::kFirstCudaError) return qb::error_text(code);
  return cudaGetErrorString(static_cast<cudaError_t>(code - qb::kFirstCudaError));
}
