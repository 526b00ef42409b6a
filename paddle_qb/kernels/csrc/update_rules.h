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

// One value for each expert. A rule reads the first four, and writes the others.
struct Vectors {
  QB_METHOD Vectors(double* at, int n)
      : load(at),
        fair_share(at + n),
        bin(at + 2 * n),
        fraction(at + 3 * n),
        needed(at + 4 * n),
        bias(at + 5 * n),
        error(at + 6 * n),
        drift(at + 7 * n) {}

  double *load, *fair_share;
  double *bin, *fraction;  // the bin that holds the quantile, and how far into it that lies
  double* needed;          // the change that would have balanced this step
  double *bias, *error, *drift;
};

struct Proposal {
  double gain;
  int status;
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
  return {1, 0};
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
  constexpr double kTiny = 1e-30;
  const int n = args.experts;
  const auto bias = [&](int e) { return layer.bias[e]; };
  const double limit = 1 + most(team, n, bias) - least(team, n, bias);
  const auto reachable = [&](int e) { return v.bin[e] < kMarginBins - 1 ? 1.0 : 0.0; };
  const auto change = [&](int e) {
    const double low = margin_edge(v.bin[e]), high = margin_edge(v.bin[e] + 1);
    return clip((low + v.fraction[e] * (high - low)) * (1 - 1.0 / n), -limit, limit);
  };
  const double common = sum(team, n, [&](int e) { return change(e) * reachable(e); }) /
                        larger(sum(team, n, reachable), 1);
  team.each(n, [&](int e) {
    v.needed[e] = (change(e) - common) * reachable(e);
    v.error[e] = v.load[e] / v.fair_share[e] - 1;
  });
  const auto dot = [&](const auto* a, const auto* b) {
    return sum(team, n, [&](int e) { return double(a[e]) * b[e]; });
  };
  const double now = sqrt(dot(v.error, v.error));
  const double before = sqrt(dot(layer.last_error, layer.last_error));
  const double agreement =
      -dot(v.needed, layer.last_error) / (sqrt(dot(v.needed, v.needed)) * before + kTiny);
  double gain = clip(*layer.gain * ((2 + 0.7 * agreement) / (2 - 0.7 * agreement)), 0.1, 1);
  gain = before > 0 ? (now > 3 * before ? 2 : gain) : 1;
  const double whole = smaller(gain, 1),
               steady = smaller(now, before) / (larger(now, before) + kTiny);
  const double lag = larger(agreement, 0) * whole * whole * whole * steady * steady;
  team.each(n, [&](int e) { v.drift[e] = 0.85 * layer.drift[e] + lag * v.needed[e]; });
  const auto moved = [&](int e) { return layer.bias[e] + whole * v.needed[e] + v.drift[e]; };
  const double middle = mean(team, n, moved);
  team.each(n, [&](int e) { v.bias[e] = moved(e) - middle; });
  return {gain, 0};
}

}  // namespace qb
