// Vectors of kWidth lanes. Like every header that follows it, this one is included inside an
// instruction set's own namespace.

#define QB_INLINE __attribute__((always_inline))
#define QB_LANEWISE inline QB_INLINE
// Inlined into one long function, the stages' loops would run short of registers.
#define QB_STAGE __attribute__((noinline))

typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef int32_t Ints __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Words __attribute__((vector_size(4 * kWidth)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kWidth)));
typedef int8_t SignedBytes __attribute__((vector_size(4 * kWidth)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kWidth)));
constexpr int kByteLanes = sizeof(Bytes);

template <typename Vector>
Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

Floats splat(float value) { return value - Floats{}; }
Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }
Bytes larger(Bytes a, Bytes b) { return a > b ? a : b; }

Words bits_of(Floats values) { return Words(values); }
Floats float_of(Words bits) { return Floats(bits); }
using qb::bits_of;
using qb::float_of;

Ints lanes() {
  static constexpr int32_t kLanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kLanes);
}

Bytes byte_lanes() {
  Bytes lanes = {};
  for (int lane = 0; lane < kByteLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

template <typename Vector, typename Value, int... kLane>
QB_LANEWISE Vector gather(const Value* from, const Ints& offsets,
                          std::integer_sequence<int, kLane...>) {
  return Vector{from[uint32_t(offsets[kLane])]...};
}

// Lane by lane, as gather instructions are slower on many processors.
template <typename Vector, typename Value>
QB_LANEWISE Vector gather(const Value* from, const Ints& offsets) {
  return gather<Vector>(from, offsets, std::make_integer_sequence<int, kWidth>());
}

constexpr int round_up(int value, int step) { return (value + step - 1) & -step; }
