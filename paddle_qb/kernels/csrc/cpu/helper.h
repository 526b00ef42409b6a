// Another thread's help with one call.
//
// It counts by itself, and sums of integers do not depend on which thread took which tile.
#pragma once
#include <chrono>
#include <mutex>

#include "job.h"
#include "pool.h"

namespace qb {

class Helper {
 public:
  Helper(const QbRouteArgs& args, Tiles& tiles, RouteTiles* kernel)
      : args_(args),
        cells_(args.histogram ? size_t(args.experts) * args.bins : 0),
        counts_(cells_ + args.experts + 1) {
    Pool::of_this_process().submit([this, &tiles, kernel, shift = shift_] {
      const std::lock_guard<std::mutex> working(shift->mutex);
      if (!shift->is_over) work(tiles, kernel);  // Otherwise `this` is gone too.
    });
  }

  // Waits for the thread only if it has begun: on a busy machine that can take longer than the
  // call.
  ~Helper() {
    const std::unique_lock<std::mutex> ended = lock_soon(shift_->mutex);
    shift_->is_over = true;
    if (!has_counted_) return;
    const Counters mine = counters();
    add(args_.histogram, mine.histogram, cells_);
    add(args_.load, mine.load, args_.experts);
    add(args_.bad_rows, mine.bad_rows, 1);
  }

 private:
  struct Shift {
    std::mutex mutex;
    bool is_over = false;
  };

  // The thread's last tile takes less time than going to sleep and waking up would.
  static std::unique_lock<std::mutex> lock_soon(std::mutex& mutex) {
    using Clock = std::chrono::steady_clock;
    const auto until = Clock::now() + std::chrono::microseconds(200);
    while (Clock::now() < until) {
      if (mutex.try_lock()) return {mutex, std::adopt_lock};
    }
    return std::unique_lock<std::mutex>(mutex);
  }

  static void add(int32_t* __restrict to, const int32_t* __restrict from, size_t size) {
    for (size_t i = 0; i < size; ++i) to[i] += from[i];
  }

  Counters counters() const {
    if (!cells_) return {};
    return {&counts_[0], &counts_[cells_], &counts_[cells_ + args_.experts]};
  }

  void work(Tiles& tiles, RouteTiles* kernel) {
    std::fill_n(counts_.get(), cells_ + args_.experts + 1, 0);
    try {
      kernel(args_, tiles, counters());
      has_counted_ = cells_ > 0;
    } catch (const std::bad_alloc&) {  // The other threads take its tiles.
    }
  }

  const QbRouteArgs& args_;
  const size_t cells_;
  Buffer<int32_t> counts_;
  bool has_counted_ = false;
  std::shared_ptr<Shift> shift_ = std::make_shared<Shift>();
};

}  // namespace qb
