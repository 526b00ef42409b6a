// The two estimators, for one layer. balance/update/margin.py and k3.py give the reasons for each
// step, and compute the same bits with plain ops. update_stages.h says what a Team is.
#pragma once
#include <math.h>

#include "qb_update.h"
#include "rules.h"

#ifdef __CUDACC__
#define QB_METHOD __device__ __forceinline__
#else
#define QB_METHOD inline
#endif
#define QB_TEAM static QB_METHOD

namespace qb {

QB_RULE int padded_to_power_of_two(int n) {
  int width = 1;
  while (width < n) width *= 2;
  return width;
}

QB_TEAM double larger(double a, double b) { return a > b ? a : b; }
QB_TEAM double smaller(double a, double b) { return a < b ? a : b; }
QB_TEAM double clip(double x, double low, double high) { return smaller(larger(x, low), high); }

template <class Team, class Value>
QB_TEAM int64_t count(Team& team, int n, Value value) {
  return team.reduce(n, int64_t{0}, value, [](int64_t a, int64_t b) { return a + b; });
}

template <class Team, class Value>
QB_TEAM double sum(Team& team, int n, Value value) {
  return team.reduce(n, 0.0, value, [](double a, double b) { return a + b; });
}

template <class Team, class Value>
QB_TEAM double mean(Team& team, int n, Value value) {
  return sum(team, n, value) / n;
}

template <class Team, class Value>
QB_TEAM double most(Team& team, int n, Value value) {
  return team.reduce(n, -HUGE_VAL, value, [](double a, double b) { return larger(a, b); });
}

template <class Team, class Value>
QB_TEAM double least(Team& team, int n, Value value) {
  return team.reduce(n, HUGE_VAL, value, [](double a, double b) { return smaller(a, b); });
}

// One value for each expert. A rule reads the first five, and writes the others.
struct Vectors {
  QB_METHOD Vectors(double* at, int n)
      : load(at),
        fair_share(at + n),
        bin(at + 2 * n),
        fraction(at + 3 * n),
        inside(at + 4 * n),
        needed(at + 5 * n),
        bias(at + 6 * n),
        error(at + 7 * n),
        drift(at + 8 * n) {}

  double *load, *fair_share;
  double *bin, *fraction;  // the bin that holds the quantile, and how far into it that lies
  double* inside;          // the count in that bin
  double* needed;          // the change that would have balanced this step
  double *bias, *error, *drift;
};

struct Proposal {
  double gain;
  QbStatus status;
};

struct Range {
  float low, high;
};

template <class Team>
QB_TEAM Range one_beyond(Team& team, int experts, const float* bias) {
  const auto value = [&](int e) { return bias[e]; };
  return {static_cast<float>(least(team, experts, value)) - 1,
          static_cast<float>(most(team, experts, value)) + 1};
}

QB_TEAM double rounded(double value) { return static_cast<float>(value); }

template <class Team>
QB_TEAM Proposal propose_k3(Team& team, const QbUpdateArgs& args, const QbLayer& layer,
                            const Vectors& v) {
  constexpr double kMaxLead = 4;
  const int experts = args.experts;
  const Range ours = one_beyond(team, experts, layer.bias);
  const double low = layer.bin_range ? layer.bin_range[0] : ours.low;
  const double high = layer.bin_range ? layer.bin_range[1] : ours.high;
  const auto at = [&](int e) {
    return low + (v.bin[e] + v.fraction[e]) * (high - low) / args.bins;
  };
  const double lowest = least(team, experts, at);
  const double leader =
      most(team, experts, [&](int e) { return v.bin[e] == args.bins - 1 ? lowest : at(e); });
  const auto held_back = [&](int e) { return rounded(smaller(at(e), leader + kMaxLead)); };
  const double middle = rounded(mean(team, experts, held_back));
  const auto bias = [&](int e) { return rounded(held_back(e) - middle); };
  const double common = mean(team, experts, [&](int e) { return bias(e) - layer.bias[e]; });
  team.each(experts, [&](int e) {
    v.bias[e] = bias(e);
    v.needed[e] = v.bias[e] - layer.bias[e] - common;
    v.error[e] = v.drift[e] = 0;
  });
  return {1, QB_FINE};
}

// The lower edge of a margin bin, or with kMarginBins the upper edge of the last.
QB_TEAM double margin_edge(int bin) {
  const int key = bin < kMarginSide ? kMarginSide - bin : bin - kMarginSide;
  const double size = key ? float_of(uint32_t(key + kMarginFirstKey) << kMarginKeyShift) : 0;
  return bin < kMarginSide ? -size : size;
}

template <class Team>
QB_TEAM Proposal propose_margin(Team& team, const QbUpdateArgs& args, const QbLayer& layer,
                                const Vectors& v) {
  constexpr double kGainRate = 0.25, kDisagreementWeight = 2, kRoundedGain = 0.25;
  constexpr double kNoiseGain = 0x1p-5, kSmallBiasGain = 0x1p-9;
  constexpr double kTiedGain = 0x1p-12, kLeastGain = 0x1p-20;
  constexpr double kJump = 3, kGainAfterJump = 2, kErrorMemory = 0.9, kDriftMemory = 0.85;
  constexpr double kSmallChange = 0.25, kNearTop = 0x1p-4, kLeastRecovery = 1.25, kTiny = 1e-30;
  constexpr int kSettlingSteps = 50, kFewTokens = 8;
  const int n = args.experts;
  const auto dot = [&](const auto* a, const auto* b) {
    return sum(team, n, [&](int e) { return static_cast<double>(a[e]) * b[e]; });
  };

  // What each expert needs alone. `v.bias` holds that until the new bias is known.
  const auto old_bias = [&](int e) { return layer.bias[e]; };
  const double highest = most(team, n, old_bias), spread = highest - least(team, n, old_bias);
  const auto reachable = [&](int e) { return v.bin[e] < kMarginBins - 1; };
  const auto by_a_tie = [&](int e) { return v.bin[e] == kMarginSide - 1; };
  double* const alone = v.bias;
  team.each(n, [&](int e) {
    const double low = margin_edge(v.bin[e]), high = margin_edge(v.bin[e] + 1);
    const double change = (low + v.fraction[e] * (high - low)) * (1 - 1.0 / n);
    const bool is_tied = by_a_tie(e) || v.bin[e] == kMarginSide;
    alone[e] = reachable(e) && !is_tied ? clip(change, -(1 + spread), 1 + spread) : 0;
    v.error[e] = v.load[e] / v.fair_share[e] - 1;
  });
  const auto size = [&](int e) { return fabs(alone[e]); };
  const double typical = mean(team, n, size);
  const bool is_limited = most(team, n, size) >= 1 + spread;
  const bool is_rounded = count(team, n, by_a_tie) > args.top_k;

  // Whether the busiest expert is overloaded by its bias.
  const double worst = most(team, n, [&](int e) { return v.error[e]; });
  const auto of_busiest = [&](auto is_so) {
    return count(team, n, [&](int e) { return v.error[e] >= worst && is_so(e); }) > 0;
  };
  const double small = smaller(kSmallChange * typical, highest - mean(team, n, old_bias));
  const auto is_cause = [&](int e) {
    const bool is_near_top = layer.bias[e] - kNearTop * alone[e] >= highest;
    return is_near_top && (-alone[e] < small || (by_a_tie(e) && !is_rounded));
  };
  const bool retreats = worst > 0 && of_busiest(is_cause);

  // The balancing change.
  const auto change = [&](int e) {
    return is_rounded && by_a_tie(e) ? (v.fraction[e] - 1) * typical : alone[e];
  };
  const double common = sum(team, n, change) / larger(count(team, n, reachable), 1);
  team.each(n, [&](int e) { v.needed[e] = reachable(e) ? change(e) - common : 0; });

  // The trend, and from it the gain.
  const double fair_share = v.fair_share[0], old_gain = *layer.gain;
  const double now = dot(v.error, v.error), recent = dot(layer.last_error, layer.last_error);
  const double length = sqrt(now + n / fair_share), recent_length = sqrt(recent + n / fair_share);
  const double against = -dot(v.needed, layer.last_error);
  const double agreement = against / (sqrt(dot(v.needed, v.needed)) * recent_length + kTiny);
  const bool jumps = length > kJump * recent_length;
  const double opposed = smaller(agreement, 0);
  const double chance = 1.0 / n + kDisagreementWeight * (opposed * opposed);
  const double rise = kGainRate * (agreement - chance);
  const bool in_one_group = args.top_groups == 1 && args.groups > 1;
  const double lowest = in_one_group && typical > spread ? kSmallBiasGain : kNoiseGain;
  const double usual =
      clip(old_gain * (1 + rise) / (1 - rise), smaller(lowest, kLeastRecovery * old_gain),
           is_rounded ? kRoundedGain : 1);
  const double steadiness = smaller(length, recent_length) / larger(length, recent_length);
  const double lag =
      is_limited ? 0 : larger(agreement, 0) * (usual * usual * usual) * (steadiness * steadiness);
  const double gain =
      retreats ? clip(old_gain / 2, kLeastGain, 0.5) : (jumps ? kGainAfterJump : usual);

  const bool settled = *layer.steps >= kSettlingSteps;
  const bool in_one_bin =
      of_busiest([&](int e) { return v.inside[e] > smaller(worst, 1) * v.fair_share[e] + 8; });
  const bool is_unbalanced = worst > smaller(1, (static_cast<double>(n) / args.top_k - 1) / 4);
  QbStatus status = QB_FINE;
  if (gain < kTiedGain || (settled && in_one_bin && is_unbalanced && gain <= 1)) status = QB_TIED;
  if (settled && fair_share < kFewTokens) status = QB_FEW_TOKENS;
  if (of_busiest([&](int e) { return v.bin[e] == 0; })) status = QB_OUT_OF_RANGE;

  const double stretch = larger(kErrorMemory * sqrt(recent) / (sqrt(now) + kTiny), 1);
  team.each(n, [&](int e) {
    v.error[e] *= stretch;
    const double retreat = smaller((highest - layer.bias[e]) * (smaller(worst, 1) / 2), typical);
    v.drift[e] = retreats || jumps ? 0 : kDriftMemory * layer.drift[e] + lag * v.needed[e];
    v.bias[e] = retreats ? layer.bias[e] + retreat
                : jumps  ? layer.bias[e] + v.needed[e]
                         : layer.bias[e] + usual * v.needed[e] + v.drift[e];
  });
  const double middle = mean(team, n, [&](int e) { return v.bias[e]; });
  team.each(n, [&](int e) { v.bias[e] -= middle; });
  return {gain, status};
}

}  // namespace qb
