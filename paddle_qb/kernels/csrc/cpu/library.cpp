// The CPU library's side of the ABI: chooses an instruction set and shares the tokens out.
#include <list>

#include "helper.h"
#include "ieee.h"
#include "job.h"
#include "pages.h"

namespace qb {
namespace {

enum InstructionSet { kBest, kPortable, kAvx2, kAvx512 };
enum CpuError : int32_t { kNoSuchInstructionSet = kFirstLibraryError, kOutOfMemory };

// Null if this machine cannot run it.
const Kernels* kernels_for(int instruction_set) {
  switch (instruction_set) {
    case kBest:
      if (const Kernels* kernels = kernels_for(kAvx512)) return kernels;
      if (const Kernels* kernels = kernels_for(kAvx2)) return kernels;
      [[fallthrough]];
    case kPortable:
      return &kPortableKernels;
#ifdef __x86_64__
    // Every processor with AVX2 and BMI2 has F16C too, which older compilers cannot ask about.
    case kAvx2:
      if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return nullptr;
      return &kAvx2Kernels;
    case kAvx512:
      if (!__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw") ||
          !__builtin_cpu_supports("avx512vl") || !kernels_for(kAvx2)) {
        return nullptr;
      }
      return &kAvx512Kernels;
#endif
    default:
      return nullptr;
  }
}

// A thread must repay its waking, and the clearing and adding of `bins` counters for each expert.
template <class Args>
int helpers_worth_using(const Args& args, int bins = 0) {
  constexpr int64_t kLeastScores = 1 << 17, kMostCells = 1 << 23;
  if (int64_t{args.experts} * bins > kMostCells) return 0;
  const int64_t least_tokens = std::max<int64_t>(kLeastScores / args.experts, bins);
  return std::max<int64_t>(std::min<int64_t>(args.threads, args.tokens / least_tokens) - 1, 0);
}

// Runs `own` on this thread, beside what `work_for_helper()` gives each of `count` others.
template <class MakeWork, class Work>
void with_helpers(int count, MakeWork work_for_helper, Work own) {
  std::list<Helper> helpers;
  try {
    if (count > 0) Pool::of_this_process().grow_to(count);
    for (int i = 0; i < count; ++i) helpers.emplace_back(work_for_helper());
  } catch (const std::exception&) {  // Out of threads or of memory: fewer will do.
  }
  own();
}

void add(int32_t* __restrict to, const int32_t* __restrict from, size_t size) {
  if (!to) return;
  for (size_t i = 0; i < size; ++i) to[i] += from[i];
}

// One thread's counts. Sums of integers do not depend on which thread took which tile.
class OwnCounts {
 public:
  OwnCounts(const QbRouteArgs& args, bool with_histogram)
      : args_(args),
        cells_(with_histogram && args.histogram ? size_t(args.experts) * args.bins : 0),
        controls_(is_control_step(args) ? args.experts : 0),
        counts_(size()) {}

  // Without a histogram of its own, it counts straight into the call's.
  void route(const Kernels& kernels, Tiles& tiles) {
    std::fill_n(counts_.get(), size(), 0);
    const Counters mine{cells_ ? counts_.get() : args_.histogram, load(), bad_rows(), control()};
    kernels.route(args_, tiles, args_.load ? mine : Counters{});
    has_counted_ = true;
  }

  void hand_in() const {
    if (!has_counted_) return;
    add(args_.histogram, counts_.get(), cells_);
    add(args_.load, load(), args_.experts);
    add(args_.micro_batch, load(), args_.experts);
    add(args_.bad_rows, bad_rows(), 1);
    add(args_.control, control(), controls_);
  }

 private:
  size_t size() const { return cells_ + args_.experts + 1 + controls_; }
  int32_t* load() const { return &counts_[cells_]; }
  int32_t* bad_rows() const { return load() + args_.experts; }
  int32_t* control() const { return controls_ ? bad_rows() + 1 : nullptr; }

  const QbRouteArgs& args_;
  const size_t cells_, controls_;
  Buffer<int32_t> counts_;
  bool has_counted_ = false;
};

void route(const QbRouteArgs& args, const Kernels& kernels) {
  Tiles tiles;
  OwnCounts mine(args, false);
  std::list<OwnCounts> others;
  const auto work_for_helper = [&] {
    return [&, counts = &others.emplace_back(args, true)] {
      try {
        counts->route(kernels, tiles);
      } catch (const std::bad_alloc&) {  // The other threads take its tiles.
      }
    };
  };
  with_helpers(helpers_worth_using(args, args.histogram ? args.bins : 0), work_for_helper,
               [&] { mine.route(kernels, tiles); });
  mine.hand_in();
  for (const OwnCounts& counts : others) counts.hand_in();
}

void run(const QbRouteArgs& args, const Kernels& kernels) {
  const size_t choices = args.tokens * args.top_k;
  const size_t saved_bytes = choices * sizeof(QbChoice) + args.tokens * sizeof(QbSoftmax);
  if (!args.is_given) OutputPages(args.indices, choices * sizeof(int64_t)).prepare_all();
  OutputPages(args.weights, choices * sizeof(float)).prepare_all();
  OutputPages(args.saved, saved_bytes).prepare_all();
  route(args, kernels);
}

void run(const QbBackwardArgs& args, const Kernels& kernels) {
  Tiles tiles;
  const OutputPages pages(args.logits_grad, args.tokens * args.experts * sizeof(float));
  const auto work = [&] { kernels.backward(args, tiles, pages); };
  with_helpers(helpers_worth_using(args), [&] { return work; }, work);
}

template <class Args>
int32_t check_and_run(const Args& args) {
  if (const Error error = validate(args)) return error;
  const Kernels* kernels = kernels_for(args.instruction_set);
  if (!kernels) return kNoSuchInstructionSet;
  try {
    const IeeeArithmetic arithmetic;
    if (args.tokens > 0) run(args, *kernels);
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
  return kOk;
}

template <class Index>
void count(const QbCountArgs& args) {
  int32_t load[QB_MAX_EXPERTS];
  std::fill_n(load, args.experts, 0);
  const Index* row = static_cast<const Index*>(args.indices);
  for (int64_t token = 0; token < args.tokens; ++token, row += args.top_k) {
    if (args.mask && !args.mask[token] == !args.counts_masked) continue;
    for (int j = 0; j < args.top_k; ++j) {
      if (names_expert(row[j], args.experts)) ++load[row[j]];
    }
  }
  add(args.load, load, args.experts);
  add(args.micro_batch, load, args.experts);
}

}  // namespace
}  // namespace qb

extern "C" {

int32_t qb_abi_version(void) { return QB_ABI_VERSION; }

int64_t qb_workspace_bytes(const QbRouteArgs*) { return 0; }

// Only the CPU library exports this.
QB_EXPORT int32_t qb_has_instruction_set(int32_t code) { return qb::kernels_for(code) != nullptr; }

int32_t qb_route(const QbRouteArgs* args) { return qb::check_and_run(*args); }

int32_t qb_route_backward(const QbBackwardArgs* args) { return qb::check_and_run(*args); }

int32_t qb_count(const QbCountArgs* args) {
  if (const qb::Error error = qb::validate(*args)) return error;
  (args->index_bytes == 4 ? qb::count<int32_t> : qb::count<int64_t>)(*args);
  return qb::kOk;
}

const char* qb_error_text(int32_t code) {
  if (code == qb::kNoSuchInstructionSet) return "this processor lacks that instruction set";
  if (code == qb::kOutOfMemory) return "out of memory";
  return qb::error_text(code);
}

}  // extern "C"
