#pragma once

#include <memory>
#include <vector>

#include "engine/planning.h"

namespace ampflash {

struct Stats {
  int running = 0;
  int waiting = 0;
  double cache_usage = 0;
  int64_t preemptions = 0;
  int64_t prefill_tokens = 0;
  double prefill_seconds = 0;
  int64_t rounds = 0;
  double round_seconds = 0;
};

// The engine without its thread: it loads the models, and turns requests into events one step at a time.
class Stepper {
 public:
  explicit Stepper(EngineSpec spec);
  ~Stepper();
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;

  [[nodiscard]] const EngineSpec& spec() const { return blueprint_.spec; }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_.memory; }
  [[nodiscard]] Stats stats() const;
  [[nodiscard]] bool idle() const { return scheduler_.running() + scheduler_.waiting() == 0; }

  // The request must have passed check_request.
  void add(Request request);
  void cancel(RequestId id) { scheduler_.remove(id); }
  std::vector<Event> step();

  void set_draft_embedding_scale(float scale);
  void reset_stats() { totals_ = {}; }

 private:
  Blueprint blueprint_;
  Plan plan_;  // before the ranks connect, which a full card could leave waiting
  Ranks ranks_;
  Scheduler scheduler_;
  std::vector<std::unique_ptr<Worker>> workers_;
  Stats totals_;
};

}  // namespace ampflash
