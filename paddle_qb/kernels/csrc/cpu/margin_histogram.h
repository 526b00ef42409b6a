// `margin`'s histogram. The few chosen experts are counted at once. The bins of the others are kept
// for a tile of tokens, a byte each, and then counted together.

class MarginHistogram {
 public:
  MarginHistogram(const QbRouteArgs& args, int32_t* histogram)
      : experts_(args.experts),
        top_k_(args.top_k),
        groups_(limits_groups(args) ? args.groups : 0),
        group_size_(args.experts / args.groups),
        stride_(round_up(args.experts, kByteLanes)),
        histogram_(histogram),
        tile_(std::min<int64_t>(kTileTokens, args.tokens) * stride_),
        highest_(stride_, 0),
        lowest_(stride_ + kByteLanes, kMarginSide),
        gap_bins_(groups_) {}

  // Adds those rows of a batch. `gaps` is null without groups.
  QB_STAGE void add(const LaneList& counted, const Rows& biased, const TopK& best,
                    const Floats* gaps) {
    uint8_t* const first_row = &tile_[rows_ * stride_];
    bin_as_passed_over(counted, biased, best.scores()[top_k_ - 1], gaps, first_row);
    count_chosen(counted, best, first_row);
    rows_ += counted.size();
  }

  // Empties the tile into the histogram.
  void count_tile() {
    for (int first = 0; first < experts_; first += kByteLanes) {
      count_bins({&tile_[first], stride_, rows_}, std::min(kByteLanes, experts_ - first),
                 load<Bytes>(&highest_[first]), histogram_ + first * kMarginBins);
      store(&highest_[first], Bytes{});
    }
    rows_ = 0;
  }

 private:
  // Negative for a negative distance, such as -0.
  static Ints keys_of(Floats distance) {
    return (Ints(distance) >> kMarginKeyShift) - kMarginFirstKey;
  }
  static Ints clip(Ints keys) { return keys < 0 ? 0 : keys < kMarginSide ? keys : kMarginSide - 1; }

  QB_LANEWISE void bin_as_passed_over(const LaneList& counted, const Rows& biased,
                                      const Floats& last_in, const Floats* gaps,
                                      uint8_t* bins) const {
    const int stride = stride_, groups = groups_, group_size = group_size_;
    uint8_t *lowest = lowest_.get(), *highest = highest_.get();
    Words* gap_bins = gap_bins_.get();
    for (int group = 0; group < groups; ++group) {
      gap_bins[group] = Words(kMarginSide + clip(keys_of(gaps[group]))) * 0x01010101u;
    }
    for (const int lane : counted) {
      // A group's last vector spills into the next, which overwrites it.
      for (int group = 0; group < groups; ++group) {
        const Words gap_bin = gap_bins[group][lane] + Words{};
        for (int e = 0; e < group_size; e += kByteLanes) {
          store(lowest + group * group_size + e, gap_bin);
        }
      }
      const float *row = biased[lane], bar = last_in[lane];
      for (int e = 0; e < stride; e += kByteLanes) {
        Ints unclipped[4];
        for (int i = 0; i < 4; ++i) {
          unclipped[i] = kMarginSide + keys_of(bar - load<Floats>(row + e + i * kWidth));
        }
        const Bytes clipped = larger(clip_to_bytes(unclipped), load<Bytes>(lowest + e));
        store(bins + e, clipped);
        store(highest + e, larger(load<Bytes>(highest + e), clipped));
      }
      bins += stride;
    }
  }

  // Also strikes them out of `bins`.
  QB_LANEWISE void count_chosen(const LaneList& counted, const TopK& best, uint8_t* bins) const {
    const int top_k = top_k_, stride = stride_;
    const Floats* scores = best.scores();
    int32_t* histogram = histogram_;
    Words cells[QB_MAX_TOP_K];
    for (int j = 0; j < top_k; ++j) {
      const Ints keys = clip(keys_of(scores[j] - scores[top_k]));
      cells[j] = Words(best.experts()[j] * kMarginBins + (kMarginSide - 1 - keys));
    }
    for (const int lane : counted) {
#pragma GCC unroll 4
      for (int j = 0; j < top_k; ++j) {
        const uint32_t cell = cells[j][lane];
        ++histogram[cell];
        bins[cell / kMarginBins] = kCounted;
      }
      bins += stride;
    }
  }

  const int experts_, top_k_, groups_, group_size_, stride_;
  int32_t* const histogram_;
  int rows_ = 0;
  Buffer<uint8_t> tile_;     // [kTileTokens, stride]
  Buffer<uint8_t> highest_;  // each expert's highest bin in the tile
  Buffer<uint8_t> lowest_;   // the lowest that its group's gap leaves it, in the row being added
  Buffer<Words> gap_bins_;   // a column for each group, with the bin in all four bytes
};
