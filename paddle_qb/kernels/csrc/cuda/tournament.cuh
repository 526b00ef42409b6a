// A warp takes the largest of up to 4,096 values again and again, in a time that does not depend on
// the values.
#pragma once
#include "warp.cuh"

namespace qb {

// A float as an integer of the same order, which the warp can reduce in one instruction.
// -0 and +0 have the same key.
using Key = int32_t;
constexpr Key kAbsent = INT32_MIN;  // below the key of any float

QB_DEVICE Key key_of(float value) {
  const int32_t bits = bits_of(value);
  return bits < 0 ? INT32_MIN - bits : bits;
}

QB_DEVICE float value_of(Key key) { return float_of(key < 0 ? INT32_MIN - key : key); }

struct Winner {
  Key key;
  int index;
};

// The keys lie in shared memory in heats of 32, and each lane knows the leader of kDepth heats.
// After a win, only the winner's heat is run again.
template <int kDepth>
class Tournament {
 public:
  static constexpr int kCapacity = kDepth * kLanes * kLanes;

  // `keys` is filled up to padded(count) with kAbsent.
  QB_DEVICE Tournament(Key* keys, int count) : column_(keys + lane()) {
    __syncwarp();  // other lanes wrote these keys
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      const int first = (depth * kLanes + lane()) * kLanes;
      leaders_[depth] = first < count ? leader_of(keys + first) : kAbsent;
    }
    __syncwarp();  // and will overwrite them
  }

  QB_DEVICE Key peek() const {
    Key best = leaders_[0];
#pragma unroll
    for (int depth = 1; depth < kDepth; ++depth) best = max(best, leaders_[depth]);
    return warp_max(best);
  }

  // The largest key, ties going to the lower index. kAbsent takes its place.
  QB_DEVICE Winner pop() {
    const Key best = peek();
    const int heat = first_heat_led_by(best);
    Key key = column_[heat * kLanes];
    const int winner = lowest_lane(lanes_where(key == best));
    if (lane() == winner) column_[heat * kLanes] = key = kAbsent;

    const Key next_leader = warp_max(key);
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      if (depth * kLanes + lane() == heat) leaders_[depth] = next_leader;
    }
    return {best, heat * kLanes + winner};
  }

 private:
  // Neighbouring lanes start at different places in their heats, and so read different banks.
  static QB_DEVICE Key leader_of(const Key* heat) {
    constexpr int kQuads = kLanes / 4;
    Key leader = kAbsent;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int4 quad = reinterpret_cast<const int4*>(heat)[i ^ (lane() % kQuads)];
      leader = max(max(max(leader, quad.x), quad.y), max(quad.z, quad.w));
    }
    return leader;
  }

  QB_DEVICE int first_heat_led_by(Key key) const {
    int heat = 0;
#pragma unroll
    for (int depth = kDepth - 1; depth >= 0; --depth) {
      const unsigned lanes = lanes_where(leaders_[depth] == key);
      if (lanes || depth == kDepth - 1) heat = depth * kLanes + lowest_lane(lanes);
    }
    return heat;
  }

  Key* column_;  // this lane's key of each heat, which no other lane touches in pop()
  Key leaders_[kDepth];
};

}  // namespace qb
