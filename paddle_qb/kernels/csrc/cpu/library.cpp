// The CPU library's side of the ABI: chooses an instruction set and shares the tokens out.
#include <list>

#include "helper.h"
#include "ieee.h"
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

// A thread must repay its waking, and the clearing and adding of a histogram of its own.
int threads_worth_using(const QbRouteArgs& args) {
  constexpr int64_t kLeastScores = 1 << 17, kMostCells = 1 << 23;
  if (args.histogram && int64_t{args.experts} * args.bins > kMostCells) return 1;
  const int64_t least_tokens = std::max<int64_t>(kLeastScores / args.experts, args.bins);
  return std::min<int64_t>(std::max(args.threads, 1), args.tokens / least_tokens);
}

void route(const QbRouteArgs& args, RouteTiles* kernel) {
  const IeeeArithmetic arithmetic;
  Tiles tiles;
  std::list<Helper> helpers;
  try {
    const int wanted = threads_worth_using(args) - 1;
    if (wanted > 0) Pool::of_this_process().grow_to(wanted);
    for (int i = 0; i < wanted; ++i) helpers.emplace_back(args, tiles, kernel);
  } catch (const std::exception&) {  // Out of threads or of memory: fewer will do.
  }
  kernel(args, tiles, {args.histogram, args.load, args.bad_rows});
  helpers.clear();  // which adds their counts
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
