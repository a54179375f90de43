#include "core/thread_pool.h"

#include <sched.h>

#include <system_error>
#include <utility>

#include "core/errors.h"

namespace ampflash {
namespace {

// During a forward pass the next task comes within microseconds, so poll briefly before going to sleep.
void wait_for_change(const std::atomic<uint32_t>& value, uint32_t old) {
  constexpr int kLooks = 200;
  for (int look = 0; look < kLooks && value.load() == old; ++look) std::this_thread::yield();
  value.wait(old);
}

}  // namespace

int available_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (const std::system_error& error) {
    stop_workers();  // or destroying `workers_` would wait forever for those that did start
    throw Error(concat("the system started only ", size(), " of ", threads, " threads (", error.what(),
                       "); raise its limit on threads (ulimit -u, or a container's --pids-limit)"));
  }
}

void ThreadPool::stop_workers() {
  task_ = nullptr;
  ++generation_;
  generation_.notify_all();
}

void ThreadPool::on_each_thread(const std::function<void(int)>& task) {
  task_ = &task;
  finished_ = 0;
  ++generation_;
  generation_.notify_all();
  run_task(0);
  for (uint32_t done = finished_; done < workers_.size(); done = finished_) wait_for_change(finished_, done);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::for_each(int64_t count, const std::function<void(int64_t)>& task) {
  if (count == 1) {
    task(0);
    return;
  }
  std::atomic<int64_t> next = 0;
  on_each_thread([&](int) {
    for (int64_t index = next++; index < count; index = next++) task(index);
  });
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0;; ++seen) {
    wait_for_change(generation_, seen);
    if (task_ == nullptr) return;
    run_task(thread);
    ++finished_;
    finished_.notify_one();
  }
}

void ThreadPool::run_task(int thread) {
  try {
    (*task_)(thread);
  } catch (...) {
    const std::scoped_lock lock(failure_mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

}  // namespace ampflash
