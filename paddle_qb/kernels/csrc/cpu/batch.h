// Up to kWidth consecutive tokens, which go through each stage together. Each has a lane.

class LaneList {
 public:
  void add(int lane) { lanes_[size_++] = lane; }
  int size() const { return size_; }
  const int* begin() const { return lanes_; }
  const int* end() const { return lanes_ + size_; }

 private:
  int lanes_[kWidth];
  int size_ = 0;
};

struct Batch {
  Batch(const QbRouteArgs& args, int64_t first)
      : first(first), count(std::min<int64_t>(kWidth, args.tokens - first)) {
    for (int lane = 0; lane < count; ++lane) {
      (takes_masked_turn(args, first + lane) ? masked : routed).add(lane);
    }
    is_routed = lanes() < count;
    for (const int lane : masked) is_routed[lane] = 0;
  }

  int64_t first;
  int count;
  LaneList routed, masked;  // The masked take their turn instead.
  Ints is_routed;
};

// The token of the next batch that is worth prefetching while this one is worked on.
int64_t next_in_lane(int64_t token, int64_t tokens) { return std::min(token + kWidth, tokens - 1); }

// A batch's QbSoftmax, which is zero where a row is not routed.
struct Softmaxes {
  Floats peaks, sums;
};

// A batch's part of `saved`: a column for each word of a token's.
struct SavedColumns {
  static_assert(sizeof(QbSoftmax) == 2 * sizeof(float) && sizeof(QbChoice) == 3 * sizeof(float));
  static int length(int top_k) { return 2 + 3 * top_k; }

  Floats& peaks() { return words[0]; }
  Floats& sums() { return words[1]; }
  Floats& experts(int j) { return words[2 + 3 * j]; }  // the bits of integers
  Floats& slopes(int j) { return words[3 + 3 * j]; }
  Floats& shares(int j) { return words[4 + 3 * j]; }

  Floats words[2 + 3 * QB_MAX_TOP_K];
};
