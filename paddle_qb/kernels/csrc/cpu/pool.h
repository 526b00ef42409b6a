// Threads that sleep between calls: waking one takes half as long as starting one.
#pragma once
#include <pthread.h>

#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace qb {

class Pool {
 public:
  // Its threads end at exit, but it is never destroyed, as a daemon thread may still call. A forked
  // child has none of its threads, and may have been left a locked mutex, so it starts afresh.
  static Pool& of_this_process() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      std::atexit([] { pool->stop(); });
      return new Pool;
    }();
    return *pool;
  }

  void grow_to(int threads) {
    const std::lock_guard<std::mutex> lock(mutex_);
    while (!is_stopped_ && threads_.size() < size_t(threads))
      threads_.emplace_back([this] { serve(); });
  }

  void submit(std::function<void()> task) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    pthread_cond_signal(&has_task_);
  }

 private:
  void stop() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      is_stopped_ = true;
    }
    pthread_cond_broadcast(&has_task_);
    for (std::thread& thread : threads_) thread.join();
  }

  void serve() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      while (tasks_.empty() && !is_stopped_) pthread_cond_wait(&has_task_, mutex_.native_handle());
      if (is_stopped_) return;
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
  std::vector<std::thread> threads_;
  bool is_stopped_ = false;
};

}  // namespace qb
