// Blocks run one after another. Within a block, each warp runs as far ahead as the barriers let it,
// and warps and lanes take their turns in a seeded random order.
#include "grid.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

namespace emulator {
namespace {

constexpr unsigned kLanes = 32, kMostWarps = 32;

struct Thread {
  Fiber fiber;
  unsigned index;
  Meeting meeting;
  int line, lane_mask;
  int32_t value, result;
};

// Successive rounds alternate, or a thread that reaches the next round early would seem to have
// done all its work before a slower one left this round.
struct Barrier {
  Ordering& this_round() { return orderings[rounds % 2]; }
  Ordering orderings[2];
  unsigned rounds;
};

struct Warp {
  Thread lanes[kLanes];
  Barrier barrier;
};

struct Block {
  Warp warps[kMostWarps];
  Barrier barrier;
};

// Even and odd blocks run on different fibers, so ThreadSanitizer sees races between neighbours.
Block fibers[2];
Ordering launched, finished;
std::minstd_rand chance;

struct {
  const std::function<void()>* kernel;
  Position position;
  std::vector<char>* shared;
  Block* block;
  Thread* thread;
} running;

void thread_main() {
  running.thread->fiber.enter();
  for (;;) {
    launched.acquire();
    (*running.kernel)();
    finished.release();
    meet(Meeting::kExit, 0);
  }
}

void require_together(const Thread& a, const Thread& b) {
  if (a.meeting == b.meeting && a.line == b.line) return;
  std::fprintf(stderr, "threads diverged: %u waits at line %d, %u at line %d (0: it has left)\n",
               a.index, a.line, b.index, b.line);
  std::abort();
}

void exchange_values(Thread (&lanes)[kLanes]) {
  uint32_t ballot = 0;
  int32_t largest = INT32_MIN;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    ballot |= uint32_t{lanes[lane].value != 0} << lane;
    largest = std::max(largest, lanes[lane].value);
  }
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    Thread& thread = lanes[lane];
    if (thread.meeting == Meeting::kBallot) thread.result = static_cast<int32_t>(ballot);
    if (thread.meeting == Meeting::kMax) thread.result = largest;
    if (thread.meeting == Meeting::kShuffleXor)
      thread.result = lanes[lane ^ thread.lane_mask].value;
  }
}

void run_to_block_barrier_or_exit(unsigned warp_index) {
  Warp& warp = running.block->warps[warp_index];
  for (;;) {
    const unsigned order = chance() % kLanes;
    for (unsigned turn = 0; turn < kLanes; ++turn) {
      running.thread = &warp.lanes[turn ^ order];
      running.thread->index = warp_index * kLanes + (turn ^ order);
      running.thread->fiber.resume(thread_main);
    }
    for (const Thread& thread : warp.lanes) require_together(warp.lanes[0], thread);
    const Meeting meeting = warp.lanes[0].meeting;
    if (meeting == Meeting::kBlockBarrier || meeting == Meeting::kExit) return;
    if (meeting == Meeting::kWarpBarrier) ++warp.barrier.rounds;
    exchange_values(warp.lanes);
  }
}

void run_block(Block& block) {
  running.block = &block;
  std::vector<unsigned> warps(running.position.block_size.x / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  const Thread& first = block.warps[0].lanes[0];
  do {
    std::shuffle(warps.begin(), warps.end(), chance);
    for (unsigned warp : warps) run_to_block_barrier_or_exit(warp);
    for (unsigned warp : warps) require_together(first, block.warps[warp].lanes[0]);
    ++block.barrier.rounds;
  } while (first.meeting != Meeting::kExit);
}

}  // namespace

void run_grid(dim3 grid, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  // Of the exact size, for AddressSanitizer, and full of rubbish, as on a GPU.
  std::vector<std::vector<char>> shared(grid.x * grid.y * grid.z,
                                        std::vector<char>(shared_bytes, 0x5a));
  running.kernel = &kernel;
  launched.release();
  for (unsigned index = 0; index < shared.size(); ++index) {
    const dim3 block(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    running.position = {{}, block, threads, grid};
    running.shared = &shared[index];
    run_block(fibers[index % 2]);
  }
  finished.acquire();
}

Position position() {
  Position result = running.position;
  result.thread = {running.thread->index, 0, 0};
  return result;
}

SharedMemory* shared_memory() { return reinterpret_cast<SharedMemory*>(running.shared->data()); }

bool is_shared(const void* address) {
  const char* start = running.shared->data();
  return address >= start && address < start + running.shared->size();
}

int32_t meet(Meeting meeting, int line, int32_t value, int lane_mask) {
  Thread& thread = *running.thread;
  thread.meeting = meeting;
  thread.line = line;
  thread.value = value;
  thread.lane_mask = lane_mask;

  Barrier* barrier = nullptr;
  if (meeting == Meeting::kBlockBarrier) barrier = &running.block->barrier;
  if (meeting == Meeting::kWarpBarrier)
    barrier = &running.block->warps[thread.index / kLanes].barrier;
  Ordering* ordering = barrier ? &barrier->this_round() : nullptr;
  if (ordering) ordering->release();
  thread.fiber.pause();
  if (ordering) ordering->acquire();
  return thread.result;
}

}  // namespace emulator
