// The CPU library's side of the ABI: chooses an instruction set and shares the tokens out.
#include <cfenv>
#include <list>
#include <system_error>
#include <thread>

#include "job.h"

namespace qb {
namespace {

enum InstructionSet { kBest, kPortable, kAvx2, kAvx512 };
enum CpuError : int32_t { kNoSuchInstructionSet = kFirstLibraryError, kOutOfMemory };

// Null if this machine cannot run it.
RouteTiles* kernel_for(int instruction_set) {
  switch (instruction_set) {
    case kBest:
      if (RouteTiles* kernel = kernel_for(kAvx512)) return kernel;
      if (RouteTiles* kernel = kernel_for(kAvx2)) return kernel;
      [[fallthrough]];
    case kPortable:
      return route_tiles_portable;
#ifdef __x86_64__
    // Every processor with AVX2 and BMI2 has F16C too, which older compilers cannot ask about.
    case kAvx2:
      if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return nullptr;
      return route_tiles_avx2;
    case kAvx512:
      if (!__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw") ||
          !__builtin_cpu_supports("avx512vl") || !kernel_for(kAvx2)) {
        return nullptr;
      }
      return route_tiles_avx512;
#endif
    default:
      return nullptr;
  }
}

// Libraries built with -ffast-math leave the process flushing denormals to zero, which would change
// the ties. New threads inherit this state.
class IeeeArithmetic {
 public:
  IeeeArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeArithmetic() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

void add(int32_t* __restrict to, const int32_t* __restrict from, size_t size) {
  for (size_t i = 0; i < size; ++i) to[i] += from[i];
}

// A thread that lives for one call, so that there is no pool for a fork to break. It counts by
// itself, and sums of integers do not depend on which thread took which tile.
class Helper {
 public:
  Helper(const QbRouteArgs& args, Tiles& tiles, RouteTiles* kernel)
      : args_(args),
        cells_(args.histogram ? size_t(args.experts) * args.bins : 0),
        counts_(cells_ + args.experts + 1),
        thread_([this, &tiles, kernel] { work(tiles, kernel); }) {}

  ~Helper() {
    thread_.join();
    if (!cells_) return;
    const Counters mine = counters();
    add(args_.histogram, mine.histogram, cells_);
    add(args_.load, mine.load, args_.experts);
    add(args_.bad_rows, mine.bad_rows, 1);
  }

 private:
  Counters counters() const {
    if (!cells_) return {};
    return {&counts_[0], &counts_[cells_], &counts_[cells_ + args_.experts]};
  }

  void work(Tiles& tiles, RouteTiles* kernel) {
    std::fill_n(counts_.get(), cells_ + args_.experts + 1, 0);
    try {
      kernel(args_, tiles, counters());
    } catch (const std::bad_alloc&) {  // The other threads take its tiles.
    }
  }

  const QbRouteArgs& args_;
  const size_t cells_;
  Buffer<int32_t> counts_;
  std::thread thread_;
};

// A thread must repay its start, and the clearing and adding of a histogram of its own.
int64_t threads_worth_starting(const QbRouteArgs& args) {
  constexpr int64_t kLeastScores = 1 << 17, kMostCells = 1 << 23;
  if (args.histogram && int64_t{args.experts} * args.bins > kMostCells) return 1;
  const int64_t least_tokens = std::max<int64_t>(kLeastScores / args.experts, args.bins);
  return std::min<int64_t>(args.threads, args.tokens / least_tokens);
}

void route(const QbRouteArgs& args, RouteTiles* kernel) {
  const IeeeArithmetic arithmetic;
  Tiles tiles;
  std::list<Helper> helpers;
  try {
    for (int i = 1; i < threads_worth_starting(args); ++i)
      helpers.emplace_back(args, tiles, kernel);
  } catch (const std::exception&) {  // Out of threads or of memory: fewer will do.
  }
  kernel(args, tiles, {args.histogram, args.load, args.bad_rows});
}

}  // namespace
}  // namespace qb

extern "C" {

int32_t qb_abi_version(void) { return QB_ABI_VERSION; }

int64_t qb_workspace_bytes(const QbRouteArgs*) { return 0; }

// Only the CPU library exports this.
QB_EXPORT int32_t qb_has_instruction_set(int32_t code) { return qb::kernel_for(code) != nullptr; }

int32_t qb_route(const QbRouteArgs* args) {
  if (const qb::Error error = qb::validate(*args)) return error;
  qb::RouteTiles* kernel = qb::kernel_for(args->instruction_set);
  if (!kernel) return qb::kNoSuchInstructionSet;
  try {
    if (args->tokens > 0) qb::route(*args, kernel);
  } catch (const std::bad_alloc&) {
    return qb::kOutOfMemory;
  }
  return qb::kOk;
}

const char* qb_error_text(int32_t code) {
  if (code == qb::kNoSuchInstructionSet) return "this processor lacks that instruction set";
  if (code == qb::kOutOfMemory) return "out of memory";
  return qb::error_text(code);
}

}  // extern "C"
