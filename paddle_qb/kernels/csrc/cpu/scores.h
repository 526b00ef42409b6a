// Reads a batch's input: widened, scored, jittered and biased.

Floats jittered(Floats scores, uint32_t seed, int first_expert) {
  Words x = seed + Words(lanes() + first_expert) * kJitterStride;
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  const Ints noise = Ints((x ^ (x >> 16)) >> kNoiseShift);
  const Floats size = min(Floats(Words(scores) & 0x7fffffffu), splat(FLT_MAX)) + kJitterFloor;
  return scores + size * (to_floats(noise - kNoiseMiddle) * 0x1p-23f);
}

class Bias {
 public:
  // `bias` is null for zeros.
  Bias(const float* bias, int experts)
      : length_(round_up(experts, kWidth)), bias_(length_, -INFINITY) {
    for (int e = 0; e < experts; ++e) bias_[e] = bias ? bias[e] : 0;
  }

  // Writes `score(e)` plus the bias to each vector of `values`, with -inf past the last expert. If
  // a sum is NaN or +inf, all become -inf, which leaves the row no expert to choose.
  template <class Score>
  QB_LANEWISE void add(Score score, float* values) const {
    const float* bias = bias_.get();
    const int length = length_;
    Floats peak = {};
    for (int e = 0; e < length; e += kWidth) {
      const Floats sum = score(e) + load<Floats>(bias + e);
      store(values + e, sum);
      peak = max(peak, min(sum, splat(INFINITY)));  // `min` turns NaN into +inf
    }
    if (any_at_least(peak, splat(INFINITY))) std::fill_n(values, length, -INFINITY);
  }

 private:
  const int length_;
  Buffer<float> bias_;
};

class ScoreReader {
 public:
  explicit ScoreReader(const QbRouteArgs& args)
      : args_(args),
        length_(round_up(args.experts, kWidth)),
        bias_(args.bias, args.experts),
        logits_(length_) {}

  // Softmax's first part, which leaves the exponentials in `values`, and zeros in the rest of their
  // last vector until `read` puts -inf back. Taking all rows through each loop in turn lets the
  // processor overlap them.
  QB_STAGE Softmaxes exponentiate(const Batch& batch, const Rows& values) const {
    const float* logits[kWidth];
    Floats peaks[kWidth] = {};
    for (const int lane : batch.routed) {
      logits[lane] = row(batch.first + lane).floats(values[lane], -INFINITY);
      peaks[lane] = peaks_of(logits[lane]);
    }
    Softmaxes softmaxes = {largest_of_each(peaks), {}};
    for (const int lane : batch.routed) {
      const float *from = logits[lane], peak = softmaxes.peaks[lane];
      float* to = values[lane];
      each_exponential(
          length_, upcoming(batch.first + lane),
          [&](int e) QB_INLINE { return load<Floats>(from + e) - peak; },
          [&](int e, Floats exponentials) QB_INLINE { store(to + e, exponentials); });
    }
    softmaxes.sums = batch.is_routed ? sums_of(values) : Floats{};
    return softmaxes;
  }

  // Writes the biased scores to `values`, and `scores` if they are needed. Choosing on softmax
  // needs `exponentiate` first.
  void read(const Batch& batch, const Softmaxes& softmaxes, const Rows& scores,
            const Rows& values) const {
    switch (selection_score(args_)) {
      case QB_SIGMOID:
        return read_as<QB_SIGMOID>(batch, softmaxes, scores, values);
      case QB_SOFTMAX:
        return read_as<QB_SOFTMAX>(batch, softmaxes, scores, values);
      case QB_SQRT_SOFTPLUS:
        return read_as<QB_SQRT_SOFTPLUS>(batch, softmaxes, scores, values);
      default:
        return read_as<QB_IDENTITY>(batch, softmaxes, scores, values);
    }
  }

 private:
  InputRow row(int64_t token) const { return {args_.scores, args_.dtype, args_.experts, token}; }
  InputRow upcoming(int64_t token) const { return row(next_in_lane(token, args_.tokens)); }

  QB_LANEWISE Floats peaks_of(const float* logits) const {
    Floats peaks = splat(-INFINITY);
    for (int e = 0; e < length_; e += kWidth) peaks = max(peaks, load<Floats>(logits + e));
    return peaks;
  }

  // Lane i is the largest value of vector i.
  static QB_LANEWISE Floats largest_of_each(const Floats* vectors) {
    Floats columns[kWidth];
    read_rows(vectors, kWidth, kWidth, columns);
    return join_by_halves<max>(columns, kWidth);
  }

  static Floats add(Floats a, Floats b) { return a + b; }

  QB_LANEWISE Floats sums_of(const Rows& values) const {
    Floats sums[kPartialSums];
    join_piles<add>(values, length_, kPartialSums, 0, sums);
    return join_by_halves<add>(sums, kPartialSums);
  }

  template <QbScore kScore>
  QB_STAGE void read_as(const Batch& batch, const Softmaxes& softmaxes, const Rows& all_scores,
                        const Rows& all_values) const {
    const bool jitter = args_.jitter_step;
    const int length = length_;
    const Floats reciprocals = kScore == QB_SOFTMAX ? 1 / softmaxes.sums : Floats{};
    for (const int lane : batch.routed) {
      const int64_t token = batch.first + lane;
      const InputRow next = upcoming(token);
      float *scores = all_scores[lane], *values = all_values[lane];
      const float* from = kScore == QB_SOFTMAX ? values : row(token).floats(logits_.get(), 0);
      if (kScore == QB_SIGMOID || kScore == QB_SQRT_SOFTPLUS) {
        each_exponential(
            length, next, [&](int e) QB_INLINE { return minus_abs(load<Floats>(from + e)); },
            [&](int e, Floats exponentials) QB_INLINE { store(values + e, exponentials); });
      }
      const float reciprocal = reciprocals[lane];
      const uint32_t seed = jitter ? jitter_seed(*args_.jitter_step, token) : 0;
      const auto score_at = [&](int e) QB_INLINE {
        if (kScore == QB_IDENTITY) next.prefetch(e, kWidth);
        Floats score = load<Floats>(from + e);
        if (kScore == QB_SOFTMAX) score *= reciprocal;
        if (kScore == QB_SIGMOID) score = sigmoid(score, load<Floats>(values + e));
        if (kScore == QB_SQRT_SOFTPLUS) score = sqrt_softplus(score, load<Floats>(values + e));
        if (jitter) score = jittered(score, seed, e);
        if (scores) store(scores + e, score);
        return score;
      };
      bias_.add(score_at, values);
    }
  }

  const QbRouteArgs& args_;
  const int length_;
  const Bias bias_;
  Buffer<float> logits_;  // a row that cannot be read where it lies
};
