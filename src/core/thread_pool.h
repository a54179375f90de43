#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/no_copy.h"

namespace ampflash {

// The number of cores that this process may run on.
int available_cores();

// A fixed number of threads, one of which is the calling thread. Only one thread may call the pool at a time.
class ThreadPool : NoCopy {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool() { stop_workers(); }

  [[nodiscard]] int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Runs task(thread) on every thread at once; the caller is thread 0. Rethrows the first exception.
  void on_each_thread(const std::function<void(int)>& task);

  // Runs task(0) to task(count - 1) on the pool's threads, in any order, and returns when all are done.
  void for_each(int64_t count, const std::function<void(int64_t)>& task);

 private:
  void stop_workers();
  void work(int thread);
  void run_task(int thread);

  const std::function<void(int)>* task_ = nullptr;  // null tells the workers to stop
  std::atomic<uint32_t> generation_ = 0;
  std::atomic<uint32_t> finished_ = 0;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::jthread> workers_;
};

}  // namespace ampflash
