#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>

#include "autotune/autotuner.h"
#include "autotune/probe.h"
#include "engine/sleep.h"

namespace ampflash {

// Runs prefill and decoding steps on a thread of its own. Its methods may be called from any thread.
class Engine : NoCopy {
 public:
  // Plans the memory, loads the weights and autotunes.
  explicit Engine(EngineSpec spec);
  ~Engine() { close(); }

  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  [[nodiscard]] const std::vector<Probe>& probes() const { return probes_; }
  [[nodiscard]] const AutotuneResult& autotune_result() const { return autotune_result_; }
  [[nodiscard]] Stats stats() const;

  // Queues a request. Throws InvalidRequest for a bad request, and Error if the engine has failed or is closed.
  void submit(Request request);
  // Drops the request before the next step. No event reports that it has ended. Unknown ids are ignored.
  void cancel(RequestId id);
  // Empties the prefix cache, after the earlier calls of `submit` and `cancel` have taken effect.
  void forget_prefixes();
  // Frees the device memory after the current step, as Sleep::fall_asleep does. No step runs until `wake_up`, and
  // requests wait. Both calls block until they are done. After a SleepError from either, the engine is as it was.
  SleepReport sleep(SleepLevel level, int64_t host_bytes);
  void wake_up();
  // Returns the queued events, waiting up to `timeout` if there are none. If the engine has failed, calls return the
  // events that are still queued, and throw Error once there are none.
  std::vector<Event> drain(std::chrono::duration<double> timeout);
  // Lets the current step finish, stops the engine's thread, and frees the model and its KV cache.
  void close();

 private:
  using Task = std::function<void()>;
  using Message = std::variant<Sequence, RequestId, Task>;  // a RequestId is a request to cancel

  void run_between_steps(const Task& task);
  void run();
  bool take_messages();

  std::unique_ptr<Stepper> stepper_;
  std::unique_ptr<Sleep> sleep_ = std::make_unique<Sleep>(*stepper_);
  MemoryPlan plan_;
  AutotuneResult autotune_result_;
  int vocab_size_;
  std::optional<VisionSpec> vision_;
  std::vector<Probe> probes_;

  mutable std::mutex mutex_;
  std::condition_variable messages_arrived_;
  std::condition_variable events_arrived_;
  std::vector<Message> messages_;
  std::vector<Event> events_;
  Stats stats_;
  std::optional<std::string> failure_;
  bool closing_ = false;
  bool has_stopped_ = false;  // the engine's thread takes no more messages

  std::once_flag closed_;
  std::thread thread_;
};

}  // namespace ampflash
