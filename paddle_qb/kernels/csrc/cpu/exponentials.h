// The exponentials of a whole row.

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
