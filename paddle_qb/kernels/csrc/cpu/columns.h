// A batch of kWidth tokens, seen as rows or as columns. A column has a lane for each token, so work
// on columns never crosses lanes.

// A row of floats for each token, with at least a vector of -inf past the last expert. A row that
// is not written holds anything, and so does its lane of any column.
class Rows {
 public:
  explicit Rows(int experts, bool is_needed = true)
      : stride_(round_up(experts, kByteLanes) + kWidth), values_(is_needed ? kWidth * stride_ : 0) {
    for (int e = experts & -kWidth; is_needed && e < stride_; e += kWidth) {
      for (int lane = 0; lane < kWidth; ++lane) {
        store(&values_[lane * stride_ + e], splat(-INFINITY));
      }
    }
  }

  // Null if the rows are not needed.
  float* operator[](int lane) const { return values_.get() ? &values_[lane * stride_] : nullptr; }
  int stride() const { return stride_; }

 private:
  const int stride_;
  Buffer<float> values_;
};

// In each quad, lane i of vector j becomes lane j of vector i. `to` may be `from`.
QB_LANEWISE void transpose_quads(const Floats* from, Floats* to) {
  const Floats a = evens(from[0], from[1]), b = odds(from[0], from[1]);
  const Floats c = evens(from[2], from[3]), d = odds(from[2], from[3]);
  to[0] = evens(a, c), to[1] = evens(b, d), to[2] = odds(a, c), to[3] = odds(b, d);
}

// Four columns of kWidth rows, which lie `stride` words apart.
QB_LANEWISE void read_four_columns(const void* rows, size_t stride, Floats* columns) {
  const float* words = static_cast<const float*>(rows);
  Floats quads[4];
  for (int i = 0; i < 4; ++i) quads[i] = load_quads(words + i * stride, 4 * stride);
  transpose_quads(quads, columns);
}

// Deals each row's first `length` values out to `piles`, a multiple of kWidth, and makes a column
// of each pile by joining its values, in order, to `start`.
template <Floats (*kJoin)(Floats, Floats)>
QB_LANEWISE void join_piles(const Rows& rows, int length, int piles, float start, Floats* columns) {
  const float* values = rows[0];
  const size_t stride = rows.stride();
  for (int pile = 0; pile < piles; pile += kWidth) {
    Floats joined[kWidth];
    for (Floats& each : joined) each = splat(start);
    for (int e = pile; e < length; e += piles) {
      for (int lane = 0; lane < kWidth; ++lane) {
        joined[lane] = kJoin(joined[lane], load<Floats>(values + lane * stride + e));
      }
    }
    for (int i = 0; i < kWidth; i += 4) {
      read_four_columns(reinterpret_cast<float*>(joined) + i, kWidth, columns + pile + i);
    }
  }
}

// Joins the upper half of the columns to the lower, in place, until one is left.
template <Floats (*kJoin)(Floats, Floats)>
QB_LANEWISE Floats join_by_halves(Floats* columns, int count) {
  for (int half = count / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) columns[i] = kJoin(columns[i], columns[i + half]);
  }
  return columns[0];
}

// `length` columns from `count` rows that lie one after another. The other lanes are zero.
QB_LANEWISE void read_rows(const void* rows, int length, int count, Floats* columns) {
  const float* words = static_cast<const float*>(rows);
  if (count < kWidth || length < 4) {
    for (int j = 0; j < length; ++j) columns[j] = Floats{};
    for (int lane = 0; lane < count; ++lane) {
      for (int j = 0; j < length; ++j) columns[j][lane] = load<float>(words++);
    }
    return;
  }
  for (int next = 0; next < length; next += 4) {
    const int first = std::min(next, length - 4);  // The last four may overlap those before.
    read_four_columns(words + first, length, columns + first);
  }
}

// The reverse of read_rows.
template <typename Column>
QB_LANEWISE void write_rows(const Column* columns, int length, int count, void* rows) {
  float* words = static_cast<float*>(rows);
  if (count < kWidth || length < 4) {
    for (int lane = 0; lane < count; ++lane) {
      for (int j = 0; j < length; ++j) store(words++, columns[j][lane]);
    }
    return;
  }
  for (int next = 0; next < length; next += 4) {
    const int first = std::min(next, length - 4);
    Floats quads[4];
    for (int i = 0; i < 4; ++i) quads[i] = Floats(columns[first + i]);
    transpose_quads(quads, quads);
    for (int i = 0; i < 4; ++i) store_quads(words + i * length + first, 4 * length, quads[i]);
  }
}
