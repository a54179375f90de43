#include "engine/engine.h"

#include <nanobind/stl/tuple.h>

#include "bindings/module.h"
#include "bindings/specs.h"
#include "core/start_progress.h"

namespace ampflash::bindings {
namespace {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_reports(nb::module_& module) {
  nb::class_<MemoryPlan>(module, "MemoryPlan", "Bytes are for each rank.")
      .def_ro("budget_bytes", &MemoryPlan::budget_bytes)
      .def_ro("weight_bytes", &MemoryPlan::weight_bytes)
      .def_ro("activation_bytes", &MemoryPlan::activation_bytes)
      .def_ro("cache_bytes", &MemoryPlan::cache_bytes)
      .def_ro("host_weight_bytes", &MemoryPlan::host_weight_bytes, "The vision tower, if kept in host memory.")
      .def_ro("max_chunk", &MemoryPlan::max_chunk, "Tokens in a prefill chunk.")
      .def_ro("cache_tokens", &MemoryPlan::cache_tokens, "The longest sequence that the cache could hold.")
      .def_ro("max_model_len", &MemoryPlan::max_model_len)
      .def_ro("max_running", &MemoryPlan::max_running)
      .def_ro("concurrency", &MemoryPlan::concurrency, "Sequences of max_model_len that fit at once.")
      .def_ro("short_concurrency", &MemoryPlan::short_concurrency, "How many very short sequences fit at once.")
      .def_ro("state_bytes", &MemoryPlan::state_bytes, "One sequence's recurrent state; 0 if the model has none.")
      .def("round_bytes", &MemoryPlan::round_bytes, nb::arg("context"), "Bytes that one sequence's round reads.");
  nb::class_<SleepReport>(module, "SleepReport", "Bytes are for all ranks together.")
      .def_prop_ro("level", [](const SleepReport& report) { return static_cast<int>(report.level); })
      .def_ro("freed_bytes", &SleepReport::freed_bytes)
      .def_ro("host_bytes", &SleepReport::host_bytes)
      .def_ro("evicted_bytes", &SleepReport::evicted_bytes, "Of cached prefixes, for which the host had no room.");
  nb::class_<Probe>(module, "Probe")
      .def_ro("embedding_scale", &Probe::embedding_scale)
      .def_ro("acceptance_length", &Probe::acceptance_length);
  nb::class_<DiskStats>(module, "DiskStats")
      .def_ro("busy", &DiskStats::busy, "Files are being written.")
      .def_ro("used_bytes", &DiskStats::used_bytes, "Includes other models' files in the same folder.")
      .def_ro("read_bytes", &DiskStats::read_bytes)
      .def_ro("written_bytes", &DiskStats::written_bytes)
      .def_ro("loaded_tokens", &DiskStats::loaded_tokens, "Prompt tokens read from disk instead of being prefilled.")
      .def_prop_ro(
          "problem", [](const DiskStats& stats) { return nb::bytes(stats.problem.data(), stats.problem.size()); },
          "The latest failure, if any. It may hold a path, and so need not be UTF-8.");
  nb::class_<Stats>(module, "Stats")
      .def_ro("disk", &Stats::disk)
      .def_ro("busy", &Stats::busy, "True also while a finished request's last queued round runs.")
      .def_ro("running", &Stats::running)
      .def_ro("waiting", &Stats::waiting)
      .def_ro("cache_usage", &Stats::cache_usage)
      .def_ro("preemptions", &Stats::preemptions)
      .def_ro("prefill_tokens", &Stats::prefill_tokens)
      .def_ro("prefill_seconds", &Stats::prefill_seconds)
      .def_ro("rounds", &Stats::rounds)
      .def_ro("rounds_ahead", &Stats::rounds_ahead, "Rounds queued before the previous round's tokens were read.")
      .def_ro("refused_tokens", &Stats::refused_tokens, "Tokens sampled again because a grammar refused them.")
      .def_ro("round_seconds", &Stats::round_seconds)
      .def_ro("distinct_experts", &Stats::distinct_experts,
              "The mean number of experts that a layer read, summed over rounds.");
}

std::optional<std::string> finish_reason(const Event& event) {
  if (event.finish == Finish::kNotYet) return std::nullopt;
  if (event.finish == Finish::kError) return "error";
  return event.finish == Finish::kStop ? "stop" : "length";
}

void bind_events(nb::module_& module) {
  nb::class_<Token>(module, "Token")
      .def_ro("id", &Token::id)
      .def_ro("logprob", &Token::logprob, "Before temperature and masks.")
      .def_ro("top", &Token::top, "(id, logprob) pairs, best first.")
      .def_ro("rank", &Token::rank, "Of a prompt's token: how many tokens were at least as likely.");
  nb::class_<Draft>(module, "Draft")
      .def_ro("id", &Draft::id)
      .def_ro("top", &Draft::top, "(id, logit) pairs, best first; empty for n-gram drafts.");
  nb::class_<Event>(module, "Event", "What one step gave one request.")
      .def_ro("request_id", &Event::request_id)
      .def_ro("prompt_logprobs", &Event::prompt_logprobs, "The prompt's next tokens, if they were asked for.")
      .def_ro("tokens", &Event::tokens, "Includes any stop token. The first `accepted` of them were drafts.")
      .def_ro("drafted", &Event::drafted)
      .def_ro("accepted", &Event::accepted)
      .def_ro("drafts", &Event::drafts, "Filled only with Request.trace_drafts.")
      .def_ro("error", &Event::error)
      .def_ro("internal", &Event::internal, "The error is the server's fault, not the request's.")
      .def_ro("cached_tokens", &Event::cached_tokens, "Prompt tokens found in the prefix cache.")
      .def_ro("prefilled", &Event::prefilled, "After a prefill step: the tokens read so far, cached ones included.")
      .def_ro("prefill_seconds", &Event::prefill_seconds,
              "From the start of the request's prefill to its latest step's end.")
      .def_prop_ro("finish", &finish_reason,
                   nb::sig("def finish(self) -> typing.Literal['stop', 'length', 'error'] | None"));
}

// Plans an engine's memory. If `card_bytes` is not 0, the plan assumes an idle RTX 3090 with that much memory for each
// rank, so no real card is needed.
MemoryPlan plan(nb::handle object, int64_t card_bytes) {
  EngineSpec spec = read_engine_spec(object);
  const nb::gil_scoped_release released;
  return PlannedSpec(std::move(spec), card_bytes).memory;
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_reports(module);
  bind_events(module);
  module.def("plan", &plan, nb::arg("spec"), nb::arg("card_bytes") = 0,
             nb::sig("def plan(spec: ampflash.specs.EngineSpec, card_bytes: int = 0) -> MemoryPlan"),
             "Makes the checks and the memory plan that Engine would make, but loads nothing.");
  module.def(
      "start_progress",
      [] {
        return std::tuple(start_progress.loaded_bytes.load(), start_progress.planned_bytes.load(),
                          start_progress.measurements.load());
      },
      "For the engine that started last: (weight bytes loaded, weight bytes in all, autotuning measurements done).");
  nb::class_<Engine>(module, "Engine", "Thread-safe. Every call that can wait releases the GIL.")
      .def(
          "__init__",
          [](Engine* engine, nb::handle object) {
            EngineSpec spec = read_engine_spec(object);
            const nb::gil_scoped_release released;
            new (engine) Engine(std::move(spec));
          },
          nb::arg("spec"), nb::sig("def __init__(self, spec: ampflash.specs.EngineSpec) -> None"))
      .def_prop_ro("plan", &Engine::plan, nb::rv_policy::copy)
      .def_prop_ro("measurements", [](const Engine& engine) { return engine.autotune_result().measurements; })
      // The names of the reduced-precision modes used in decoding and in prefill; None for plain bf16.
      .def_prop_ro("shortcuts",
                   [](const Engine& engine) {
                     const auto named = [](const Shortcuts& shortcuts) {
                       return name_of(shortcuts) == name_of(Shortcuts{}) ? std::nullopt
                                                                         : std::optional(name_of(shortcuts));
                     };
                     return std::pair(named(engine.autotune_result().tuning.rounds),
                                      named(engine.autotune_result().tuning.prefill));
                   })
      .def_prop_ro("sums_through_host", [](const Engine& engine) { return engine.autotune_result().sums_through_host; })
      .def_prop_ro("probes", &Engine::probes, nb::rv_policy::copy, "The chosen embedding scale comes first.")
      .def(
          "submit",
          [](Engine& engine, nb::handle object) {
            Request request = read_request(object);
            const nb::gil_scoped_release released;
            engine.submit(std::move(request));
          },
          nb::arg("request"), nb::sig("def submit(self, request: ampflash.specs.Request) -> None"))
      .def("cancel", &Engine::cancel, nb::arg("request_id"), "The request gets no final event.")
      .def(
          "drain", [](Engine& engine, double seconds) { return engine.drain(std::chrono::duration<double>(seconds)); },
          nb::arg("timeout_seconds"), WithoutGil())
      .def("forget_prefixes", &Engine::forget_prefixes)
      .def(
          "sleep",
          [](Engine& engine, uint8_t level, int64_t host_bytes) { return engine.sleep(SleepLevel{level}, host_bytes); },
          nb::arg("level"), nb::arg("host_bytes"), WithoutGil(), "`host_bytes` is the most host memory to take.")
      .def("wake_up", &Engine::wake_up, WithoutGil())
      .def("stats", &Engine::stats)
      .def("close", &Engine::close, WithoutGil());
}

}  // namespace ampflash::bindings
