// Another thread's help with one call.
#pragma once
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>

#include "pool.h"

namespace qb {

class Helper {
 public:
  // The pool does `work` if it can begin before this object ends.
  explicit Helper(std::function<void()> work) {
    Pool::of_this_process().submit([work = std::move(work), shift = shift_] {
      const std::lock_guard<std::mutex> working(shift->mutex);
      if (!shift->is_over) work();
    });
  }
  Helper(const Helper&) = delete;

  // Waits for the thread only if it has begun: on a busy machine that can take longer than the
  // call.
  ~Helper() {
    const std::unique_lock<std::mutex> ended = lock_soon(shift_->mutex);
    shift_->is_over = true;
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

  std::shared_ptr<Shift> shift_ = std::make_shared<Shift>();
};

}  // namespace qb
