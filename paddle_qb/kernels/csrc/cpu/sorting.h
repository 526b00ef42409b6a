// Puts columns in order, in each lane by itself, with no branch on their values. A NaN spoils its
// own lane only. Where -0 and +0 meet, both may come out with the same sign.

// As many columns as are sorted in registers.
constexpr int kBlock = 8;

QB_LANEWISE void order(Floats& high, Floats& low) {
  const Floats larger = max(high, low);
  low = min(high, low);
  high = larger;
}

// The shortest sorting network for eight.
QB_LANEWISE void sort_block(Floats* v) {
  order(v[0], v[2]), order(v[1], v[3]), order(v[4], v[6]), order(v[5], v[7]);
  order(v[0], v[4]), order(v[1], v[5]), order(v[2], v[6]), order(v[3], v[7]);
  order(v[0], v[1]), order(v[2], v[3]), order(v[4], v[5]), order(v[6], v[7]);
  order(v[2], v[4]), order(v[3], v[5]);
  order(v[1], v[4]), order(v[3], v[6]);
  order(v[1], v[2]), order(v[3], v[4]), order(v[5], v[6]);
}

// For a block that falls and then rises, or the reverse.
QB_LANEWISE void sort_bitonic_block(Floats* v) {
  order(v[0], v[4]), order(v[1], v[5]), order(v[2], v[6]), order(v[3], v[7]);
  order(v[0], v[2]), order(v[1], v[3]), order(v[4], v[6]), order(v[5], v[7]);
  order(v[0], v[1]), order(v[2], v[3]), order(v[4], v[5]), order(v[6], v[7]);
}

QB_LANEWISE void copy_block(const Floats* from, Floats* to) {
  for (int i = 0; i < kBlock; ++i) to[i] = from[i];
}

// Leaves the largest values in columns 0 to `last`, in falling order, and spoils the others.
// `count` is a multiple of kBlock, and greater than `last`.
void sort_largest(Floats* columns, int count, int last) {
  const int kept = round_up(last, kBlock);
  Floats best_dropped = splat(-INFINITY);
  for (int first = 0; first < count; first += kBlock) {
    Floats sinking[kBlock];
    copy_block(columns + first, sinking);
    sort_block(sinking);
    // Each sorted block takes the better half, and passes the other on.
    for (int above = 0; above < std::min(first, kept); above += kBlock) {
      Floats staying[kBlock];
      copy_block(columns + above, staying);
      for (int i = 0; i < kBlock; ++i) order(staying[i], sinking[kBlock - 1 - i]);
      sort_bitonic_block(staying);
      copy_block(staying, columns + above);
      if (above + kBlock < kept || first < kept) sort_bitonic_block(sinking);
    }
    if (first < kept) {
      copy_block(sinking, columns + first);
    } else {
      for (int i = 0; i < kBlock; ++i) best_dropped = max(best_dropped, sinking[i]);
    }
  }
  if (kept < count) columns[kept] = best_dropped;
}

// Calls `visit(i, how many columns exceed column i)` for each. `count` is a multiple of four.
template <class Visit>
QB_LANEWISE void each_rank(const Floats* columns, int count, Visit visit) {
  for (int first = 0; first < count; first += 4) {
    Ints ranks[4] = {};
    for (int other = 0; other < count; ++other) {
      for (int i = 0; i < 4; ++i) {
        ranks[i] = count_greater(ranks[i], columns[other], columns[first + i]);
      }
    }
    for (int i = 0; i < 4; ++i) visit(first + i, ranks[i]);
  }
}
