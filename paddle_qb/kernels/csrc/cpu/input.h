// One token's row of the input.

QB_LANEWISE Floats widen(Shorts bits, int dtype) {
  return dtype == QB_FLOAT16 ? from_float16(bits) : Floats(Words(extend(bits)) << 16);
}

struct InputRow {
  InputRow(const void* input, int dtype, int experts, int64_t token)
      : start(static_cast<const char*>(input) + token * experts * dtype_bytes(dtype)),
        dtype(dtype),
        experts(experts) {}

  // Whole vectors of float32: the input itself, or a copy in `spare` that is padded with `filler`.
  QB_LANEWISE const float* floats(float* spare, float filler) const {
    if (dtype == QB_FLOAT32 && experts % kWidth == 0) return reinterpret_cast<const float*>(start);
    copy(spare, filler);
    return spare;
  }

  // Those experts, into the second cache.
  QB_LANEWISE void prefetch(int first, int count) const {
    const int bytes = dtype_bytes(dtype);
    for (int e = 0; e < count; e += kCacheLine / sizeof(float)) {
      __builtin_prefetch(start + (first + e) * bytes, 0, 2);
    }
  }

  const char* start;
  int dtype, experts;

 private:
  void copy(float* to, float filler) const {
    const InputRow row = *this;  // The compiler knows that no store can change a copy.
    const int whole = experts & -kWidth, bytes = dtype_bytes(dtype);
    for (int e = 0; e < whole; e += kWidth) store(to + e, row.read(row.start + e * bytes));
    if (whole == experts) return;
    char tail[sizeof(Floats)] = {};
    memcpy(tail, start + whole * bytes, (experts - whole) * bytes);
    store(to + whole, lanes() < experts - whole ? read(tail) : splat(filler));
  }

  QB_LANEWISE Floats read(const void* from) const {
    return dtype == QB_FLOAT32 ? load<Floats>(from) : widen(load<Shorts>(from), dtype);
  }
};

// The input's values at `offsets` from `start`.
QB_LANEWISE Floats gather_input(const void* start, int dtype, const Ints& offsets) {
  if (dtype == QB_FLOAT32) return gather<Floats>(static_cast<const float*>(start), offsets);
  return widen(gather<Shorts>(static_cast<const uint16_t*>(start), offsets), dtype);
}
