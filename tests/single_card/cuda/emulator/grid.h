// Runs a grid of CUDA threads on one CPU thread.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

namespace emulator {

void run_grid(dim3 grid, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel);

// The rest is for the running CUDA thread.

struct Position {
  dim3 thread, block, block_size, grid_size;
};
Position position();

using SharedMemory = int32_t[];
SharedMemory* shared_memory();
bool is_shared(const void* address);

// As on a GPU, only the two barriers order memory.
enum class Meeting { kBlockBarrier, kWarpBarrier, kBallot, kMax, kShuffleXor, kExit };

// Waits for the rest of the warp, or block, and aborts unless all come to the same source line.
int32_t meet(Meeting meeting, int line, int32_t value = 0, int lane_mask = 0);

}  // namespace emulator
