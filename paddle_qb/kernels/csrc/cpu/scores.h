// Reads a token's input: widened, scored, jittered and biased.

#define QB_INLINE __attribute__((always_inline))
#define QB_LANEWISE inline QB_INLINE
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

  // Calls `visit(first expert, vector)` for each vector, with `filler` past the last expert.
  template <class Visit>
  QB_LANEWISE void each_vector(float filler, Visit visit) const {
    const int whole = experts & -kWidth;
    if (dtype == QB_FLOAT32) {  // The usual dtype gets a loop with no branch on it.
      for (int e = 0; e < whole; e += kWidth) visit(e, load<Floats>(start + e * sizeof(float)));
    } else {
      for (int e = 0; e < whole; e += kWidth) visit(e, widen(start + e * sizeof(uint16_t)));
    }
    if (whole == experts) return;
    char tail[sizeof(Floats)] = {};
    memcpy(tail, start + whole * dtype_bytes(dtype), (experts - whole) * dtype_bytes(dtype));
    visit(whole, lanes() < experts - whole ? widen(tail) : splat(filler));
  }

  QB_LANEWISE Floats widen(const void* from) const {
    if (dtype == QB_FLOAT32) return load<Floats>(from);
    if (dtype == QB_FLOAT16) return from_float16(load<Shorts>(from));
    return Floats(Words(extend(load<Shorts>(from))) << 16);
  }

  const char* start;
  int dtype, experts;
};

// In stages, like TopK. Each writes whole vectors of a row's `values`.
class ScoreReader {
 public:
  explicit ScoreReader(const QbRouteArgs& args)
      : args_(args), length_(round_up(args.experts, kWidth)), bias_(length_, -INFINITY) {
    for (int e = 0; e < args.experts; ++e) bias_[e] = args.bias ? args.bias[e] : 0;
  }

  InputRow row(int64_t token) const { return {args_.scores, args_.dtype, args_.experts, token}; }

  // Softmax's first stage. It leaves the logits in `values`.
  float find_peak(int64_t token, float* values) const {
    Floats peaks = splat(-INFINITY);
    row(token).each_vector(-INFINITY, [&](int e, Floats logits) QB_INLINE {
      store(values + e, logits);
      peaks = max(peaks, logits);
    });
    return largest(peaks);
  }

  // Softmax's second stage. It turns those logits into exponentials.
  float sum_exponentials(float peak, float* values) const {
    constexpr int kVectors = kPartialSums / kWidth;
    const int length = length_;
    Floats sums[kVectors] = {};
    for (int e = 0; e < length; e += kPartialSums) {
      for (int i = 0; i < kVectors && e + i * kWidth < length; ++i) {
        const Floats exponentials = exp_of_negative(load<Floats>(values + e + i * kWidth) - peak);
        store(values + e + i * kWidth, exponentials);
        sums[i] += exponentials;
      }
    }
    for (int half = kVectors / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sum_by_halves(sums[0]);
  }

  // Writes the biased scores, with -inf past the last expert, and `scores` unless that is null.
  // Choosing on softmax needs the exponentials in `values`, and their `total`. If a biased score is
  // NaN or +inf, all become -inf, which leaves the row no expert to choose.
  void read(int64_t token, float total, float* scores, float* values) const {
    switch (selection_score(args_)) {
      case QB_SIGMOID:
        return read_as<QB_SIGMOID>(token, total, scores, values);
      case QB_SOFTMAX:
        return read_as<QB_SOFTMAX>(token, total, scores, values);
      case QB_SQRT_SOFTPLUS:
        return read_as<QB_SQRT_SOFTPLUS>(token, total, scores, values);
      default:
        return read_as<QB_IDENTITY>(token, total, scores, values);
    }
  }

 private:
  template <QbScore kScore>
  QB_LANEWISE void read_as(int64_t token, float total, float* scores, float* values) const {
    const float* bias = bias_.get();
    const bool jitter = args_.jitter_step;
    const uint32_t seed = jitter ? jitter_seed(*args_.jitter_step, token) : 0;
    const int length = length_;
    if (kScore == QB_SIGMOID || kScore == QB_SQRT_SOFTPLUS) {
      // In one loop, the chain of operations would be too long for the processor to overlap many.
      row(token).each_vector(
          0, [&](int e, Floats z) QB_INLINE { store(values + e, exp_of_minus_abs(z)); });
    }
    Floats peak = {};
    const auto add_bias = [&](int e, Floats score) QB_INLINE {
      if (kScore == QB_SIGMOID) score = sigmoid(score, load<Floats>(values + e));
      if (kScore == QB_SQRT_SOFTPLUS) score = sqrt_softplus(score, load<Floats>(values + e));
      if (jitter) score = jittered(score, seed, e);
      if (scores) store(scores + e, score);
      const Floats sum = score + load<Floats>(bias + e);
      store(values + e, sum);
      peak = max(peak, min(sum, splat(INFINITY)));  // `min` turns NaN into +inf
    };
    if (kScore == QB_SOFTMAX) {
      const float reciprocal = 1 / total;
      for (int e = 0; e < length; e += kWidth) add_bias(e, load<Floats>(values + e) * reciprocal);
    } else {
      row(token).each_vector(0, add_bias);
    }
    if (any_at_least(peak, splat(INFINITY))) std::fill_n(values, length, -INFINITY);
  }

  const QbRouteArgs& args_;
  const int length_;
  Buffer<float> bias_;
};
