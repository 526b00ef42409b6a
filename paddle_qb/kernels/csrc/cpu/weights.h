// The weights of the chosen experts, and their gradient.

// Weighs up to kWidth tokens whose indices are written, a lane to each, so that no sum crosses
// lanes.
class Weigher {
 public:
  explicit Weigher(const QbRouteArgs& args) : args_(args) {}

  // `softmaxes` are those of the same tokens, if weighs_whole_row.
  void weigh(int64_t first, int count, const QbSoftmax* softmaxes) {
    gather(first, count);
    const int top_k = args_.top_k, score = args_.score;
    Floats top = {}, divisor = splat(1.0f);
    if (args_.renormalize) {
      top = splat(-FLT_MAX);
      for (int j = 0; j < top_k; ++j) top = max(logits_[j], top);
    } else if (score == QB_SOFTMAX) {
      for (int i = 0; i < count; ++i) top[i] = softmaxes[i].peak, divisor[i] = softmaxes[i].sum;
    }
    Floats sum = {};
    for (int j = 0; j < top_k; ++j) {
      const Scored scored = score_and_slope(score, clear_of_underflow(score, logits_[j], top));
      sum += values_[j] = experts_[j] < 0 ? Floats{} : scored.value;
      slopes_[j] = scored.slope;
    }
    if (args_.renormalize) divisor = sum == 0.0f ? divisor : sum;
    for (int j = 0; j < top_k; ++j) {
      const Floats share = experts_[j] < 0 ? Floats{} : values_[j] / divisor;
      values_[j] = share * args_.scale;
      slopes_[j] = slopes_[j] / divisor * args_.scale;
      shares_[j] = args_.renormalize ? share : Floats{};
    }
    scatter(first, count, softmaxes);
  }

 private:
  void gather(int64_t first, int count) {
    for (int j = 0; j < args_.top_k; ++j) experts_[j] = splat(-1), logits_[j] = splat(-INFINITY);
    // The usual dtype gets a loop with no branch on it.
    args_.dtype == QB_FLOAT32 ? gather(first, count, QB_FLOAT32)
                              : gather(first, count, args_.dtype);
  }

  QB_LANEWISE void gather(int64_t first, int count, int dtype) {
    const int top_k = args_.top_k, experts = args_.experts;
    for (int i = 0; i < count; ++i) {
      if (takes_masked_turn(args_, first + i)) continue;
      const int64_t* indices = args_.indices + (first + i) * top_k;
      const InputRow input(args_.scores, dtype, experts, first + i);
      for (int j = 0; j < top_k; ++j) {
        if (!names_expert(indices[j], experts)) continue;
        experts_[j][i] = indices[j];
        logits_[j][i] = widened(input.start, dtype, indices[j]);
      }
    }
  }

  void scatter(int64_t first, int count, const QbSoftmax* softmaxes) const {
    const int top_k = args_.top_k;
    for (int i = 0; i < count; ++i) {
      float* weights = args_.weights + (first + i) * top_k;
      if (!args_.saved) {
        for (int j = 0; j < top_k; ++j) weights[j] = values_[j][i];
        continue;
      }
      const SavedRow saved = saved_row(args_.saved, top_k, first + i);
      *saved.softmax = softmaxes[i];
      for (int j = 0; j < top_k; ++j) {
        weights[j] = values_[j][i];
        saved.choices[j] = {experts_[j][i], slopes_[j][i], shares_[j][i]};
      }
    }
  }

  const QbRouteArgs& args_;
  Ints experts_[QB_MAX_TOP_K];
  Floats logits_[QB_MAX_TOP_K], values_[QB_MAX_TOP_K], slopes_[QB_MAX_TOP_K], shares_[QB_MAX_TOP_K];
};

// factor * exp(z - peak) for the whole row.
QB_LANEWISE void write_softmax(const InputRow logits, float peak, float factor, float* to) {
  logits.each_vector(0, [&](int e, Floats z) QB_INLINE {
    const Floats values = exp_of_negative(z - peak) * factor;
    if (e + kWidth <= logits.experts) return store(to + e, values);
    float tail[kWidth];
    store(tail, values);
    std::copy_n(tail, logits.experts - e, to + e);
  });
}

// Without `logits`, the row's gradient must be zero already.
QB_LANEWISE void backward_row(const QbBackwardArgs& args, int64_t token) {
  const int top_k = args.top_k, experts = args.experts;
  const SavedRow saved = saved_row(args.saved, top_k, token);
  const QbChoice* choices = saved.choices;
  const float* given = args.weights_grad + token * top_k;
  float* gradient = args.logits_grad + token * experts;
  float by_share = 0, by_slope = 0;
  for (int j = 0; j < top_k; ++j) {
    if (!names_expert(choices[j].expert, experts)) continue;
    by_share += given[j] * choices[j].share;
    by_slope += given[j] * choices[j].slope;
  }
  // A masked row has no slope, and its logits may be NaN.
  if (args.logits && by_slope != 0) {
    write_softmax(InputRow(args.logits, args.dtype, experts, token), saved.softmax->peak,
                  -by_slope / saved.softmax->sum, gradient);
  } else if (args.logits) {
    std::fill_n(gradient, experts, 0.0f);
  }
  for (int j = 0; j < top_k; ++j) {
    if (!names_expert(choices[j].expert, experts)) continue;
    gradient[choices[j].expert] += choices[j].slope * (given[j] - by_share);
  }
}

void backward_tiles(const QbBackwardArgs& shared, Tiles& tiles) {
  const QbBackwardArgs args = shared;  // The compiler knows that no store can change a copy.
  // Rows are cleared together, as many as stay in the first cache.
  const int together = std::max(1, 4096 / args.experts);
  for (int64_t token = tiles.claim(); token < args.tokens; token = tiles.claim()) {
    for (const int64_t last = std::min(token + kTileTokens, args.tokens); token < last;) {
      const int64_t end = std::min(token + together, last);
      float* rows = args.logits_grad + token * args.experts;
      if (!args.logits) std::fill_n(rows, (end - token) * args.experts, 0.0f);
      for (; token < end; ++token) backward_row(args, token);
    }
  }
}
