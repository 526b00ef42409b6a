// Reads a token's input: widened, scored, jittered and biased.

#define QB_LANEWISE inline __attribute__((always_inline))
#include "../score_functions.h"

Floats jittered(Floats scores, uint32_t seed, int first_expert) {
  Words x = seed + Words(lanes() + first_expert) * kJitterStride;
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  const Ints noise = Ints((x ^ (x >> 16)) >> kNoiseShift);
  const Floats size = min(Floats(Words(scores) & 0x7fffffffu), splat(FLT_MAX)) + kJitterFloor;
  return scores + size * (to_floats(noise - kNoiseMiddle) * 0x1p-23f);
}

// One token's row of the input.
struct InputRow {
  InputRow(const void* input, int dtype, int experts, int64_t token)
      : start(static_cast<const char*>(input) + token * experts * dtype_bytes(dtype)),
        dtype(dtype),
        experts(experts) {}

  // The vector from expert `first` on, with zeros past the last.
  QB_LANEWISE Floats at(int first) const {
    const char* from = start + first * dtype_bytes(dtype);
    if (first + kWidth <= experts) return widen(from);
    char tail[sizeof(Floats)] = {};
    memcpy(tail, from, (experts - first) * dtype_bytes(dtype));
    return widen(tail);
  }

  QB_LANEWISE Floats widen(const void* from) const {
    if (dtype == QB_FLOAT32) return load<Floats>(from);
    if (dtype == QB_FLOAT16) return from_float16(load<Shorts>(from));
    return Floats(Words(extend(load<Shorts>(from))) << 16);
  }

  const char* start;
  int dtype, experts;
};

class ScoreReader {
 public:
  explicit ScoreReader(const QbRouteArgs& args)
      : args_(args),
        bias_(round_up(args.experts, kWidth), -INFINITY),
        exponentials_(round_up(args.experts, kWidth)) {
    for (int e = 0; e < args.experts; ++e) bias_[e] = args.bias ? args.bias[e] : 0;
  }

  InputRow row(int64_t token) const { return {args_.scores, args_.dtype, args_.experts, token}; }

  // Also leaves the row's exponentials for `read`.
  QbSoftmax softmax(int64_t token) {
    const InputRow input = row(token);
    float* values = exponentials_.get();
    Floats peaks = splat(-INFINITY);
    int e = 0;
    for (; e < input.experts; e += kWidth) {
      const Floats logits = lanes() < input.experts - e ? input.at(e) : splat(-INFINITY);
      store(values + e, logits);
      peaks = max(peaks, logits);
    }
    const int end = e;
    const float peak = largest(peaks);
    constexpr int kVectors = kPartialSums / kWidth;
    Floats sums[kVectors] = {};
    for (e = 0; e < end; e += kPartialSums) {
      for (int i = 0; i < kVectors && e + i * kWidth < end; ++i) {
        const Floats exponentials = exp_of_negative(load<Floats>(values + e + i * kWidth) - peak);
        store(values + e + i * kWidth, exponentials);
        sums[i] += exponentials;
      }
    }
    for (int half = kVectors / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return {peak, sum_by_halves(sums[0])};
  }

  // Fills whole vectors of `biased`, with -inf past the last expert, and of `scores` unless that is
  // null. False if a biased score is NaN or +inf. Choosing on softmax needs the row's `total`.
  bool read(int64_t token, float total, float* scores, float* biased) const {
    switch (selection_score(args_)) {
      case QB_SIGMOID:
        return read_as<QB_SIGMOID>(token, total, scores, biased);
      case QB_SOFTMAX:
        return read_as<QB_SOFTMAX>(token, total, scores, biased);
      case QB_SQRT_SOFTPLUS:
        return read_as<QB_SQRT_SOFTPLUS>(token, total, scores, biased);
      default:
        return read_as<QB_IDENTITY>(token, total, scores, biased);
    }
  }

 private:
  static float sum_by_halves(Floats values) {
    float sums[kWidth];
    store(sums, values);
    for (int half = kWidth / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sums[0];
  }

  template <QbScore kScore>
  bool read_as(int64_t token, float total, float* scores, float* biased) const {
    // The usual dtype gets a loop with no branch on it.
    if (args_.dtype != QB_FLOAT32)
      return read_row<kScore>(row(token), token, total, scores, biased);
    return read_row<kScore>({args_.scores, QB_FLOAT32, args_.experts, token}, token, total, scores,
                            biased);
  }

  template <QbScore kScore>
  QB_LANEWISE bool read_row(InputRow input, int64_t token, float total, float* scores,
                            float* biased) const {
    const float *bias = bias_.get(), *exponentials = exponentials_.get();
    const bool jitter = args_.jitter_step;
    const uint32_t seed = jitter ? jitter_seed(*args_.jitter_step, token) : 0;
    const float reciprocal = kScore == QB_SOFTMAX ? 1 / total : 0;
    Floats peak = {};
    for (int e = 0; e < input.experts; e += kWidth) {
      Floats score =
          kScore == QB_SOFTMAX ? load<Floats>(exponentials + e) * reciprocal : input.at(e);
      if (kScore == QB_SIGMOID) score = sigmoid(score);
      if (kScore == QB_SQRT_SOFTPLUS) score = sqrt_softplus(score);
      if (jitter) score = jittered(score, seed, e);
      if (scores) store(scores + e, score);
      const Floats sum = score + load<Floats>(bias + e);
      store(biased + e, sum);
      peak = max(peak, min(sum, splat(INFINITY)));  // `min` turns NaN into +inf
    }
    return largest(peak) < INFINITY;
  }

  const QbRouteArgs& args_;
  Buffer<float> bias_, exponentials_;
};
