// The weights of a batch's chosen experts.

// `experts` are -1 where there is none, and that logit is -inf.
void fetch_logits(const QbRouteArgs& args, const Batch& batch, const Ints* experts,
                  Floats* logits) {
  const int top_k = args.top_k, dtype = args.dtype;
  const char* rows = InputRow(args.scores, dtype, args.experts, batch.first).start;
  Ints offsets[QB_MAX_TOP_K];
  for (int j = 0; j < top_k; ++j) {
    offsets[j] = experts[j] < 0 ? 0 : lanes() * args.experts + experts[j];
  }
  for (int j = 0; j < top_k; ++j) {
    logits[j] = experts[j] < 0 ? splat(-INFINITY) : gather_input(rows, dtype, offsets[j]);
  }
}

void prefetch_to_write(const void* start, int words) {
  for (size_t byte = 0; byte < words * sizeof(float); byte += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + byte, 1);
  }
}

// Writes `weights` and `saved`. `softmaxes` matter only if weighs_whole_row.
QB_STAGE void weigh(const QbRouteArgs& args, const Batch& batch, const Ints* chosen,
                    const Softmaxes& softmaxes) {
  const int top_k = args.top_k, score = args.score;
  float* weights = args.weights + batch.first * top_k;
  void* saved_rows = args.saved ? saved_row(args.saved, top_k, batch.first).softmax : nullptr;
  prefetch_to_write(weights, batch.count * top_k);
  if (saved_rows) prefetch_to_write(saved_rows, batch.count * SavedColumns::length(top_k));

  Ints experts[QB_MAX_TOP_K];
  Floats logits[QB_MAX_TOP_K], values[QB_MAX_TOP_K];
  for (int j = 0; j < top_k; ++j) experts[j] = batch.is_routed ? chosen[j] : -1;
  fetch_logits(args, batch, experts, logits);

  Floats top = {}, divisor = splat(1.0f);
  if (args.renormalize) {
    top = splat(-FLT_MAX);
    for (int j = 0; j < top_k; ++j) top = max(logits[j], top);
  } else if (score == QB_SOFTMAX) {
    top = softmaxes.peaks, divisor = softmaxes.sums;
  }
  SavedColumns saved;
  Floats sum = {};
  for (int j = 0; j < top_k; ++j) {
    const Scored scored = score_and_slope(score, clear_of_underflow(score, logits[j], top));
    sum += values[j] = experts[j] < 0 ? Floats{} : scored.value;
    saved.slopes(j) = scored.slope;
  }
  if (args.renormalize) divisor = sum == 0.0f ? divisor : sum;
  for (int j = 0; j < top_k; ++j) {
    const Floats share = experts[j] < 0 ? Floats{} : values[j] / divisor;
    values[j] = share * args.scale;
    saved.experts(j) = Floats(experts[j]);
    saved.slopes(j) = saved.slopes(j) / divisor * args.scale;
    saved.shares(j) = args.renormalize ? share : Floats{};
  }

  write_rows(values, top_k, batch.count, weights);
  if (!saved_rows) return;
  saved.peaks() = softmaxes.peaks, saved.sums() = softmaxes.sums;
  write_rows(saved.words, SavedColumns::length(top_k), batch.count, saved_rows);
}
