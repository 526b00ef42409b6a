// Bins a tile of tokens, and then counts it a few experts at a time, so that their counters stay in
// the first cache: a token's own would lie on as many cache lines as there are experts.

class K3Histogram {
 public:
  K3Histogram(const QbRouteArgs& args, int32_t* histogram)
      : experts_(args.experts),
        bins_(args.bins),
        stride_(round_up(args.experts, kWidth)),
        histogram_(histogram),
        tile_(std::min<int64_t>(kTileTokens, args.tokens) * stride_) {
    const auto [least, most] = std::minmax_element(args.bias, args.bias + args.experts);
    low_ = *least - 1;
    span_ = (*most + 1) - low_;
  }

  // Adds those rows of a batch.
  QB_STAGE void add(const LaneList& counted, const Rows& scores, Floats first_out) {
    const float low = low_, span = span_, count = bins_;
    const int stride = stride_;
    for (const int lane : counted) {
      const float *row = scores[lane], bar = first_out[lane];
      uint16_t* bins = &tile_[rows_++ * stride];
      for (int e = 0; e < stride; e += kWidth) {
        const Floats place = (bar - load<Floats>(row + e) - low) / span * count;
        store(bins + e, shorten(to_ints(min(max(place, Floats{}), splat(count - 1)))));
      }
    }
  }

  // Empties the tile into the histogram.
  QB_STAGE void count_tile() {
    int first = 0;
    for (; first + kTogether <= experts_; first += kTogether) count_experts<kTogether>(first);
    for (; first < experts_; ++first) count_experts<1>(first);
    rows_ = 0;
  }

 private:
  static constexpr int kTogether = 8;

  template <int kCount>
  QB_LANEWISE void count_experts(int first) const {
    const size_t stride = stride_, bins = bins_;
    int32_t* counters = histogram_ + first * bins;
    const uint16_t* row = &tile_[first];
    for (int left = rows_; left > 0; --left, row += stride) {
      for (int i = 0; i < kCount; ++i) ++(counters + i * bins)[row[i]];
    }
  }

  const int experts_, bins_, stride_;
  int32_t* const histogram_;
  float low_, span_;
  int rows_ = 0;
  Buffer<uint16_t> tile_;  // [kTileTokens, stride]
};
