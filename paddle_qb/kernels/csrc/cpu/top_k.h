// A row's k+1 best experts, with hardly a branch that depends on the scores.
//
// Deal the row out to a few piles. The (k+1)-th largest of their maxima is a floor that k+1 experts
// reach and few more do. Those candidates are ranked by comparing all pairs.

// Integers in the order of the floats, with -0 equal to +0.
Ints sort_keys(Floats values) {
  const Ints bits = Ints(values);
  return bits < 0 ? -(bits & INT32_MAX) : bits;
}

// In each lane, how many of the keys from `first` to `end` exceed `bar`.
Ints count_above(const int32_t* first, const int32_t* end, Ints bar) {
  Ints count = {};
  for (; first < end; first += kWidth) {
    for (int i = 0; i < kWidth; ++i) count = count_greater(count, splat(first[i]), bar);
  }
  return count;
}

// For the vector of keys at `first`, how many of `count` keys beat each; the earlier wins a tie.
// `keys` holds whole vectors, padded with -inf's.
Ints ranks_of(const int32_t* keys, int first, int count) {
  const Ints mine = load<Ints>(keys + first), just_below = mine - 1;
  Ints ranks = {};
  for (int i = 0; i < kWidth; ++i) {
    ranks = count_greater(ranks, splat(keys[first + i]), lanes() > i ? just_below : mine);
  }
  return ranks + count_above(keys, keys + first, just_below) +
         count_above(keys + first + kWidth, keys + count, mine);
}

// Enough piles that the best k+1 experts seldom share one.
int piles_for(int top_k) { return top_k <= 8 ? 16 : top_k <= 20 ? 32 : top_k <= 40 ? 64 : 128; }

// One row's search, in stages: a caller that takes several rows through each stage in turn lets
// the processor overlap them.
class TopK {
 public:
  // The rows will hold `length` values, a multiple of the piles, and then one more -inf.
  TopK(int top_k, int length)
      : wanted_(top_k + 1), piles_(piles_for(top_k)), length_(length), ids_(length + kWidth) {}

  void find_floor(const float* row) {
    const int piles = piles_, length = length_;
    for (int pile = 0; pile < piles; pile += kWidth) {
      Floats top = splat(-FLT_MAX);  // so that -inf is never a candidate
      for (int e = pile; e < length; e += piles) top = max(top, load<Floats>(row + e));
      store(values_ + pile, top);
      store(keys_ + pile, sort_keys(top));
    }
    Floats floor = splat(-FLT_MAX);
    for (int pile = 0; pile < piles; pile += kWidth) {
      const Ints reach = count_above(keys_, keys_ + piles, load<Ints>(keys_ + pile) - 1);
      floor = reach >= wanted_ ? max(floor, load<Floats>(values_ + pile)) : floor;
    }
    floor_ = largest(floor);
  }

  void collect(const float* row) {
    const Floats floor = splat(floor_);
    const int length = length_;
    int32_t* end = ids_.get();
    Ints experts = lanes();
    for (int e = 0; e < length; e += kWidth, experts += kWidth) {
      end += keep_at_least(load<Floats>(row + e), floor, experts, end);
    }
    store(end, splat(length));  // fills the last vector with the place of that extra -inf
    count_ = end - ids_.get();
  }

  // A stage of its own, as a vector cannot be loaded straight after its lanes were stored singly.
  void fetch(const float* row) {
    const int count = std::min(count_, kMostRanked);
    const int32_t* ids = ids_.get();
    for (int first = 0; first < count; first += kWidth) {
      for (int i = 0; i < kWidth; ++i) values_[first + i] = row[ids[first + i]];
    }
  }

  void rank(const float* row) {
    const int count = count_;
    if (count > kMostRanked) return rank_by_insertion(row);
    for (int i = 0; i < count; i += kWidth) store(keys_ + i, sort_keys(load<Floats>(values_ + i)));
    const int32_t* ids = ids_.get();
    for (int first = 0; first < count; first += kWidth) {
      store(ranks_ + first, ranks_of(keys_, first, count));
    }
    // A loop of its own, or the compiler would take the ranks out of their vector one by one.
    for (int first = 0; first < count; first += kWidth) {
      for (int i = 0; i < kWidth; ++i) best_[ranks_[first + i]] = ids[first + i];
    }
  }

  // The k+1 best experts in order, or null if fewer have a finite score.
  const int32_t* best() const { return count_ >= wanted_ ? best_ : nullptr; }

 private:
  static constexpr int kMostRanked = 128;

  // Ties can make every expert a candidate, and all pairs of those would be too many.
  void rank_by_insertion(const float* row) {
    for (int i = 0; i < count_; ++i) {
      int place = std::min(i, wanted_);
      for (; place > 0 && row[best_[place - 1]] < row[ids_[i]]; --place) {
        best_[place] = best_[place - 1];
      }
      best_[place] = ids_[i];
    }
  }

  alignas(kCacheLine) float values_[kMostRanked];  // of the piles, and later of the candidates
  int32_t keys_[kMostRanked], ranks_[kMostRanked];
  int32_t best_[kMostRanked];
  const int wanted_, piles_, length_;
  float floor_;
  int count_;
  Buffer<int32_t> ids_;  // the candidates, in order
};
