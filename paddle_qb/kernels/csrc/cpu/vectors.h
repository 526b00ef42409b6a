// Vectors of kWidth lanes. Like every header that follows it, this one is included inside an
// instruction set's own namespace.

typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef int32_t Ints __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Words __attribute__((vector_size(4 * kWidth)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kWidth)));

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
Ints splat(int32_t value) { return value - Ints{}; }
Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

Words bits_of(Floats values) { return Words(values); }
Floats float_of(Words bits) { return Floats(bits); }
using qb::bits_of;
using qb::float_of;

Ints lanes() {
  static constexpr int32_t kLanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kLanes);
}

constexpr int round_up(int value, int step) { return (value + step - 1) & -step; }
