// The k+1 best experts of each row of a batch, with hardly a branch that depends on the scores.
//
// Deal a row out to a few piles. The (k+1)-th largest of their maxima is a floor that k+1 experts
// reach and few more do. Those candidates are ranked by comparing all pairs.

// Enough piles that the best k+1 experts seldom share one.
constexpr int piles_for(int top_k) { return round_up(3 * top_k + 1, 16); }
// Beyond so many candidates, all pairs would be too many.
constexpr int most_ranked_for(int top_k) { return round_up(2 * top_k + 16, kBlock); }

class TopK {
 public:
  explicit TopK(const QbRouteArgs& args)
      : top_k_(args.top_k),
        experts_(args.experts),
        piles_(std::min(piles_for(top_k_), round_up(experts_, std::max(kWidth, kBlock)))),
        most_ranked_(most_ranked_for(top_k_)),
        candidates_(kWidth * most_ranked_ + experts_ + kWidth) {}

  QB_STAGE void choose(const Batch& batch, const Rows& rows) {
    const Floats floors = find_floors(rows);
    int most = top_k_ + 1;
    counts_ = Ints{};
    for (const int lane : batch.routed) {
      const int found = collect(rows[lane], floors[lane], &candidates_[lane * most_ranked_]);
      counts_[lane] = found;
      most = std::max(most, found);
    }
    rank(rows, round_up(most, 4));
  }

  // Whether k+1 experts have a finite score. If not, that lane of the columns means nothing.
  bool has_enough(int lane) const { return counts_[lane] > top_k_; }
  // Best first: k columns of experts, and k+1 of scores.
  const Ints* experts() const { return best_; }
  const Floats* scores() const { return scores_; }

 private:
  static constexpr int kMostPiles = piles_for(QB_MAX_TOP_K);
  static constexpr int kMostRanked = most_ranked_for(QB_MAX_TOP_K);

  QB_STAGE Floats find_floors(const Rows& rows) const {
    Floats columns[kMostPiles];
    // They start above -inf, so that it is never a candidate.
    join_piles<max>(rows, experts_, piles_, -FLT_MAX, columns);
    sort_largest(columns, piles_, top_k_);
    return columns[top_k_];
  }

  // Lists a row's candidates, and returns how many. It may spill into the later rows' lists.
  int collect(const float* row, float floor, int32_t* list) const {
    const int experts = experts_;
    int32_t* end = list;
    Ints ids = lanes();
    for (int e = 0; e < experts; e += kWidth, ids += kWidth) {
      end += keep_at_least(load<Floats>(row + e), splat(floor), ids, end);
    }
    return end - list <= most_ranked_ ? end - list : keep_best(row, list, end - list);
  }

  // Ties can make every expert a candidate. This cuts the list to the best k+1, by insertion.
  int keep_best(const float* row, int32_t* list, int count) const {
    const int wanted = top_k_ + 1;
    for (int i = 1; i < count; ++i) {
      const int expert = list[i];
      int place = std::min(i, wanted);
      for (; place > 0 && row[list[place - 1]] < row[expert]; --place) {
        list[place] = list[place - 1];
      }
      list[place] = expert;
    }
    return wanted;
  }

  // Sorts the first `count` candidates by a key of rank and then expert, which settles the ties.
  QB_STAGE void rank(const Rows& rows, int count) {
    constexpr int kRankShift = 13, kExpertMask = (1 << kRankShift) - 1;
    static_assert(QB_MAX_EXPERTS <= kExpertMask);
    Ints offsets[kMostRanked];
    Floats listed[kMostRanked], keys[kMostRanked];
    const Ints starts = lanes() * rows.stride();
    for (int i = 0; i < count; i += 4) read_four_columns(&candidates_[i], most_ranked_, listed + i);
    // A shorter list is filled up with the -inf past the last expert. A row that is not routed has
    // an empty list, so nothing stale becomes an offset.
    for (int i = 0; i < count; ++i) {
      offsets[i] = starts + (i < counts_ ? Ints(listed[i]) : experts_);
    }
    for (int i = 0; i < count; ++i) scores_[i] = gather<Floats>(rows[0], offsets[i]);
    each_rank(scores_, count, [&](int i, Ints ranks) QB_INLINE {
      keys[i] = -to_floats(ranks << kRankShift | (offsets[i] - starts));
    });
    for (int i = count; i % kBlock; ++i) keys[i] = scores_[i] = splat(-INFINITY);
    sort_largest(keys, round_up(count, kBlock), top_k_);
    sort_largest(scores_, round_up(count, kBlock), top_k_);
    for (int j = 0; j < top_k_; ++j) best_[j] = to_ints(-keys[j]) & kExpertMask;
  }

  const int top_k_, experts_, piles_, most_ranked_;
  Buffer<int32_t> candidates_;  // [kWidth, most_ranked], and room for a whole row to spill
  Ints counts_;
  Ints best_[QB_MAX_TOP_K];
  Floats scores_[kMostRanked];
};
