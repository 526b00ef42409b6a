// The three stages of qb_update.h for one layer, shared by the CPU and CUDA code.
//
// A Team is one CPU thread or one CUDA block. All its members run every line, and compute the same
// scalars. `team.each(n, f)` shares f(0) ... f(n - 1) out among them, and `team.reduce` combines
// such values in the order that qb_update.h lays down. Both end with a barrier.
#pragma once
#include "update_margin.h"

namespace qb {

static inline Error validate(const QbUpdateArgs& a) {
  if (a.num_layers < 0 || a.experts > QB_MAX_EXPERTS || a.top_k < 1 || a.top_k >= a.experts) {
    return kBadSizes;
  }
  if (a.top_groups < 1 || a.top_groups > a.groups || a.experts % a.groups != 0) return kBadGroups;
  const bool is_margin = a.method == QB_MARGIN && a.bins == kMarginBins;
  const bool is_k3 = a.method == QB_K3 && a.bins >= 1 && a.bins <= QB_MAX_BINS;
  if ((!is_margin && !is_k3) || a.fine_bins < 1 || a.bins % a.fine_bins != 0) return kBadMethod;
  return a.layers && a.coarse && a.load && a.bias && a.summary ? kOk : kBadPointers;
}

// One layer's rows of the batch's arrays.
struct LayerRows {
  QB_METHOD LayerRows(const QbUpdateArgs& args, int64_t index)
      : coarse_bins(args.has_estimator ? args.bins / args.fine_bins : 0),
        has_control(args.has_estimator && args.method == QB_MARGIN),
        coarse(args.coarse +
               index * (int64_t{args.experts} * (coarse_bins + has_control + 1) + QB_TALLIES)),
        control(coarse + args.experts * coarse_bins),
        load(control + args.experts * has_control),
        tallies(load + args.experts),
        fine(args.fine ? args.fine + index * args.experts * args.fine_bins : nullptr) {}

  int coarse_bins;
  bool has_control;
  int64_t *coarse, *control, *load, *tallies, *fine;
};

// Where a running count first passes its target.
struct Position {
  int bin;
  int64_t before, inside;  // the counts in earlier bins, and in this one
};

// In the last bin, if it never does.
QB_TEAM Position locate(const int64_t* counts, int bins, int64_t target) {
  Position at{0, 0, counts[0]};
  while (at.bin + 1 < bins && at.before + at.inside <= target) {
    at = {at.bin + 1, at.before + at.inside, counts[at.bin + 1]};
  }
  return at;
}

QB_TEAM int64_t add_up(const int64_t* counts, int bins) {
  int64_t total = 0;
  for (int bin = 0; bin < bins; ++bin) total += counts[bin];
  return total;
}

QB_TEAM int64_t target_count(const QbUpdateArgs& args, int64_t tokens) {
  const int64_t fair_share = tokens * args.top_k / args.experts;
  return args.method == QB_K3 && fair_share < 1 ? 1 : fair_share;
}

// 31 bits. Ranks whose biases or step counts differ will hardly have the same.
template <class Team>
QB_TEAM int64_t checksum(Team& team, const QbUpdateArgs& args, const QbLayer& layer) {
  if (!args.has_estimator) return 0;
  const int64_t steps = *layer.steps & INT32_MAX;
  const int64_t of_bias = count(team, args.experts, [&](int e) {
    const double bias = layer.bias[e];
    return fabs(bias) < 256 ? static_cast<int64_t>(bias * 0x1p30) * (e + 1) : 0;
  });
  return (of_bias + steps) & INT32_MAX;
}

struct RoundOne {
  template <class Team>
  static QB_METHOD void run(Team& team, const QbUpdateArgs& args, const QbLayer& layer, int index) {
    const LayerRows rows(args, index);
    const int64_t sent = !layer.sends_zeros, own_checksum = checksum(team, args, layer);
    const int fine_bins = args.fine_bins;
    team.each(args.experts * rows.coarse_bins, [&](int cell) {
      const int32_t* bins = layer.histogram + int64_t{cell} * fine_bins;
      int64_t total = 0;
      for (int bin = 0; bin < fine_bins; ++bin) total += bins[bin];
      rows.coarse[cell] = total * sent;
    });
    team.each(args.experts, [&](int e) {
      if (rows.has_control) rows.control[e] = layer.control[e] * sent;
      rows.load[e] = layer.load[e] * sent;
    });
    team.each(1, [&](int) {
      rows.tallies[QB_TALLY_BAD_ROWS] = *layer.bad_rows * sent;
      rows.tallies[QB_TALLY_FROZEN] = layer.frozen != 0;
      rows.tallies[QB_TALLY_SKIPPED] = args.skipped || (args.overflow && *args.overflow);
      rows.tallies[QB_TALLY_CHECKSUM] = own_checksum;
    });
  }
};

struct RoundTwo {
  template <class Team>
  static QB_METHOD void run(Team& team, const QbUpdateArgs& args, const QbLayer& layer, int index) {
    if (!args.has_estimator) return;
    const LayerRows rows(args, index);
    team.each(args.experts, [&](int e) {
      const int64_t* coarse = rows.coarse + e * rows.coarse_bins;
      const int64_t target = target_count(args, add_up(coarse, rows.coarse_bins));
      const int first = locate(coarse, rows.coarse_bins, target).bin * args.fine_bins;
      const int32_t* bins = layer.histogram + int64_t{e} * args.bins + first;
      for (int bin = 0; bin < args.fine_bins; ++bin) {
        rows.fine[e * args.fine_bins + bin] = layer.sends_zeros ? 0 : bins[bin];
      }
    });
  }
};

// Fills the vectors that a rule reads.
template <class Team>
QB_TEAM void weigh_evidence(Team& team, const QbUpdateArgs& args, const LayerRows& rows,
                            const Vectors& v) {
  team.each(args.experts, [&](int e) {
    const int64_t* counts = rows.coarse + e * rows.coarse_bins;
    const int64_t tokens = add_up(counts, rows.coarse_bins), target = target_count(args, tokens);
    const Position coarse = locate(counts, rows.coarse_bins, target);
    const Position fine =
        locate(rows.fine + e * args.fine_bins, args.fine_bins, target - coarse.before);
    const bool is_margin = args.method == QB_MARGIN;
    // Replayed tokens are in the loads, but not in margin's bins.
    v.load[e] = is_margin ? add_up(counts, rows.coarse_bins / 2) : rows.load[e];
    v.fair_share[e] = larger(tokens, 1) * args.top_k / args.experts;
    const double missing = (is_margin ? v.fair_share[e] : target) - (coarse.before + fine.before);
    v.bin[e] = coarse.bin * args.fine_bins + fine.bin;
    v.inside[e] = fine.inside;
    v.fraction[e] = clip(missing / larger(fine.inside, 1), 0, 1);
  });
}

// Cuts each expert's change to `max_change`, and then shortens the whole step until it moves at
// most `max_rerouted` of the choices. Returns the share that it moves.
// The needed change takes an expert to its fair share, and a part of it that part of the way.
template <class Team>
QB_TEAM double cap(Team& team, const QbUpdateArgs& args, const QbLayer& layer, const Vectors& v,
                   Proposal& proposal) {
  constexpr double kMostOvershoot = 2;  // beyond it the loads tell nothing
  const int experts = args.experts;
  // Under a limit, changes are measured from the experts that hold the tokens.
  const auto weight = [&](int e) { return layer.max_change < HUGE_VAL ? v.load[e] : 1; };
  const double common =
      sum(team, experts, [&](int e) { return weight(e) * (v.bias[e] - layer.bias[e]); }) /
      larger(sum(team, experts, weight), 1);
  const auto proposed = [&](int e) { return v.bias[e] - layer.bias[e] - common; };
  const auto change = [&](int e) { return clip(proposed(e), -layer.max_change, layer.max_change); };
  const bool is_cut =
      most(team, experts, [&](int e) { return fabs(proposed(e)); }) > layer.max_change;
  const double moved = sum(team, experts, [&](int e) {
    const double needed = fabs(v.needed[e]);
    const double part = needed > 0 ? clip(fabs(change(e)) / needed, 0, kMostOvershoot) : 0;
    return fabs(v.fair_share[e] - v.load[e]) * part;
  });
  const double choices = sum(team, experts, [&](int e) { return v.fair_share[e]; });
  const double share = clip(moved / (2 * choices), 0, 1);
  const bool is_over = share > args.max_rerouted;
  const bool is_short = is_cut || is_over;
  // Centring the bias is a change too, so under a limit its mean stays where it is. But no bias
  // must be exactly zero, since adding even a constant rounds tiny scores into ties.
  const bool keeps_mean = layer.max_change < HUGE_VAL &&
                          most(team, experts, [&](int e) { return fabs(v.bias[e]); }) > 0;
  if (!is_short && !keeps_mean) return share;
  const double factor = is_over ? args.max_rerouted / share : 1;
  if (is_short && args.method == QB_MARGIN) {
    proposal = margin::held_back(team, experts, v, proposal, is_cut ? 0 : factor);
  }
  team.each(experts, [&](int e) { v.bias[e] = layer.bias[e] + factor * change(e); });
  return is_over ? args.max_rerouted : share;
}

// The k-th best bias of the worst choice of groups, by bisection on a float's bits.
template <class Team>
QB_TEAM float lowest_needed(Team& team, const QbUpdateArgs& args, const float* bias, double* held) {
  const auto value_of = [](uint32_t key) { return float_of(key >> 31 ? key ^ (1u << 31) : ~key); };
  const int size = args.experts / args.groups;
  uint32_t key = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float threshold = value_of(key | bit);
    team.each(args.groups, [&](int group) {
      int reaching = 0;
      for (int e = group * size; e < (group + 1) * size; ++e) reaching += bias[e] >= threshold;
      held[group] = reaching;
    });
    const int64_t in_poorest = count(team, args.groups, [&](int group) {
      int poorer = 0;
      for (int other = 0; other < args.groups; ++other) {
        poorer += held[other] < held[group] || (held[other] == held[group] && other < group);
      }
      return poorer < args.top_groups ? static_cast<int64_t>(held[group]) : 0;
    });
    if (in_poorest >= args.top_k) key |= bit;
  }
  return value_of(key);
}

// No -0 and no denormal, on which devices differ.
QB_TEAM float stored(double value) { return fabs(value) > 1e-30 ? static_cast<float>(value) : 0; }

struct Finish {
  template <class Team>
  static QB_METHOD void run(Team& team, const QbUpdateArgs& args, const QbLayer& layer, int index) {
    const LayerRows rows(args, index);
    const int experts = args.experts;
    const int64_t* tallies = rows.tallies;
    const int64_t first = int64_t{index} * experts;
    const int64_t choices = count(team, experts, [&](int e) { return rows.load[e]; });
    const bool skipped = tallies[QB_TALLY_SKIPPED] > 0;
    double summary[QB_COLUMNS] = {};
    summary[QB_LOCAL_CHOICES] = count(team, experts, [&](int e) { return layer.load[e]; });
    summary[QB_BAD_ROWS] = tallies[QB_TALLY_BAD_ROWS];
    summary[QB_SKIPPED] = skipped;
    summary[QB_STEPS_MOSTLY_BAD] = !skipped && tallies[QB_TALLY_BAD_ROWS] * args.top_k > choices;
    summary[QB_STEPS_APART] =
        tallies[QB_TALLY_CHECKSUM] != checksum(team, args, layer) * args.ranks;

    if (args.has_estimator) {
      if (args.previous_bias) {
        const auto has_moved = [&](int e) {
          return fabsf(layer.bias[e] - args.previous_bias[first + e]) > 0;
        };
        summary[QB_OUTSIDE_MOVES] = count(team, experts, has_moved) > 0;
      }
      const auto has_tokens = [&](int e) {
        return add_up(rows.coarse + e * rows.coarse_bins, rows.coarse_bins) > 0;
      };
      const auto is_finite = [&](int e) { return fabsf(layer.bias[e]) < INFINITY; };
      if (!skipped && !tallies[QB_TALLY_FROZEN] && count(team, experts, is_finite) == experts &&
          count(team, experts, has_tokens) > 0) {
        update(team, args, layer, index, summary);
      }
      summary[QB_GAIN] = clip(*layer.gain, 0, 1);
      const Range range = one_beyond(team, experts, layer.bias);
      team.each(1, [&](int) {
        ++*layer.steps;
        if (layer.mirror_low) *layer.mirror_low = range.low, *layer.mirror_high = range.high;
      });
      team.each(experts * args.bins, [&](int cell) { layer.histogram[cell] = 0; });
    }

    team.each(experts, [&](int e) {
      args.load[first + e] = rows.load[e];
      args.bias[first + e] = layer.bias ? layer.bias[e] : 0;
      layer.load[e] = 0;
      if (rows.has_control) layer.control[e] = 0;
    });
    team.each(layer.micro_batch_rows * experts, [&](int cell) { layer.micro_batches[cell] = 0; });
    team.each(layer.mirror_count_words, [&](int word) { layer.mirror_counts[word] = 0; });
    team.each(1, [&](int) {
      *layer.bad_rows = 0;
      report(args, index, summary);
    });
  }

  template <class Team>
  static QB_METHOD void update(Team& team, const QbUpdateArgs& args, const QbLayer& layer,
                               int index, double* summary) {
    // These keep a score of zero from tying with the framework's mask. See zero_mask.py.
    constexpr float kClearance = 0x1p-16f, kClearanceOfNoBias = 0x1p-99f;
    const int experts = args.experts;
    const Vectors v(args.workspace + int64_t{index} * QB_UPDATE_VECTORS * experts, experts);
    const LayerRows rows(args, index);
    weigh_evidence(team, args, rows, v);
    Proposal proposal = args.method == QB_K3 ? propose_k3(team, args, layer, v)
                                             : margin::propose(team, args, layer, v, rows.control);
    summary[QB_REROUTED] = cap(team, args, layer, v, proposal);

    double* const old_bias = v.needed;  // which has served
    team.each(experts, [&](int e) {
      old_bias[e] = layer.bias[e];
      layer.bias[e] = stored(v.bias[e]);
      layer.last_error[e] = stored(v.error[e]);
      layer.drift[e] = stored(v.drift[e]);
      if (e == 0) *layer.gain = stored(proposal.gain);
    });
    if (args.shifts_bias) {
      const bool has_bias = count(team, experts, [&](int e) { return layer.bias[e] != 0; }) > 0;
      const float clearance = has_bias ? kClearance : kClearanceOfNoBias;
      const float lift = clearance - lowest_needed(team, args, layer.bias, v.bin);
      team.each(experts, [&](int e) { layer.bias[e] += lift > 0 ? lift : 0; });
    }
    const auto change = [&](int e) { return layer.bias[e] - old_bias[e]; };
    const double common = mean(team, experts, change);
    summary[QB_BIAS_CHANGE] = most(team, experts, [&](int e) { return fabs(change(e) - common); });
    summary[QB_STATUS] = proposal.status;
    summary[QB_UPDATED] = 1;
  }

  static QB_METHOD void report(const QbUpdateArgs& args, int index, double* summary) {
    summary[QB_MOST_REROUTED] = summary[QB_REROUTED];
    for (int column = 0; column < QB_COLUMNS; ++column) {
      const int at = index * QB_COLUMNS + column;
      const double now = summary[column];
      const bool goes_on = args.previous_summary && column >= QB_MOST_REROUTED;
      const double before = goes_on ? args.previous_summary[at] : 0;
      args.summary[at] = column == QB_MOST_REROUTED ? larger(now, before) : now + before;
    }
  }
};

}  // namespace qb
