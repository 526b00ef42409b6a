// A warp finds the strongest groups of one row, and strikes out the experts of the others.
#pragma once
#include "chunk.cuh"
#include "tournament.cuh"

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

// From here on, a group is allowed if the tournament has taken its strength away.

QB_DEVICE void write_gaps(const Chunk& chunk, int row, const Key* strengths, float last) {
#pragma unroll 1
  for (int group = lane(); group < chunk.groups; group += kLanes) {
    const Key strength = strengths[group];
    chunk.gaps[row * chunk.groups + group] =
        strength == kAbsent ? kAllowed : group_gap(last, value_of(strength));
  }
}

QB_DEVICE void strike_out(const Chunk& chunk, Key* keys, const Key* strengths) {
  __syncwarp();  // other lanes took the strengths away
#pragma unroll 1
  for (int expert = lane(); expert < chunk.experts; expert += kLanes) {
    if (strengths[expert / chunk.group_size] != kAbsent) keys[expert] = kAbsent;
  }
}

template <int kDepth>
QB_DEVICE void exclude_weak_groups(const Chunk& chunk, int row, Key* keys, Key* strengths) {
  measure_strengths(chunk, keys, strengths);
  Tournament<kDepth> groups(strengths, chunk.groups);
  Key last = kAbsent;
#pragma unroll 1
  for (int rank = 0; rank < chunk.top_groups; ++rank) last = groups.pop().key;
  if (chunk.gaps) write_gaps(chunk, row, strengths, value_of(last));
  strike_out(chunk, keys, strengths);
}

}  // namespace qb
