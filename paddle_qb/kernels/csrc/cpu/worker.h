// One thread's share of a call: tiles of tokens, each routed in small batches, and then weighed and
// counted.

// clang-format off
#include "scores.h"
#include "top_k.h"
#include "groups.h"
#include "histogram.h"
#include "weights.h"
// clang-format on

// A token on its way through the stages.
struct Row {
  Row(const QbRouteArgs& args, int length)
      : top_k(args.top_k, length),
        groups(args),
        scores(args.method == QB_K3 ? length : 0),
        biased(length + kWidth, -INFINITY),
        eligible(limits_groups(args) ? length + kWidth : 0, -INFINITY),
        gaps(limits_groups(args) ? length + kWidth : 0, 0) {}

  TopK top_k;
  GroupChooser groups;
  Buffer<float> scores;  // only under k3
  Buffer<float> biased;
  Buffer<float> eligible, gaps;  // only with groups
  int64_t token;
};

class Worker {
 public:
  Worker(const QbRouteArgs& args, Counters counters)
      : args_(args),
        counters_(counters),
        grouped_(limits_groups(args)),
        reader_(args),
        histogram_(args),
        weigher_(args) {
    const int length = round_up(args.experts, piles_for(args.top_k));
    // Setting a row up takes as long as routing a few.
    const int batch =
        std::clamp<int64_t>(std::min<int64_t>(kBatchScores / length, args.tokens / 16), 1, 8);
    rows_.reserve(batch);
    for (int i = 0; i < batch; ++i) rows_.push_back(Row(args, length));
  }

  void run(Tiles& tiles) {
    for (int64_t first = tiles.claim(); first < args_.tokens;) {
      route_tile(first, tile_end(first));
      if (args_.weights) weigh_tile(first, tile_end(first));
      first = std::min(tiles.claim(), args_.tokens);
      if (counters_.histogram) {
        histogram_.count(counters_.histogram, reader_.row(first).start,
                         reader_.row(tile_end(first)).start);
      }
    }
  }

 private:
  // A batch's rows should stay in the first cache.
  static constexpr int kBatchScores = 2048;

  int64_t tile_end(int64_t first) const { return std::min(first + kTileTokens, args_.tokens); }

  void weigh_tile(int64_t first, int64_t end) {
    for (; first < end; first += kWidth) {
      weigher_.weigh(first, std::min<int64_t>(kWidth, end - first),
                     &softmaxes_[first % kTileTokens]);
    }
  }

  void route_tile(int64_t token, int64_t end) {
    masked_turn_ = -1;
    while (token < end) {
      Row *const first = rows_.data(), *last = first;
      for (; token < end && last < first + rows_.size(); ++token) {
        if (!takes_masked_turn(args_, token)) {
          last++->token = token;
        } else if (!args_.is_given) {
          spread(token, next_masked_turn(token));
        }
      }
      if (needs_softmax(args_)) {
        for (Row* row = first; row < last; ++row) {
          softmax_of(*row).peak = reader_.find_peak(row->token, row->biased.get());
        }
        for (Row* row = first; row < last; ++row) {
          QbSoftmax& softmax = softmax_of(*row);
          softmax.sum = reader_.sum_exponentials(softmax.peak, row->biased.get());
        }
      }
      if (args_.is_given) continue;
      for (Row* row = first; row < last; ++row) {
        reader_.read(row->token, softmax_of(*row).sum, row->scores.get(), row->biased.get());
      }
      if (grouped_) {
        for (Row* row = first; row < last; ++row) row->groups.weigh(row->biased.get());
        for (Row* row = first; row < last; ++row) row->groups.choose();
        for (Row* row = first; row < last; ++row) {
          row->groups.apply(row->biased.get(), row->eligible.get(), row->gaps.get());
        }
      }
      for (Row* row = first; row < last; ++row) row->top_k.find_floor(eligible(*row));
      for (Row* row = first; row < last; ++row) row->top_k.collect(eligible(*row));
      for (Row* row = first; row < last; ++row) row->top_k.fetch(eligible(*row));
      for (Row* row = first; row < last; ++row) row->top_k.rank(eligible(*row));
      for (Row* row = first; row < last; ++row) finish(*row);
    }
  }

  const float* eligible(const Row& row) const {
    return grouped_ ? row.eligible.get() : row.biased.get();
  }

  bool counts(int64_t token) const { return counters_.load && (!args_.mask || args_.mask[token]); }

  QbSoftmax& softmax_of(const Row& row) { return softmaxes_[size_t(row.token) % kTileTokens]; }

  void finish(const Row& row) {
    const int32_t* best = row.top_k.best();
    if (!best) return reject(row.token);
    const int top_k = args_.top_k;
    if (args_.indices) {
      int64_t* indices = args_.indices + row.token * top_k;
      for (int i = 0; i < top_k; ++i) indices[i] = best[i];
    }
    if (!counts(row.token)) return;
    for (int i = 0; i < top_k; ++i) ++counters_.load[best[i]];
    if (!counters_.histogram) return;
    if (args_.method == QB_K3) {
      histogram_.add_k3(row.scores.get(), row.biased[best[top_k]]);
    } else {
      histogram_.add_margin(row.biased.get(), grouped_ ? row.gaps.get() : nullptr, best, top_k);
    }
  }

  void reject(int64_t token) {
    spread(token, token);
    if (counts(token)) ++*counters_.bad_rows;
  }

  int64_t next_masked_turn(int64_t token) {
    static_assert(kMaskSpan % kTileTokens == 0, "a tile lies in one span");
    if (masked_turn_ >= 0) return ++masked_turn_;
    const uint8_t* here = args_.mask + token;
    return masked_turn_ = token / kMaskSpan + std::count(here - token % kMaskSpan, here, 0);
  }

  void spread(int64_t token, int64_t turn) {
    if (!args_.indices) return;
    int expert = round_robin(turn, 0, args_.top_k, args_.experts);
    for (int i = 0; i < args_.top_k; ++i) {
      args_.indices[token * args_.top_k + i] = expert;
      if (++expert == args_.experts) expert = 0;
    }
  }

  const QbRouteArgs& args_;
  const Counters counters_;
  const bool grouped_;
  ScoreReader reader_;
  TileHistogram histogram_;
  Weigher weigher_;
  QbSoftmax softmaxes_[kTileTokens] = {};
  int64_t masked_turn_;  // of the tile's last masked token; -1 before the first
  std::vector<Row> rows_;
};

void route_tiles(const QbRouteArgs& args, Tiles& tiles, Counters counters) {
  Worker(args, counters).run(tiles);
}
