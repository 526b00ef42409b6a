// The exponentials of a whole row.

// exp_of_negative, a step at a time for several vectors. One vector's steps form so long a chain
// that the processor would not see far enough ahead to overlap it with the next.
template <int kCount>
QB_LANEWISE void exp_of_negatives(Floats (&x)[kCount]) {
  Floats rounded[kCount], r[kCount], series[kCount];
  for (int i = 0; i < kCount; ++i) rounded[i] = x[i] * kLog2E + kRounder;
  for (int i = 0; i < kCount; ++i) {
    const Floats n = rounded[i] - kRounder;
    r[i] = (x[i] - n * kLn2High) - n * kLn2Low;
  }
  for (int i = 0; i < kCount; ++i) series[i] = kExp4 + r[i] * kExp5;
  for (const float term : {kExp3, kExp2, 1.0f, 1.0f}) {
    for (int i = 0; i < kCount; ++i) series[i] = in_order(series[i]);
    for (int i = 0; i < kCount; ++i) series[i] = term + r[i] * series[i];
  }
  for (int i = 0; i < kCount; ++i) {
    const Floats power = float_of((bits_of(rounded[i]) << 23) + bits_of(1.0f));
    x[i] = x[i] < kLeastExponent ? Floats{} : series[i] * power;
  }
}

// Calls `take(e, exp(exponent(e)))` for each vector up to `length`. That leaves memory idle, so it
// also fetches the `upcoming` row.
template <class Exponent, class Take>
QB_LANEWISE void each_exponential(int length, const InputRow upcoming, Exponent exponent,
                                  Take take) {
  constexpr int kTogether = 4;
  int e = 0;
  for (; e + kTogether * kWidth <= length; e += kTogether * kWidth) {
    upcoming.prefetch(e, kTogether * kWidth);
    Floats x[kTogether];
    for (int i = 0; i < kTogether; ++i) x[i] = exponent(e + i * kWidth);
    exp_of_negatives(x);
    for (int i = 0; i < kTogether; ++i) take(e + i * kWidth, x[i]);
  }
  for (; e < length; e += kWidth) take(e, exp_of_negative(exponent(e)));
}
