// Chooses the groups of experts for each row of a batch.

bool limits_groups(const QbRouteArgs& args) { return args.top_groups < args.groups; }

class GroupChooser {
 public:
  explicit GroupChooser(const QbRouteArgs& args)
      : groups_(args.groups),
        top_groups_(args.top_groups),
        size_(args.experts / args.groups),
        strengths_(round_up(groups_, 4)),
        gaps_(groups_),
        eligible_(args.experts) {}

  // Returns the biased scores, with -inf for excluded experts.
  QB_STAGE const Rows& choose(const Rows& biased) {
    for (int group = 0; group < groups_; ++group) strengths_[group] = strength_of(biased, group);
    for (int group = groups_; group % 4; ++group) strengths_[group] = splat(-INFINITY);

    Floats last = splat(INFINITY);  // the weakest allowed strength
    Ints ties_allowed = {};
    each_rank(strengths_.get(), round_up(groups_, 4), [&](int group, Ints ranks) QB_INLINE {
      const Ints is_last = (ranks < top_groups_) & (strengths_[group] <= last);
      last = is_last ? strengths_[group] : last;
      ties_allowed = is_last ? top_groups_ - ranks : ties_allowed;
    });

    for (int group = 0; group < groups_; ++group) {
      const Floats strength = strengths_[group];
      const Ints wins_tie = (strength == last) & (ties_allowed > 0);
      ties_allowed = wins_tie ? ties_allowed - 1 : ties_allowed;
      copy_group(biased, group, (strength > last) | wins_tie ? splat(INFINITY) : splat(-INFINITY));
      gaps_[group] = last > strength ? (last - strength) * 0.5f : Floats{};
    }
    return eligible_;
  }

  // A column for each group.
  const Floats* gaps() const { return gaps_.get(); }

 private:
  QB_LANEWISE Floats strength_of(const Rows& biased, int group) const {
    const float* first = biased[0] + group * size_;
    Floats best = splat(-INFINITY), second = best, columns[4];
    const auto meet = [&](Floats column) QB_INLINE {
      order(best, column);
      second = max(second, column);
    };
    for (int e = 0; e < size_; e += 4) {
      read_four_columns(first + e, biased.stride(), columns);
      if (e + 4 <= size_) {
        for (const Floats column : columns) meet(column);
      } else {
        for (int i = 0; i < 3; ++i) meet(e + i < size_ ? columns[i] : splat(-INFINITY));
      }
    }
    return size_ == 1 ? best : best + second;
  }

  // The last vector spills into the next group, which overwrites it.
  QB_LANEWISE void copy_group(const Rows& biased, int group, Floats ceilings) const {
    const size_t stride = biased.stride(), end = (group + 1) * size_;
    const float* from = biased[0];
    float* to = eligible_[0];
    for (size_t e = group * size_; e < end; e += kWidth) {
      for (int lane = 0; lane < kWidth; ++lane) {
        store(to + lane * stride + e,
              min(load<Floats>(from + lane * stride + e), splat(ceilings[lane])));
      }
    }
  }

  const int groups_, top_groups_, size_;
  Buffer<Floats> strengths_, gaps_;
  Rows eligible_;
};
