// Reads a token's scores: widened, jittered and biased.

Floats jittered(Floats scores, uint32_t seed, int first_expert) {
  Words x = seed + Words(lanes() + first_expert) * kJitterStride;
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  const Ints noise = Ints((x ^ (x >> 16)) >> kNoiseShift);
  return scores * (1.0f + to_floats(noise - kNoiseMiddle) * 0x1p-23f);
}

class ScoreReader {
 public:
  explicit ScoreReader(const QbRouteArgs& args)
      : args_(args), bias_(round_up(args.experts, kWidth), -INFINITY) {
    std::copy_n(args.bias, args.experts, bias_.get());
  }

  size_t row_bytes() const { return size_t(args_.experts) * (args_.dtype == QB_FLOAT32 ? 4 : 2); }
  const char* row(int64_t token) const {
    return static_cast<const char*>(args_.scores) + token * row_bytes();
  }

  // Fills whole vectors of `biased`, with -inf past the last expert, and of `scores` unless that is
  // null. False if a biased score is NaN or +inf.
  bool read(int64_t token, float* scores, float* biased) const {
    if (args_.dtype == QB_FLOAT32) return read_as<QB_FLOAT32>(token, scores, biased);
    if (args_.dtype == QB_FLOAT16) return read_as<QB_FLOAT16>(token, scores, biased);
    return read_as<QB_BFLOAT16>(token, scores, biased);
  }

 private:
  template <QbDtype kDtype>
  static Floats widen(const void* from) {
    if (kDtype == QB_FLOAT32) return load<Floats>(from);
    if (kDtype == QB_FLOAT16) return from_float16(load<Shorts>(from));
    return Floats(Words(extend(load<Shorts>(from))) << 16);
  }

  template <QbDtype kDtype>
  bool read_as(int64_t token, float* scores, float* biased) const {
    constexpr size_t kBytes = kDtype == QB_FLOAT32 ? 4 : 2;
    const int experts = args_.experts;
    const char* from = row(token);
    const float* bias = bias_.get();
    const bool jitter = args_.jitter_step;
    const uint32_t seed = jitter ? jitter_seed(*args_.jitter_step, token) : 0;
    Floats peak = {};
    for (int e = 0; e < experts; e += kWidth) {
      Floats score;
      if (e + kWidth <= experts) {
        score = widen<kDtype>(from + e * kBytes);
      } else {
        char tail[sizeof(Floats)] = {};
        memcpy(tail, from + e * kBytes, (experts - e) * kBytes);
        score = widen<kDtype>(tail);
      }
      if (jitter) score = jittered(score, seed, e);
      if (scores) store(scores + e, score);
      const Floats sum = score + load<Floats>(bias + e);
      store(biased + e, sum);
      peak = max(peak, min(sum, splat(INFINITY)));  // `min` turns NaN into +inf
    }
    return largest(peak) < INFINITY;
  }

  const QbRouteArgs& args_;
  Buffer<float> bias_;
};
