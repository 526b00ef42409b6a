// The gradient of the logits, a batch at a time.

// factor * exp(z - peak) for the whole row.
QB_LANEWISE void write_softmax(const QbBackwardArgs& args, int64_t token, float peak,
                               float factor) {
  const InputRow row(args.logits, args.dtype, args.experts, token);
  const InputRow upcoming(args.logits, args.dtype, args.experts, next_in_lane(token, args.tokens));
  float* gradient = args.logits_grad + token * args.experts;
  float spare[QB_MAX_EXPERTS];
  const float* logits = row.floats(spare, 0);
  float* to = args.experts % kWidth ? spare : gradient;  // It must take whole vectors.
  each_exponential(
      round_up(args.experts, kWidth), upcoming,
      [&](int e) QB_INLINE { return load<Floats>(logits + e) - peak; },
      [&](int e, Floats exponentials) QB_INLINE { store(to + e, exponentials * factor); });
  if (to == spare) std::copy_n(spare, args.experts, gradient);
}

QB_LANEWISE void backward_batch(const QbBackwardArgs& args, int64_t first, int count) {
  const int top_k = args.top_k, experts = args.experts;
  SavedColumns saved;
  Floats given[QB_MAX_TOP_K];
  read_rows(saved_row(args.saved, top_k, first).softmax, SavedColumns::length(top_k), count,
            saved.words);
  read_rows(args.weights_grad + first * top_k, top_k, count, given);

  Floats by_share = {}, by_slope = {};
  for (int j = 0; j < top_k; ++j) {
    const Ints is_named = Words(saved.experts(j)) < uint32_t(experts);
    by_share += is_named ? given[j] * saved.shares(j) : Floats{};
    by_slope += is_named ? given[j] * saved.slopes(j) : Floats{};
  }
  // A choice that names no expert adds -0 to the first, which changes not even the sign of a zero.
  Ints offsets[QB_MAX_TOP_K];
  Floats terms[QB_MAX_TOP_K];
  for (int j = 0; j < top_k; ++j) {
    const Ints is_named = Words(saved.experts(j)) < uint32_t(experts);
    offsets[j] = lanes() * experts + (is_named ? Ints(saved.experts(j)) : 0);
    terms[j] = is_named ? saved.slopes(j) * (given[j] - by_share) : splat(-0.0f);
  }

  float* rows = args.logits_grad + first * experts;
  if (args.logits) {
    const Floats factors = -by_slope / saved.sums();
    for (int lane = 0; lane < count; ++lane) {
      if (by_slope[lane] != 0) {
        write_softmax(args, first + lane, saved.peaks()[lane], factors[lane]);
      } else {  // A masked row has no slope, and its logits may be NaN.
        std::fill_n(rows + lane * experts, experts, 0.0f);
      }
    }
  } else {
    std::fill_n(rows, count * experts, 0.0f);
  }
  for (int j = 0; j < top_k; ++j) {
    for (int lane = 0; lane < count; ++lane) rows[offsets[j][lane]] += terms[j][lane];
  }
}

void backward_tiles(const QbBackwardArgs& shared, Tiles& tiles, const OutputPages& pages) {
  const QbBackwardArgs args = shared;  // The compiler knows that no store can change a copy.
  for (int64_t first = tiles.claim(); first < args.tokens; first = tiles.claim()) {
    const int64_t end = std::min(first + kTileTokens, args.tokens);
    pages.prepare(args.logits_grad + first * args.experts, args.logits_grad + end * args.experts);
    for (; first < end; first += kWidth) {
      backward_batch(args, first, std::min<int64_t>(kWidth, end - first));
    }
  }
}
