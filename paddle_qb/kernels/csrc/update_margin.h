// The margin estimator for one layer, in three parts: the core, the tie guard and the control.
// balance/update/margin/ has the same parts and gives the reasons, in NumPy with the same bits.
#pragma once
#include "update_rules.h"

namespace qb::margin {

// The core's constants.
constexpr double kGainRate = 0.25, kDisagreementWeight = 2, kNoiseGain = 0x1p-5;
constexpr double kLeastGain = 0x1p-12, kJump = 3, kGainAfterJump = 2;
constexpr double kErrorMemory = 0.9, kDriftMemory = 0.85, kTiny = 1e-30;
// The tie guard's.
constexpr double kSmallChange = 0.25, kRoundedGain = 0.25;
constexpr int kSettlingSteps = 50, kByChance = 8;
// The control's, beside kControlPeriod.
constexpr double kMostHarm = 0.25, kOnTheWay = 2;

QB_TEAM double halved(double gain) { return clip(fabs(gain) / 2, kLeastGain, 0.5); }

// What all three parts read. Each step of theirs writes `v.bias` and `v.drift`, and returns the
// gain.
template <class Team>
struct Layer {
  QB_METHOD double spread() const {
    const auto bias = [&](int e) { return old.bias[e]; };
    return most(team, n, bias) - least(team, n, bias);
  }

  template <class Left, class Right>
  QB_METHOD double dot(const Left* left, const Right* right) const {
    return sum(team, n, [&](int e) { return static_cast<double>(left[e]) * right[e]; });
  }

  template <class Test>
  QB_METHOD bool of_busiest(double worst, Test is_so) const {
    return count(team, n, [&](int e) { return v.error[e] >= worst && is_so(e); }) > 0;
  }

  QB_METHOD bool is_reachable(int e) const { return v.bin[e] < kMarginBins - 1; }
  QB_METHOD bool by_a_tie(int e) const { return v.bin[e] == kMarginSide - 1; }

  Team& team;
  const QbLayer& old;
  const Vectors& v;
  int n, top_k;
  double gain;
};

namespace core {

// The lower edge of a bin, or with kMarginBins the upper edge of the last.
QB_TEAM double edge(int bin) {
  const int key = bin < kMarginSide ? kMarginSide - bin : bin - kMarginSide;
  const double size = key ? float_of(uint32_t(key + kMarginFirstKey) << kMarginKeyShift) : 0;
  return bin < kMarginSide ? -size : size;
}

struct Needs {
  double typical, worst;
  bool is_limited;
};

// Writes each expert's error, and into `v.needed` the change that would balance it alone.
template <class Team>
QB_TEAM Needs needs_of(const Layer<Team>& l) {
  const Vectors& v = l.v;
  const double limit = 1 + l.spread();
  l.team.each(l.n, [&](int e) {
    const double low = edge(v.bin[e]), high = edge(v.bin[e] + 1);
    const double change = (low + v.fraction[e] * (high - low)) * (1 - 1.0 / l.n);
    const bool is_tied = l.by_a_tie(e) || v.bin[e] == kMarginSide;
    v.needed[e] = l.is_reachable(e) && !is_tied ? clip(change, -limit, limit) : 0;
    v.error[e] = v.load[e] / v.fair_share[e] - 1;
  });
  const auto size = [&](int e) { return fabs(v.needed[e]); };
  const double typical = mean(l.team, l.n, size);
  const double worst = most(l.team, l.n, [&](int e) { return v.error[e]; });
  return {typical, worst, most(l.team, l.n, size) >= limit};
}

template <class Team>
QB_TEAM void remove_common_change(const Layer<Team>& l) {
  double* const needed = l.v.needed;
  const int64_t reachable = count(l.team, l.n, [&](int e) { return l.is_reachable(e); });
  const double common = sum(l.team, l.n, [&](int e) { return needed[e]; }) / larger(reachable, 1);
  l.team.each(l.n, [&](int e) { needed[e] = l.is_reachable(e) ? needed[e] - common : 0; });
}

struct Trend {
  QB_METHOD bool jumps() const { return length > kJump * recent_length; }

  double length, recent_length, agreement;
};

template <class Team>
QB_TEAM Trend trend_of(const Layer<Team>& l) {
  const Vectors& v = l.v;
  const double noise = l.n / v.fair_share[0];
  const double length = sqrt(l.dot(v.error, v.error) + noise);
  const double recent = sqrt(l.dot(l.old.last_error, l.old.last_error) + noise);
  const double against = -l.dot(v.needed, l.old.last_error);
  return {length, recent, against / (sqrt(l.dot(v.needed, v.needed)) * recent + kTiny)};
}

template <class Team>
QB_TEAM double step(const Layer<Team>& l, const Needs& needs, const Trend& trend,
                    double most_gain) {
  const Vectors& v = l.v;
  const double opposed = smaller(trend.agreement, 0);
  const double chance = 1.0 / l.n + kDisagreementWeight * (opposed * opposed);
  const double rise = kGainRate * (trend.agreement - chance);
  const double gain = clip(l.gain * (1 + rise) / (1 - rise), kNoiseGain, most_gain);
  const double steadiness =
      smaller(trend.length, trend.recent_length) / larger(trend.length, trend.recent_length);
  const double lag = larger(trend.agreement, 0) * (gain * gain * gain) * (steadiness * steadiness);
  const bool jumps = trend.jumps();
  l.team.each(l.n, [&](int e) {
    v.drift[e] =
        jumps ? 0 : kDriftMemory * l.old.drift[e] + (needs.is_limited ? 0 : lag) * v.needed[e];
    v.bias[e] = l.old.bias[e] + (jumps ? 1 : gain) * v.needed[e] + v.drift[e];
  });
  return jumps ? kGainAfterJump : gain;
}

template <class Team>
QB_TEAM void remember_error(const Layer<Team>& l) {
  const double now = sqrt(l.dot(l.v.error, l.v.error));
  const double recent = sqrt(l.dot(l.old.last_error, l.old.last_error));
  const double stretch = larger(kErrorMemory * recent / (now + kTiny), 1);
  l.team.each(l.n, [&](int e) { l.v.error[e] *= stretch; });
}

}  // namespace core

namespace tie_guard {

struct Ties {
  bool are_rounded, overload_highest_bias;
  double highest;  // of the bias
};

template <class Team>
QB_TEAM Ties find(const Layer<Team>& l, const core::Needs& needs) {
  const auto bias = [&](int e) { return l.old.bias[e]; };
  const bool are_rounded = count(l.team, l.n, [&](int e) { return l.by_a_tie(e); }) > l.top_k;
  const double highest = most(l.team, l.n, bias);
  const double small = smaller(kSmallChange * needs.typical, highest - mean(l.team, l.n, bias));
  const bool overload = l.of_busiest(needs.worst, [&](int e) {
    return bias(e) >= highest && (-l.v.needed[e] < small || (l.by_a_tie(e) && !are_rounded));
  });
  return {are_rounded, needs.worst > 0 && overload, highest};
}

template <class Team>
QB_TEAM void part_rounded_ties(const Layer<Team>& l, const core::Needs& needs) {
  l.team.each(l.n, [&](int e) {
    if (l.by_a_tie(e)) l.v.needed[e] = (l.v.fraction[e] - 1) * needs.typical;
  });
}

template <class Team>
QB_TEAM double retreat(const Layer<Team>& l, const core::Needs& needs, const Ties& ties) {
  const double share = smaller(needs.worst, 1) / 2;
  l.team.each(l.n, [&](int e) {
    l.v.bias[e] = l.old.bias[e] + smaller((ties.highest - l.old.bias[e]) * share, needs.typical);
    l.v.drift[e] = 0;
  });
  return halved(l.gain);
}

template <class Team>
QB_TEAM bool prevent_balance(const Layer<Team>& l, const core::Needs& needs, double gain) {
  const double overload = smaller(needs.worst, 1);
  const bool in_one_bin = l.of_busiest(
      needs.worst, [&](int e) { return l.v.inside[e] > overload * l.v.fair_share[e] + kByChance; });
  const bool is_unbalanced = needs.worst > smaller(1, (static_cast<double>(l.n) / l.top_k - 1) / 4);
  const bool does_harm = gain < 0 && gain > -1 && overload * l.v.fair_share[0] > kByChance;
  return (in_one_bin || does_harm) && is_unbalanced && gain <= 1 && *l.old.steps >= kSettlingSteps;
}

}  // namespace tie_guard

namespace control {

struct Comparison {
  QB_METHOD bool shows_clear_lead() const { return was_made && lead > noise + 1; }

  bool was_made, shows_no_benefit;
  double lead;    // how many fewer tokens the busiest expert has under the control's bias
  double excess;  // how many more than its fair share it has under the layer's own
  double noise;   // of one expert's load
};

template <class Team>
QB_TEAM Comparison compare(const Layer<Team>& l, const int64_t* control_load) {
  const auto ours = [&](int e) { return l.v.load[e]; };
  const auto other = [&](int e) { return static_cast<double>(control_load[e]); };
  const double missing = sum(l.team, l.n, [&](int e) { return ours(e) - other(e); });
  const double peak = most(l.team, l.n, ours);
  const double other_peak = most(l.team, l.n, other), fair_share = l.v.fair_share[0];
  const double recent_error = most(l.team, l.n, [&](int e) { return l.old.last_error[e]; });
  const bool is_no_better =
      peak >= other_peak && (1 + recent_error) * fair_share + 0.5 >= other_peak;
  return {missing == 0, missing == 0 && is_no_better, peak - other_peak,
          larger(peak - fair_share, 1), sqrt(fair_share)};
}

template <class Team>
QB_TEAM double shrink(const Layer<Team>& l, const Comparison& found) {
  const double harm = (found.lead + 0.5) / found.excess;
  const bool is_dropped = harm >= kMostHarm || l.gain < kNoiseGain;
  l.team.each(l.n, [&](int e) {
    l.v.bias[e] = is_dropped ? 0 : l.old.bias[e] * (1 - harm / kMostHarm);
    l.v.drift[e] = is_dropped ? l.old.bias[e] : 0;
  });
  return is_dropped ? -1 : halved(l.gain);
}

template <class Team>
QB_TEAM double step_on_probation(const Layer<Team>& l, const Comparison& found) {
  const Vectors& v = l.v;
  const float* candidate = l.old.drift;
  const bool is_zero = count(l.team, l.n, [&](int e) { return candidate[e] != 0; }) == 0;
  const bool wins = found.shows_clear_lead() || (found.was_made && is_zero && found.lead >= 0);
  const bool is_on_the_way = l.gain < -kOnTheWay;
  const bool goes_on = is_on_the_way && !(found.was_made && found.lead < 0);
  double share = -l.gain - (is_on_the_way ? kOnTheWay : 0);
  const bool is_over = wins && !is_zero && share >= 1;
  if (found.was_made && !is_zero)
    share = found.lead < -found.noise ? halved(share) : smaller(2 * share, 1);
  const bool is_turn_of_zero = (*l.old.steps & (2 * kControlPeriod - 1)) == 2 * kControlPeriod - 1;
  const bool tries_zero = is_turn_of_zero && l.spread() > 0;
  l.team.each(l.n, [&](int e) {
    const double bias = v.bias[e] = wins || goes_on ? candidate[e] : l.old.bias[e];
    const double kept = found.was_made ? bias : candidate[e];
    const double next = kDriftMemory * kept + (1 - kDriftMemory) * (bias + share * v.needed[e]);
    v.drift[e] = is_over || tries_zero ? 0 : next;
  });
  return is_over ? kNoiseGain : -share;
}

}  // namespace control

template <class Team>
QB_TEAM Proposal propose(Team& team, const QbUpdateArgs& args, const QbLayer& old, const Vectors& v,
                         const int64_t* control_load) {
  const Layer<Team> l{team, old, v, args.experts, args.top_k, *old.gain};
  const core::Needs needs = core::needs_of(l);
  const tie_guard::Ties ties = tie_guard::find(l, needs);
  if (ties.are_rounded) tie_guard::part_rounded_ties(l, needs);
  core::remove_common_change(l);
  const core::Trend trend = core::trend_of(l);
  const control::Comparison found = control::compare(l, control_load);

  const bool is_on_probation = l.gain < 0;
  double gain;
  if (is_on_probation && (found.shows_clear_lead() || !trend.jumps())) {
    gain = control::step_on_probation(l, found);
  } else if (!is_on_probation && found.shows_no_benefit) {
    gain = control::shrink(l, found);
  } else if (!is_on_probation && ties.overload_highest_bias) {
    gain = tie_guard::retreat(l, needs, ties);
  } else {
    gain = core::step(l, needs, trend, ties.are_rounded ? kRoundedGain : 1);
  }

  QbStatus status = tie_guard::prevent_balance(l, needs, gain) ? QB_TIED : QB_FINE;
  if (l.of_busiest(needs.worst, [&](int e) { return v.bin[e] == 0; })) status = QB_OUT_OF_RANGE;
  core::remember_error(l);
  const double middle = mean(team, l.n, [&](int e) { return v.bias[e]; });
  team.each(l.n, [&](int e) { v.bias[e] -= middle; });
  return {gain, status};
}

// For a proposal that a limit is about to shorten. The drift is scaled as the step is.
template <class Team>
QB_TEAM Proposal held_back(Team& team, int n, const Vectors& v, Proposal proposal, double scale) {
  // On probation, the control's choice stays the goal of the next steps.
  const bool is_on_probation = proposal.gain < 0;
  team.each(n, [&](int e) { v.drift[e] = is_on_probation ? v.bias[e] : scale * v.drift[e]; });
  // It is then the limit that keeps the layer unbalanced, and not ties.
  return {is_on_probation ? proposal.gain - kOnTheWay : proposal.gain,
          proposal.status == QB_TIED ? QB_FINE : proposal.status};
}

}  // namespace qb::margin
