// Bins a tile of tokens, and then counts it a few experts at a time, so that their counters stay in
// the first cache: a token's own would lie on as many cache lines as there are experts.

// margin_bin_chosen for each key of a distance. Looking it up is twice as fast as clipping the key.
struct ChosenBins {
  constexpr ChosenBins() {
    for (int key = 0; key < kKeys; ++key) {
      bins[key] = kMarginSide - 1 - std::clamp(key - kMarginFirstKey, 0, kMarginSide - 1);
    }
  }
  int of(float distance) const { return bins[(bits_of(distance) >> kMarginKeyShift) % kKeys]; }

  static constexpr int kKeys = 1 << (31 - kMarginKeyShift);
  uint8_t bins[kKeys] = {};
};
constexpr ChosenBins kChosenBins;

class TileHistogram {
 public:
  explicit TileHistogram(const QbRouteArgs& args)
      : experts_(args.experts),
        bins_(args.bins),
        stride_(round_up(args.experts, kWidth)),
        tile_(args.histogram ? std::min<int64_t>(kTileTokens, args.tokens) * stride_ : 0) {
    if (!args.histogram || args.method != QB_K3) return;
    const auto [least, most] = std::minmax_element(args.bias, args.bias + args.experts);
    low_ = *least - 1;
    span_ = (*most + 1) - low_;
  }

  // `best` holds the k+1 best experts. `gaps` is null without groups.
  void add_margin(const float* biased, const float* gaps, const int32_t* best, int top_k) {
    const Floats nearest = splat(float_of(kMarginFirstKey << kMarginKeyShift));
    const Floats farthest = splat(float_of((kMarginFirstKey + kMarginSide - 1) << kMarginKeyShift));
    const float last_in = biased[best[top_k - 1]], first_out = biased[best[top_k]];
    const int stride = stride_;
    uint16_t* bins = &tile_[rows_++ * stride];
    // All are binned as passed over, and then the few chosen ones are put right.
    for (int e = 0; e < stride; e += kWidth) {
      Floats distance = last_in - load<Floats>(biased + e);
      if (gaps) distance = max(distance, load<Floats>(gaps + e));
      distance = min(max(distance, nearest), farthest);
      const Ints keys = (Ints(distance) >> kMarginKeyShift) - kMarginFirstKey;
      store(bins + e, shorten(kMarginSide + keys));
    }
    for (int i = 0; i < top_k; ++i) bins[best[i]] = kChosenBins.of(biased[best[i]] - first_out);
  }

  void add_k3(const float* scores, float first_out) {
    const float low = low_, span = span_, count = bins_;
    const int stride = stride_;
    uint16_t* bins = &tile_[rows_++ * stride];
    for (int e = 0; e < stride; e += kWidth) {
      const Floats place = (first_out - load<Floats>(scores + e) - low) / span * count;
      const Floats clipped = min(max(place, Floats{}), splat(count - 1));
      store(bins + e, shorten(__builtin_convertvector(clipped, Ints)));
    }
  }

  // Empties the tile into `histogram`. That leaves memory idle, so it also fetches the bytes from
  // `upcoming` to `end`.
  void count(int32_t* histogram, const char* upcoming, const char* end) {
    int first = 0;
    for (; first + kTogether <= experts_; first += kTogether) {
      if (bins_ == kMarginBins) {  // A constant frees the registers that would hold the offsets.
        count_experts<kTogether>(histogram, kMarginBins, first, upcoming, end);
      } else {
        count_experts<kTogether>(histogram, bins_, first, upcoming, end);
      }
    }
    for (; first < experts_; ++first) count_experts<1>(histogram, bins_, first, upcoming, end);
    rows_ = 0;
  }

 private:
  static constexpr int kTogether = 8;

  template <int kCount>
  QB_LANEWISE void count_experts(int32_t* histogram, size_t bins, int first, const char*& upcoming,
                                 const char* end) const {
    const size_t stride = stride_;
    int32_t* counters = histogram + first * bins;
    const uint16_t* row = &tile_[first];
    for (int left = rows_; left > 0; --left, row += stride) {
      if (upcoming < end) {
        __builtin_prefetch(upcoming, 0, 2);
        upcoming += kCount * sizeof(float);
      }
      for (int i = 0; i < kCount; ++i) ++(counters + i * bins)[row[i]];
    }
  }

  const int experts_, bins_, stride_;
  float low_ = 0, span_ = 0;
  int rows_ = 0;
  Buffer<uint16_t> tile_;  // [kTileTokens, stride]
};
