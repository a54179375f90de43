#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"

namespace ampflash {

Engine::Engine(EngineSpec spec)
    : stepper_(std::make_unique<Stepper>(std::move(spec))),
      plan_(stepper_->plan()),
      autotune_result_(autotune(*stepper_)),
      vocab_size_(stepper_->spec().target.vocab_size),
      vision_(stepper_->spec().vision),
      probes_(probe_embedding_scale(*stepper_)) {
  const Tuning& tuning = autotune_result_.tuning;
  stepper_->open_disk_cache(concat(name_of(tuning.rounds), "; ", name_of(tuning.prefill)));
  thread_ = std::thread([this] { run(); });
}

Stats Engine::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void Engine::submit(Request request) {
  check_request(request, vocab_size_, plan_.max_model_len);
  check_images(request, vision_);
  for (Image& image : request.images) image.bidirectional = vision_ && vision_->bidirectional;
  // Build the Sequence here, on the caller's thread: for a long prompt that is slow, and would delay decoding.
  Sequence sequence(std::move(request), vocab_size_, plan_.max_model_len);
  const std::scoped_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  if (closing_) throw Error("the engine is closed");
  messages_.emplace_back(std::move(sequence));
  messages_arrived_.notify_one();
}

void Engine::cancel(RequestId id) {
  const std::scoped_lock lock(mutex_);
  messages_.emplace_back(id);
  messages_arrived_.notify_one();
}

void Engine::forget_prefixes() {
  const std::scoped_lock lock(mutex_);
  messages_.emplace_back(Task([this] { stepper_->forget_prefixes(); }));
  messages_arrived_.notify_one();
}

SleepReport Engine::sleep(SleepLevel level, int64_t host_bytes) {
  SleepReport report;
  run_between_steps([&] { report = sleep_->fall_asleep(level, host_bytes); });
  return report;
}

void Engine::wake_up() {
  run_between_steps([&] { sleep_->wake_up(); });
}

// Runs the task on the engine's thread, and waits for it. A SleepError reaches only the caller; any other error also
// ends the engine.
void Engine::run_between_steps(const Task& task) {
  bool is_done = false;
  std::exception_ptr refusal;
  std::unique_lock lock(mutex_);
  messages_.emplace_back(Task([&] {
    try {
      task();
    } catch (const SleepError&) {
      refusal = std::current_exception();
    }
    const std::scoped_lock done_lock(mutex_);
    is_done = true;
    events_arrived_.notify_all();
  }));
  messages_arrived_.notify_one();
  events_arrived_.wait(lock, [&] { return is_done || has_stopped_; });
  if (!is_done) throw Error(failure_.value_or("the engine is closed"));
  if (refusal) std::rethrow_exception(refusal);
}

std::vector<Event> Engine::drain(std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  events_arrived_.wait_for(lock, timeout, [&] { return !events_.empty() || failure_ || closing_; });
  if (events_.empty() && failure_) throw Error(*failure_);
  return std::exchange(events_, {});
}

void Engine::close() {
  std::call_once(closed_, [&] {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    messages_arrived_.notify_one();
    events_arrived_.notify_all();
    thread_.join();
    sleep_.reset();
    stepper_.reset();
  });
}

// Waits until a message is queued or a step is due. Then applies the queued messages: submissions, cancellations and
// tasks. Returns false once close() has been called, but applies them even then, so that a reset of the disk cache is
// not lost.
bool Engine::take_messages() {
  std::vector<Message> messages;
  bool is_open = true;
  {
    std::unique_lock lock(mutex_);
    const auto has_news = [&] { return closing_ || !messages_.empty(); };
    if (sleep_->is_asleep()) {
      messages_arrived_.wait(lock, has_news);
    } else if (const std::chrono::milliseconds spare = stepper_->time_to_next_step(); spare.count() > 0) {
      messages_arrived_.wait_for(lock, spare, has_news);
    }
    if (stepper_->idle()) {
      // Requests sent in a burst arrive microseconds apart. Wait briefly for the rest of the burst, so that short
      // prompts can share one prefill step.
      constexpr std::chrono::microseconds kGap{200};
      constexpr int kMostGaps = 15;
      size_t seen = 0;
      for (int gap = 0; gap < kMostGaps && std::exchange(seen, messages_.size()) < messages_.size(); ++gap)
        messages_arrived_.wait_for(lock, kGap, [&] { return closing_; });
    }
    is_open = !closing_;
    messages.swap(messages_);
  }
  for (Message& message : messages) {
    if (auto* sequence = std::get_if<Sequence>(&message)) {
      stepper_->add(std::move(*sequence));
    } else if (const auto* id = std::get_if<RequestId>(&message)) {
      stepper_->cancel(*id);
    } else {
      std::get<Task>(message)();
    }
  }
  return is_open;
}

void Engine::run() {
  try {
    while (take_messages()) {
      std::vector<Event> events = sleep_->is_asleep() ? std::vector<Event>() : stepper_->step();
      const std::scoped_lock lock(mutex_);
      stats_ = stepper_->stats();
      std::ranges::move(events, std::back_inserter(events_));
      if (!events_.empty()) events_arrived_.notify_all();
    }
    if (sleep_->has_device_memory()) stepper_->shut_down();
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    failure_ = error.what();
  }
  const std::scoped_lock lock(mutex_);
  has_stopped_ = true;
  events_arrived_.notify_all();
}

}  // namespace ampflash
