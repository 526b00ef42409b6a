// Chooses a token's groups of experts.

// In each lane, the two largest values that it has met.
struct TwoBest {
  Floats best, second;

  void meet(Floats values) {
    second = max(second, min(best, values));
    best = max(best, values);
  }
};

// Joins neighbouring lanes: `a` ends up in the lower half of the lanes, and `b` in the upper.
TwoBest fold(const TwoBest& a, const TwoBest& b) {
  TwoBest both = {evens(a.best, b.best), max(evens(a.second, b.second), odds(a.second, b.second))};
  both.meet(odds(a.best, b.best));
  return both;
}

bool limits_groups(const QbRouteArgs& args) { return args.top_groups < args.groups; }

// In stages, like TopK: weigh, choose, apply.
class GroupChooser {
 public:
  explicit GroupChooser(const QbRouteArgs& args)
      : groups_(args.groups),
        top_groups_(args.top_groups),
        size_(args.experts / args.groups),
        length_(limits_groups(args) ? round_up(groups_, kWidth) : 0),
        strengths_(length_),
        gaps_(length_),
        ceilings_(length_),
        keys_(length_) {}

  void weigh(const float* biased) {
    for (int first = 0; first < groups_; first += kWidth) {
      const TwoBest top = two_best_of<kWidth>(biased, first);
      const Floats strengths = size_ == 1 ? top.best : top.best + top.second;
      store(&strengths_[first], strengths);
      store(&keys_[first], sort_keys(strengths));
    }
  }

  void choose() {
    Floats last = splat(-INFINITY);
    for (int first = 0; first < groups_; first += kWidth) {
      const Ints ranks = ranks_of(keys_.get(), first, groups_);
      store(&ceilings_[first], ranks < top_groups_ ? splat(INFINITY) : splat(-INFINITY));
      last = ranks == top_groups_ - 1 ? load<Floats>(&strengths_[first]) : last;
    }
    last = splat(largest(last));
    for (int first = 0; first < groups_; first += kWidth) {
      const Floats strengths = load<Floats>(&strengths_[first]);
      store(&gaps_[first], last > strengths ? (last - strengths) * 0.5f : Floats{});
    }
  }

  // Writes the biased scores with -inf for excluded experts, and each expert's group's gap. A
  // group's last vector spills into the next, which overwrites it; all rows have a vector to spare.
  void apply(const float* biased, float* eligible, float* gaps) const {
    const int groups = groups_, size = size_;
    for (int group = 0; group < groups; ++group) {
      const Floats ceiling = splat(ceilings_[group]), gap = splat(gaps_[group]);
      for (int e = group * size; e < (group + 1) * size; e += kWidth) {
        store(eligible + e, min(load<Floats>(biased + e), ceiling));
        store(gaps + e, gap);
      }
    }
  }

 private:
  // The two best of kCount groups from `first`, each in kWidth / kCount neighbouring lanes.
  template <int kCount>
  __attribute__((always_inline)) TwoBest two_best_of(const float* biased, int first) const {
    TwoBest top = {splat(-INFINITY), splat(-INFINITY)};
    if (first >= groups_) return top;
    if constexpr (kCount > 1) {
      return fold(two_best_of<kCount / 2>(biased, first),
                  two_best_of<kCount / 2>(biased, first + kCount / 2));
    }
    const float* group = biased + first * size_;
    int e = 0;
    for (; e + kWidth <= size_; e += kWidth) top.meet(load<Floats>(group + e));
    if (e < size_) top.meet(lanes() < size_ - e ? load<Floats>(group + e) : splat(-INFINITY));
    return top;
  }

  const int groups_, top_groups_, size_, length_;
  Buffer<float> strengths_, gaps_;
  Buffer<float> ceilings_;  // +inf for an allowed group, and -inf for the others
  Buffer<int32_t> keys_;
};
