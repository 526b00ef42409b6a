// Threads that sleep between calls: waking one takes half as long as starting one.
#pragma once
#include <pthread.h>

#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace qb {

class Pool {
 public:
  // Never destroyed, as its threads outlive `main`. A forked child has none of them, and may have
  // been left a locked mutex, so it starts afresh.
  static Pool& of_this_process() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void grow_to(int threads) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (; threads_ < threads; ++threads_) std::thread([this] { serve(); }).detach();
  }

  void submit(std::function<void()> task) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    pthread_cond_signal(&has_task_);
  }

 private:
  void serve() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      while (tasks_.empty()) pthread_cond_wait(&has_task_, mutex_.native_handle());
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  // GCC 12's std::condition_variable needs a newer libstdc++ than conda's Python often brings.
  pthread_cond_t has_task_ = PTHREAD_COND_INITIALIZER;
  std::deque<std::function<void()>> tasks_;
  int threads_ = 0;
};

}  // namespace qb
