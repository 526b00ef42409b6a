// The score functions of qb.h, written once for vectors and for a GPU's single values.
//
// It is included inside a namespace that has the types Floats and Words, `splat`, `square_root`,
// `bits_of` and `float_of` for them, and a macro QB_LANEWISE to declare a function with.

QB_LANEWISE Floats exp_of_negative(Floats x) {
  // The sum's low bits hold n, and shifting them drops all the others.
  const Floats rounded = x * kLog2E + kRounder, n = rounded - kRounder;
  const Floats r = (x - n * kLn2High) - n * kLn2Low;
  const Floats series = 1.0f + r * (1.0f + r * (kExp2 + r * (kExp3 + r * (kExp4 + r * kExp5))));
  const Floats power = float_of((bits_of(rounded) << 23) + bits_of(1.0f));
  return x < kLeastExponent ? Floats{} : series * power;
}

QB_LANEWISE Floats exp_of_minus_abs(Floats z) {
  return exp_of_negative(float_of(bits_of(z) | 0x80000000u));
}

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
