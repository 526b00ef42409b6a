// A warp finds the strongest groups of one row, and strikes out the experts of the others.
#pragma once
#include "row.cuh"

namespace qb {

struct BestTwo {
  QB_DEVICE void take(Key key) {
    second = max(second, min(best, key));
    best = max(best, key);
  }

  // A group of one has no second.
  QB_DEVICE Key sum() const {
    return second == kAbsent ? best : key_of(value_of(best) + value_of(second));
  }

  Key best = kAbsent, second = kAbsent;
};

// The lanes take `width` groups side by side. With few groups, every width-th lane shares in one.
QB_DEVICE void measure_strengths(const Chunk& chunk, const Key* keys, Key* strengths) {
  int shift = 0;
  while (1 << shift < min(chunk.groups, kLanes)) ++shift;
  const int width = 1 << shift;
  __syncwarp();  // other lanes wrote the keys
#pragma unroll 1
  for (int first = 0; first < chunk.groups; first += kLanes) {
    const int group = first + (lane() & (width - 1));
    const int size = group < chunk.groups ? chunk.group_size : 0;
    BestTwo two;
#pragma unroll 4
    for (int member = lane() >> shift; member < size; member += kLanes >> shift) {
      two.take(keys[group * size + member]);
    }
    for (int distance = width; distance < kLanes; distance *= 2) {
      const BestTwo other{from_partner(two.best, distance), from_partner(two.second, distance)};
      two.take(other.best);
      two.take(other.second);
    }
    strengths[first + lane()] = first + lane() < chunk.groups ? two.sum() : kAbsent;
  }
}

// The gap of an allowed group. It is below every distance, so it moves no bin.
constexpr float kAllowed = -1.0f;

// Once the weak groups are excluded.
QB_DEVICE float gap_of(const Chunk& chunk, const Row& row, int expert) {
  return float_of(row.groups[group_of(chunk, expert)]);
}

template <int kDepth>
QB_DEVICE void exclude_weak_groups(const Chunk& chunk, const Row& row) {
  measure_strengths(chunk, row.keys, row.groups);
  Tournament<kDepth> groups(row.groups, chunk.groups);
  Key last = kAbsent;
#pragma unroll 1
  for (int rank = 0; rank < chunk.top_groups; ++rank) last = groups.pop().key;
  // The tournament has taken away the strengths of the allowed groups, each in its own lane.
#pragma unroll 1
  for (int group = lane(); group < chunk.groups; group += kLanes) {
    const Key strength = row.groups[group];
    row.groups[group] =
        bits_of(strength == kAbsent ? kAllowed : group_gap(value_of(last), value_of(strength)));
  }
  __syncwarp();  // other lanes wrote the gaps
#pragma unroll 4
  for (int expert = lane(); expert < chunk.experts; expert += kLanes) {
    if (gap_of(chunk, row, expert) != kAllowed) row.keys[expert] = kAbsent;
  }
}

}  // namespace qb
