// What the 32 lanes of a warp do together. Every lane must make each call.
#pragma once
#include <cuda_runtime.h>

#include "../rules.h"

#define QB_DEVICE __device__ __forceinline__

// All the shared memory that a block has. The launch sets its size.
extern __shared__ __align__(16) int32_t block_memory[];

namespace qb {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__host__ __device__ constexpr int divide_up(int count, int unit) {
  return (count + unit - 1) / unit;
}
__host__ __device__ constexpr int padded(int count) { return divide_up(count, kLanes) * kLanes; }

QB_DEVICE int lane() { return threadIdx.x % kLanes; }
QB_DEVICE int warp_in_block() { return threadIdx.x / kLanes; }
QB_DEVICE int warps_in_block() { return blockDim.x / kLanes; }

QB_DEVICE unsigned lanes_where(bool is_so) { return __ballot_sync(kAllLanes, is_so); }
QB_DEVICE int lowest_lane(unsigned lanes) { return __ffs(lanes) - 1; }

// The value of lane() ^ distance.
QB_DEVICE int32_t from_partner(int32_t value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}

QB_DEVICE int32_t warp_max(int32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = max(value, from_partner(value, distance));
  }
  return value;
#endif
}

// A reduction's result is known to be the same in all lanes, which spares checks for divergence.
QB_DEVICE int uniform_warp_in_block() { return warp_max(warp_in_block()); }

QB_DEVICE float from_partner(float value, int distance) {
  return float_of(from_partner(static_cast<int32_t>(bits_of(value)), distance));
}

// In the order that qb.h lays down for softmax.
template <class Number>
QB_DEVICE Number warp_sum(Number value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value += from_partner(value, distance);
  return value;
}

}  // namespace qb
