// Counts the bins of passed-over experts, a vector of bytes at a time.
//
// Nearly all lie in a window of 16 bins below the highest, and counting a whole vector into such a
// window takes fewer steps than an increment for each byte. The rows that reach below it go on to
// the next window.

constexpr int kWindow = 16;
// In place of a bin, it is not counted. It lies just below them all, so that its distance from any
// window fits a signed byte.
constexpr uint8_t kCounted = kMarginSide - 1;
static_assert(kTileTokens <= UINT8_MAX, "a byte holds a tile's count");

// A vector of bins from each of `count` tokens.
struct BinRows {
  const uint8_t* first;
  ptrdiff_t stride;
  int count;
};

// Counts the window that starts at `low`. A lane with a bin above the window, as those past the
// last expert have, gets wrong counts. It writes the rows that reach below the window to `rest`,
// which may be `rows` itself, and returns them and their `highest` bins.
QB_LANEWISE BinRows count_window(BinRows rows, uint8_t low, Bytes* counts, uint8_t* rest,
                                 Bytes& highest) {
  constexpr int kMostInNibble = 15;
  uint8_t* end = rest;
  highest = Bytes{};
  for (int i = 0; i < kWindow; ++i) counts[i] = Bytes{};
  for (; rows.count > 0; rows.count -= kMostInNibble) {
    Bytes pairs[kWindow / 2] = {};
    for (int left = std::min(rows.count, kMostInNibble); left > 0; --left) {
      const Bytes bins = load<Bytes>(rows.first), places = bins - low;
      rows.first += rows.stride;
      for (int i = 0; i < kWindow / 2; ++i) pairs[i] += one_in_nibble(places, i);
      const Bytes below = SignedBytes(places) < 0 ? bins : kCounted;
      highest = larger(highest, below);
      store(end, below);
      end += any_top_bit(below) * kByteLanes;
    }
    for (int i = 0; i < kWindow / 2; ++i) {
      counts[2 * i] += pairs[i] & 15;
      counts[2 * i + 1] += pairs[i] >> 4;
    }
  }
  return {rest, kByteLanes, int(end - rest) / kByteLanes};
}

QB_LANEWISE void add_window(const Bytes* counts, int experts, int32_t* counters) {
  constexpr int kFirstByte = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 3 : 0;
  uint32_t words[kWidth][kWindow];  // Each holds four experts' counts of one bin.
  write_rows(counts, kWindow, kWidth, words);
  for (int e = 0; e < experts; ++e, counters += kMarginBins) {
    for (int i = 0; i < kWindow; i += kWidth) {
      const Words its = load<Words>(&words[e / 4][i]) >> ((e % 4 ^ kFirstByte) * 8) & 0xff;
      store(counters + i, load<Words>(counters + i) + its);
    }
  }
}

// Adds the first `experts` lanes to their rows of `histogram`. No bin is above its lane's
// `highest`.
QB_STAGE void count_bins(BinRows rows, int experts, Bytes highest, int32_t* histogram) {
  constexpr int kFewestForWindow = 6;  // Fewer rows do not repay adding a whole window.
  alignas(kCacheLine) uint8_t rest[kTileTokens * kByteLanes];
  while (rows.count >= kFewestForWindow) {
    uint8_t top = kMarginSide + kWindow - 1;
    const Bytes real = byte_lanes() < uint8_t(experts) ? highest : Bytes{};
    for (int e = 0; e < kByteLanes; ++e) top = std::max<uint8_t>(top, real[e]);
    const uint8_t low = top - (kWindow - 1);
    Bytes counts[kWindow];
    rows = count_window(rows, low, counts, rest, highest);
    add_window(counts, experts, histogram + low);
  }
  for (int e = 0; rows.count > 0 && e < experts; ++e, histogram += kMarginBins) {
    for (int row = 0; row < rows.count; ++row) {
      const uint8_t bin = rows.first[row * rows.stride + e];
      if (bin != kCounted) ++histogram[bin];
    }
  }
}
