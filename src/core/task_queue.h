#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/no_copy.h"

namespace ampflash {

// Runs tasks on background threads, starting them in the order posted. The destructor waits for all of them.
class TaskQueue : NoCopy {
 public:
  // A task gets the number of the thread that runs it, and must not throw.
  using Task = std::function<void(int thread)>;

  explicit TaskQueue(int threads);

  void post(Task task);
  [[nodiscard]] bool idle() const;

 private:
  void work(const std::stop_token& stop, int thread);

  mutable std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<Task> tasks_;
  int unfinished_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace ampflash
