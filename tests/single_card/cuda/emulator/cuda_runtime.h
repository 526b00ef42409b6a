// Stands in for the toolkit's header of this name, so that g++ compiles the CUDA source unchanged.
// It has no call that waits for the device, allocates or copies: a library that made one, and so
// broke graph capture, would not compile here.
#pragma once
#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>

#include "grid.h"

// The device side.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// This makes `extern __shared__ int32_t block_memory[];` declare a function that returns the array.
#define __shared__
#define block_memory (*emulated_block_memory())
emulator::SharedMemory* emulated_block_memory();

#define threadIdx (emulator::position().thread)
#define blockIdx (emulator::position().block)
#define blockDim (emulator::position().block_size)
#define gridDim (emulator::position().grid_size)

struct alignas(16) int4 {
  int x, y, z, w;
};

using std::max;
using std::min;

inline void __syncthreads(int line = __builtin_LINE()) {
  emulator::meet(emulator::Meeting::kBlockBarrier, line);
}
inline void __syncwarp(int line = __builtin_LINE()) {
  emulator::meet(emulator::Meeting::kWarpBarrier, line);
}
inline unsigned __ballot_sync(unsigned lanes, bool vote, int line = __builtin_LINE()) {
  assert(lanes == ~0u);
  return emulator::meet(emulator::Meeting::kBallot, line, vote);
}
inline int __reduce_max_sync(unsigned lanes, int value, int line = __builtin_LINE()) {
  assert(lanes == ~0u);
  return emulator::meet(emulator::Meeting::kMax, line, value);
}
inline int __shfl_xor_sync(unsigned lanes, int value, int mask, int line = __builtin_LINE()) {
  assert(lanes == ~0u && mask >= 0 && mask < 32);
  return emulator::meet(emulator::Meeting::kShuffleXor, line, value, mask);
}

void tally_atomic(const void* address);
inline int atomicAdd(int* address, int value) {
  tally_atomic(address);
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline float atomicAdd(float* address, float value) {
  float old, sum;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  do {
    sum = old + value;
  } while (
      !__atomic_compare_exchange(address, &old, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

// The host side.

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDevice = 101,
  cudaErrorLaunchFailure = 719,
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim_, blockDim_;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);

cudaError_t allow_shared_bytes(const void* kernel, int bytes);
cudaError_t launch_kernel(const cudaLaunchConfig_t& config, const void* kernel,
                          const std::function<void()>& call);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel,
                               const Arguments&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  return launch_kernel(*config, reinterpret_cast<const void*>(kernel), call);
}
