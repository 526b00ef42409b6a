// The split on the CPU, on one thread.
#include <algorithm>

#include "../split_rule.h"

namespace qb {
namespace {

struct InTurn {
  template <class Work>
  void each(int n, Work work) {
    for (int i = 0; i < n; ++i) work(i);
  }
};

template <class Index>
void count(const QbSplitArgs& args) {
  const Index* ids = static_cast<const Index*>(args.ids);
  const int experts = args.network.experts;
  int32_t* counts = args.own_counts;
  std::fill_n(counts, experts, 0);
#pragma GCC unroll 4
  for (int64_t i = 0, choices = args.choices; i < choices; ++i) {
    if (names_expert(ids[i], experts)) ++counts[ids[i]];
  }
}

template <class Index>
void assign(const QbSplitArgs& args, const Network& network, const int64_t* quotas) {
  struct Turn {
    int32_t slot, left;
  };
  Turn turns[QB_MAX_EXPERTS];
  int32_t next_holder[QB_MAX_EXPERTS];
  const int experts = network.experts;
  for (int expert = 0; expert < experts; ++expert) {
    const int32_t target = network.targets[expert];
    turns[expert] = {target, target < 0 ? 0 : INT32_MAX};
    next_holder[expert] = target < 0 ? network.holders_begin(~target) : 0;
  }
  const Index* ids = static_cast<const Index*>(args.ids);
  Index* slots = static_cast<Index*>(args.slots);
#pragma GCC unroll 4
  for (int64_t i = 0, choices = args.choices; i < choices; ++i) {
    const Index expert = ids[i];
    if (__builtin_expect(!names_expert(expert, experts), 0)) {
      slots[i] = -1;
      continue;
    }
    Turn& turn = turns[expert];
    while (__builtin_expect(--turn.left < 0, 0)) {
      const int holder = next_holder[expert]++;
      turn = {network.slot_of[holder], static_cast<int32_t>(fewer(quotas[holder], INT32_MAX))};
    }
    slots[i] = turn.slot;
  }
}

}  // namespace
}  // namespace qb

extern "C" {

int32_t qb_split_workspace_words(const QbNetwork* network) {
  return qb::split_workspace_words(*network);
}

int32_t qb_split_count(const QbSplitArgs* args) {
  if (const qb::Error error = qb::validate_count(*args)) return error;
  (args->index_bytes == 4 ? qb::count<int32_t> : qb::count<int64_t>)(*args);
  return qb::kOk;
}

int32_t qb_split_assign(const QbSplitArgs* args) {
  if (const qb::Error error = qb::validate_assign(*args)) return error;
  if (args->choices == 0) return qb::kOk;
  const qb::Network network(args->network, args->network.words);
  int64_t* quotas = args->workspace;
  qb::InTurn team;
  qb::Flow(network, quotas + network.holders).split(team, args->counts, args->rank, quotas);
  (args->index_bytes == 4 ? qb::assign<int32_t> : qb::assign<int64_t>)(*args, network, quotas);
  return qb::kOk;
}

// Only the CPU library exports this.
QB_EXPORT int32_t qb_least_peaks(const QbPeaksArgs* args) {
  if (const qb::Error error = qb::validate(args->network)) return error;
  if (!args->loads || !args->peaks || !args->workspace) return qb::kBadPointers;
  qb::Flow flow(qb::Network(args->network, args->network.words), args->workspace);
  qb::InTurn team;
  for (int64_t i = 0; i < args->micro_batches; ++i) {
    args->peaks[i] = flow.least_peak(team, args->loads + i * args->network.experts);
  }
  return qb::kOk;
}

}  // extern "C"
