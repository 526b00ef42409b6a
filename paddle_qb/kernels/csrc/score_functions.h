// The score functions of qb.h, written once for vectors and for a GPU's single values.
//
// It is included inside a namespace that has the types Floats and Words, `splat`, `square_root`,
// `in_order`, `bits_of` and `float_of` for them, and a macro QB_LANEWISE to declare a function
// with.

// In place, a step at a time for several values. One value's steps form so long a chain that a CPU
// would not see far enough ahead to overlap it with the next.
template <int kCount>
QB_LANEWISE void exp_of_negatives(Floats (&x)[kCount]) {
  // The sum's low bits hold n, and shifting them drops all the others.
  Floats rounded[kCount], r[kCount], series[kCount];
  for (int i = 0; i < kCount; ++i) rounded[i] = x[i] * kLog2E + kRounder;
  for (int i = 0; i < kCount; ++i) {
    const Floats n = rounded[i] - kRounder;
    r[i] = (x[i] - n * kLn2High) - n * kLn2Low;
  }
  for (int i = 0; i < kCount; ++i) series[i] = kExp4 + r[i] * kExp5;
  const float terms[] = {kExp3, kExp2, 1.0f, 1.0f};
  for (const float term : terms) {
    for (int i = 0; kCount > 1 && i < kCount; ++i) series[i] = in_order(series[i]);
    for (int i = 0; i < kCount; ++i) series[i] = term + r[i] * series[i];
  }
  for (int i = 0; i < kCount; ++i) {
    const Floats power = float_of((bits_of(rounded[i]) << 23) + bits_of(1.0f));
    x[i] = x[i] < kLeastExponent ? Floats{} : series[i] * power;
  }
}

QB_LANEWISE Floats exp_of_negative(Floats x) {
  Floats one[] = {x};
  exp_of_negatives(one);
  return one[0];
}

QB_LANEWISE Floats minus_abs(Floats z) { return float_of(bits_of(z) | 0x80000000u); }
QB_LANEWISE Floats exp_of_minus_abs(Floats z) { return exp_of_negative(minus_abs(z)); }

// In these two, `e` is exp_of_minus_abs(z).
QB_LANEWISE Floats sigmoid(Floats z, Floats e) {
  const Floats r = 1.0f / (1.0f + e);
  return z < 0.0f ? e * r : r;
}

QB_LANEWISE Floats sqrt_softplus(Floats z, Floats e) {
  const Floats u = e / (2.0f + e), v = u * u;
  const Floats log_of_one_plus_e = u * (2.0f + v * (kLog1 + v * (kLog2 + v * (kLog3 + v * kLog4))));
  return square_root((z < 0.0f ? Floats{} : z) + log_of_one_plus_e);
}

QB_LANEWISE Floats sigmoid(Floats z) { return sigmoid(z, exp_of_minus_abs(z)); }
QB_LANEWISE Floats sqrt_softplus(Floats z) { return sqrt_softplus(z, exp_of_minus_abs(z)); }

// Logits whose scores are in the same ratios as those of `z`, of which `top` is the largest.
QB_LANEWISE Floats clear_of_underflow(int score, Floats z, Floats top) {
  if (score == QB_IDENTITY) return z;
  if (score == QB_SOFTMAX) return z - top;
  return top < kExponentialBelow ? (z - top) + kExponentialBelow : z;
}

struct Scored {
  Floats value, slope;
};

// For softmax, the exponential alone.
QB_LANEWISE Scored score_and_slope(int score, Floats z) {
  if (score == QB_IDENTITY) return {z, splat(1.0f)};
  if (score == QB_SOFTMAX) {
    const Floats e = exp_of_negative(z);
    return {e, e};
  }
  const Floats e = exp_of_minus_abs(z);
  if (score == QB_SIGMOID) {
    const Floats r = 1.0f / (1.0f + e);
    return {sigmoid(z, e), e * r * r};
  }
  const Floats root = sqrt_softplus(z, e);
  return {root, root == 0.0f ? Floats{} : sigmoid(z, e) / (root + root)};
}
