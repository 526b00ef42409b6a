// The end of a step on the CPU: one thread takes the layers in turn. Memory sets its pace.
#include <array>

#include "../update_stages.h"
#include "ieee.h"

namespace qb {
namespace {

class OneThread {
 public:
  template <class Work>
  void each(int n, Work work) {
    for (int i = 0; i < n; ++i) work(i);
  }

  template <class T, class Value, class Combine>
  T reduce(int n, T neutral, Value value, Combine combine) {
    std::array<T, QB_MAX_EXPERTS / 2> partial;
    int half = padded_to_power_of_two(n) / 2;
    if (half == 0) return value(0);
    for (int i = 0; i < half; ++i) {
      partial[i] = combine(value(i), i + half < n ? value(i + half) : neutral);
    }
    while (half /= 2) {
      for (int i = 0; i < half; ++i) partial[i] = combine(partial[i], partial[i + half]);
    }
    return partial[0];
  }
};

template <class Stage>
int32_t run(const QbUpdateArgs& args) {
  if (const Error error = validate(args)) return error;
  const IeeeArithmetic arithmetic;
  OneThread team;
  for (int index = 0; index < args.num_layers; ++index) {
    // Copies, which the compiler knows that no store to a tensor can change.
    Stage::run(team, QbUpdateArgs(args), QbLayer(args.layers[index]), index);
  }
  return kOk;
}

}  // namespace
}  // namespace qb

int32_t qb_round_one(const QbUpdateArgs* args) { return qb::run<qb::RoundOne>(*args); }
int32_t qb_round_two(const QbUpdateArgs* args) { return qb::run<qb::RoundTwo>(*args); }
int32_t qb_finish(const QbUpdateArgs* args) { return qb::run<qb::Finish>(*args); }
