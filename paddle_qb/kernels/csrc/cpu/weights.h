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
      values_[j] = experts_[j] < 0 ? Floats{} : values_[j] / divisor;
      slopes_[j] = slopes_[j] / divisor * args_.scale;
    }
    scatter(first, count, softmaxes);
  }

 private:
  void gather(int64_t first, int count) {
    const int top_k = args_.top_k, experts = args_.experts, dtype = args_.dtype;
    for (int j = 0; j < top_k; ++j) experts_[j] = splat(-1), logits_[j] = splat(-INFINITY);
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
    const float scale = args_.scale;
    const bool renormalize = args_.renormalize;
    for (int i = 0; i < count; ++i) {
      float* weights = args_.weights + (first + i) * top_k;
      for (int j = 0; j < top_k; ++j) weights[j] = values_[j][i] * scale;
      if (!args_.saved) continue;
      const SavedRow saved = saved_row(args_.saved, top_k, first + i);
      *saved.softmax = softmaxes[i];
      for (int j = 0; j < top_k; ++j) {
        saved.choices[j] = {experts_[j][i], slopes_[j][i], renormalize ? values_[j][i] : 0.0f};
      }
    }
  }

  const QbRouteArgs& args_;
  Ints experts_[QB_MAX_TOP_K];
  Floats logits_[QB_MAX_TOP_K], values_[QB_MAX_TOP_K], slopes_[QB_MAX_TOP_K];
};

// factor * exp(z - peak) for the whole row.
void write_softmax(const InputRow& logits, float peak, float factor, float* to) {
  for (int e = 0; e < logits.experts; e += kWidth) {
    const Floats values = exp_of_negative(logits.at(e) - peak) * factor;
    if (e + kWidth <= logits.experts) {
      store(to + e, values);
    } else {
      memcpy(to + e, &values, (logits.experts - e) * sizeof(float));
    }
  }
}

void backward_row(const QbBackwardArgs& args, int64_t token) {
  const int top_k = args.top_k, experts = args.experts;
  const SavedRow saved = saved_row(args.saved, top_k, token);
  const float* given = args.weights_grad + token * top_k;
  float* gradient = args.logits_grad + token * experts;
  const auto is_expert = [&](int j) { return names_expert(saved.choices[j].expert, experts); };
  float by_share = 0, by_slope = 0;
  for (int j = 0; j < top_k; ++j) {
    if (!is_expert(j)) continue;
    by_share += given[j] * saved.choices[j].share;
    by_slope += given[j] * saved.choices[j].slope;
  }
  // A masked row has no slope, and its logits may be NaN.
  if (args.logits && by_slope != 0) {
    write_softmax(InputRow(args.logits, args.dtype, experts, token), saved.softmax->peak,
                  -by_slope / saved.softmax->sum, gradient);
  } else {
    std::fill_n(gradient, experts, 0.0f);
  }
  for (int j = 0; j < top_k; ++j) {
    const QbChoice& choice = saved.choices[j];
    if (is_expert(j)) gradient[choice.expert] += choice.slope * (given[j] - by_share);
  }
}

void backward_tiles(const QbBackwardArgs& args, Tiles& tiles) {
  for (int64_t first = tiles.claim(); first < args.tokens; first = tiles.claim()) {
    const int64_t end = std::min(first + kTileTokens, args.tokens);
    for (int64_t token = first; token < end; ++token) backward_row(args, token);
  }
}
