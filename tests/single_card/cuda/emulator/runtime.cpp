// The CUDA runtime of a machine with two like GPUs. It refuses the launches that a real one would.
#include <map>

#include "cuda_runtime.h"

// Tests set and read this through ctypes: keep it in step with Gpu in emulated.py.
struct Gpu {
  int64_t multiprocessors = 4;
  int64_t thread_limit = 1024;
  int64_t shared_limit = 227 << 10;
  int64_t current_device = 0;
  int64_t last_error = cudaSuccess;
  int64_t calls_until_failure = -1;
  int64_t launches = 0;
  int64_t launch_device = -1;
  int64_t launch_stream = 0;
  int64_t most_shared = 0;
  int64_t global_atomics = 0;
};

extern "C" {
[[gnu::visibility("default")]] Gpu emulated_gpu;
}

namespace {

constexpr int kDevices = 2, kSharedWithoutAsking = 48 << 10;
std::map<const void*, int> allowed_shared_bytes[kDevices];

cudaError_t outcome(bool is_valid, cudaError_t otherwise = cudaErrorInvalidValue) {
  cudaError_t error = is_valid ? cudaSuccess : otherwise;
  if (emulated_gpu.calls_until_failure-- == 0) error = cudaErrorLaunchFailure;
  if (error) emulated_gpu.last_error = error;
  return error;
}

bool exists(int device) { return device >= 0 && device < kDevices; }

bool can_launch(dim3 grid, dim3 block, size_t shared_bytes, const void* kernel) {
  const auto& allowed = allowed_shared_bytes[emulated_gpu.current_device];
  const size_t shared_limit = allowed.count(kernel) ? allowed.at(kernel) : kSharedWithoutAsking;
  const bool grid_fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
  const bool is_whole_warps = block.x && block.x % 32 == 0 && block.y == 1 && block.z == 1;
  return grid_fits && is_whole_warps && block.x <= emulated_gpu.thread_limit &&
         shared_bytes <= shared_limit;
}

}  // namespace

emulator::SharedMemory* emulated_block_memory() { return emulator::shared_memory(); }

void tally_atomic(const void* address) {
  emulated_gpu.global_atomics += !emulator::is_shared(address);
}

cudaError_t cudaGetDevice(int* device) {
  if (cudaError_t error = outcome(true)) return error;
  *device = emulated_gpu.current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (cudaError_t error = outcome(exists(device), cudaErrorInvalidDevice)) return error;
  emulated_gpu.current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (cudaError_t error = outcome(exists(device), cudaErrorInvalidDevice)) return error;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = emulated_gpu.multiprocessors;
  if (attribute == cudaDevAttrMaxThreadsPerBlock) *value = emulated_gpu.thread_limit;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = emulated_gpu.shared_limit;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  const auto error = static_cast<cudaError_t>(emulated_gpu.last_error);
  emulated_gpu.last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "emulated CUDA error";
}

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  if (cudaError_t error = outcome(bytes <= emulated_gpu.shared_limit)) return error;
  allowed_shared_bytes[emulated_gpu.current_device][kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch_kernel(const cudaLaunchConfig_t& config, const void* kernel,
                          const std::function<void()>& call) {
  const auto [grid, block, shared_bytes, stream] = config;
  const bool is_valid = can_launch(grid, block, shared_bytes, kernel);
  if (cudaError_t error = outcome(is_valid, cudaErrorInvalidConfiguration)) return error;
  ++emulated_gpu.launches;
  emulated_gpu.launch_device = emulated_gpu.current_device;
  emulated_gpu.launch_stream = reinterpret_cast<int64_t>(stream);
  emulated_gpu.most_shared = max<int64_t>(emulated_gpu.most_shared, shared_bytes);
  emulator::run_grid(grid, block.x, shared_bytes, call);
  return cudaSuccess;
}
