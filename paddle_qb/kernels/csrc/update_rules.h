// What the two estimators share, and the rule of k3, for one layer. balance/update/k3.py gives the
// reasons, and computes the same bits in NumPy. update_stages.h says what a Team is.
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

}  // namespace qb
