#include "core/task_queue.h"

namespace ampflash {

TaskQueue::TaskQueue(int threads) {
  for (int thread = 0; thread < threads; ++thread)
    threads_.emplace_back([this, thread](const std::stop_token& stop) { work(stop, thread); });
}

void TaskQueue::post(Task task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++unfinished_;
  posted_.notify_one();
}

bool TaskQueue::idle() const {
  const std::scoped_lock lock(mutex_);
  return unfinished_ == 0;
}

void TaskQueue::work(const std::stop_token& stop, int thread) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task(thread);
    task = nullptr;
    lock.lock();
    --unfinished_;
  }
}

}  // namespace ampflash
