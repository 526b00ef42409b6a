// One thread's share of a call: tiles of tokens, each routed and weighed a batch at a time.

// clang-format off
#include "../score_functions.h"
#include "columns.h"
#include "batch.h"
#include "input.h"
#include "exponentials.h"
#include "scores.h"
#include "sorting.h"
#include "top_k.h"
#include "groups.h"
#include "bin_counting.h"
#include "margin_histogram.h"
#include "k3_histogram.h"
#include "weights.h"
#include "backward.h"
// clang-format on

class Worker {
 public:
  Worker(const QbRouteArgs& args, Counters counters)
      : args_(args),
        counters_(counters),
        reader_(args),
        best_(args),
        scores_(args.experts, counters.control || (counters.histogram && args.method == QB_K3)),
        biased_(args.experts) {
    if (limits_groups(args)) groups_.emplace(args);
    if (counters.histogram && args.method == QB_MARGIN) margin_.emplace(args, counters.histogram);
    if (counters.histogram && args.method == QB_K3) k3_.emplace(args, counters.histogram);
    if (counters.control) control_bias_.emplace(control_bias(args), args.experts);
  }

  void run(Tiles& tiles) {
    for (int64_t first = tiles.claim(); first < args_.tokens; first = tiles.claim()) {
      masked_turn_ = -1;
      const int64_t end = std::min(first + kTileTokens, args_.tokens);
      for (; first < end; first += kWidth) route(Batch(args_, first));
      if (margin_) margin_->count_tile();
      if (k3_) k3_->count_tile();
    }
  }

 private:
  void route(const Batch& batch) {
    Softmaxes softmaxes = {};
    if (needs_softmax(args_)) softmaxes = reader_.exponentiate(batch, biased_);
    if (args_.is_given) {
      read_indices(batch);
    } else {
      choose(batch, softmaxes);
      write_indices(batch);
    }
    if (args_.weights) weigh(args_, batch, experts_, softmaxes);
  }

  void choose(const Batch& batch, const Softmaxes& softmaxes) {
    if (batch.routed.size() == 0) return;
    reader_.read(batch, softmaxes, scores_, biased_);
    find_best(batch);
    std::copy_n(best_.experts(), args_.top_k, experts_);
    LaneList counted;
    for (const int lane : batch.routed) {
      const int64_t token = batch.first + lane;
      if (best_.has_enough(lane)) {
        if (counts(token)) counted.add(lane);
      } else {
        spread(lane, token);
        if (counts(token)) ++*counters_.bad_rows;
      }
    }
    count_best(counted, counters_.load);
    if (margin_) margin_->add(counted, biased_, best_, groups_ ? groups_->gaps() : nullptr);
    if (k3_) k3_->add(counted, scores_, best_.scores()[args_.top_k]);
    if (control_bias_) count_control(batch);
  }

  // The same scores choose once more, under the control's bias. This overwrites `biased_` and
  // `best_`, so it comes last.
  QB_STAGE void count_control(const Batch& batch) {
    for (const int lane : batch.routed) {
      const float* scores = scores_[lane];
      control_bias_->add([&](int e) QB_INLINE { return load<Floats>(scores + e); }, biased_[lane]);
    }
    find_best(batch);
    LaneList counted;
    for (const int lane : batch.routed) {
      if (best_.has_enough(lane) && counts(batch.first + lane)) counted.add(lane);
    }
    count_best(counted, counters_.control);
  }

  void find_best(const Batch& batch) {
    best_.choose(batch, groups_ ? groups_->choose(biased_) : biased_);
  }

  bool counts(int64_t token) const { return counters_.load && (!args_.mask || args_.mask[token]); }

  QB_LANEWISE void count_best(const LaneList& counted, int32_t* load) const {
    const int top_k = args_.top_k;
    const Ints* experts = best_.experts();
    for (const int lane : counted) {
#pragma GCC unroll 4
      for (int j = 0; j < top_k; ++j) ++load[experts[j][lane]];
    }
  }

  void read_indices(const Batch& batch) {
    const int top_k = args_.top_k, experts = args_.experts;
    for (const int lane : batch.routed) {
      const int64_t* indices = args_.indices + (batch.first + lane) * top_k;
      for (int j = 0; j < top_k; ++j) {
        experts_[j][lane] = names_expert(indices[j], experts) ? indices[j] : -1;
      }
    }
  }

  void write_indices(const Batch& batch) {
    for (const int lane : batch.masked) spread(lane, next_masked_turn(batch.first + lane));
    int32_t rows[kWidth * QB_MAX_TOP_K];
    write_rows(experts_, args_.top_k, batch.count, rows);
    std::copy_n(rows, batch.count * args_.top_k, args_.indices + batch.first * args_.top_k);
  }

  int64_t next_masked_turn(int64_t token) {
    static_assert(kMaskSpan % kTileTokens == 0, "a tile lies in one span");
    if (masked_turn_ >= 0) return ++masked_turn_;
    const uint8_t* here = args_.mask + token;
    return masked_turn_ = token / kMaskSpan + std::count(here - token % kMaskSpan, here, 0);
  }

  void spread(int lane, int64_t turn) {
    int expert = round_robin(turn, 0, args_.top_k, args_.experts);
    for (int j = 0; j < args_.top_k; ++j) {
      experts_[j][lane] = expert;
      if (++expert == args_.experts) expert = 0;
    }
  }

  const QbRouteArgs& args_;
  const Counters counters_;
  ScoreReader reader_;
  TopK best_;
  std::optional<GroupChooser> groups_;
  std::optional<MarginHistogram> margin_;
  std::optional<K3Histogram> k3_;
  std::optional<Bias> control_bias_;
  int64_t masked_turn_;  // of the tile's last masked token; -1 before the first

  // The batch on its way through the stages.
  Rows scores_;  // only for k3 and the control
  Rows biased_;
  Ints experts_[QB_MAX_TOP_K];  // -1 for a given index that names none
};

void route_tiles(const QbRouteArgs& args, Tiles& tiles, Counters counters) {
  Worker(args, counters).run(tiles);
}
