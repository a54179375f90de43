#include "autotune/autotuner.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "autotune/attention_work.h"
#include "autotune/calibration.h"
#include "autotune/measurement_log.h"
#include "core/errors.h"

namespace ampflash {
namespace {

// Less exact arithmetic is used only if it takes less than this fraction of the time. A smaller gain could be noise,
// since timings vary by a few percent.
constexpr double kWorthwhile = 0.95;
constexpr int kPrefillRows = 1024;
constexpr int kRoundRows = 16;
constexpr int kLongContext = 16384;

const char* pass_name(bool for_rounds) { return for_rounds ? "rounds" : "prefill"; }

std::string kl_name(Context context, bool for_rounds) {
  return concat(pass_name(for_rounds), context == Context::kLong ? ": KL at length" : ": KL");
}

// Returns the fastest of `options` that passes `is_accurate`. They are ordered most accurate first, and the first needs
// no check. A less accurate option wins only if it is clearly faster. Checks are slow, so only winners are checked.
template <typename Option, typename Seconds, typename Check>
Option fastest_accurate(std::vector<Option> options, const Seconds& seconds_of, const Check& is_accurate) {
  while (true) {
    auto best = options.begin();
    for (auto other = best + 1; other != options.end(); ++other) {
      if (seconds_of(*other) < kWorthwhile * seconds_of(*best)) best = other;
    }
    if (best == options.begin() || is_accurate(*best)) return *best;
    options.erase(best);
  }
}

class Autotuner {
 public:
  explicit Autotuner(Stepper& stepper)
      : stepper_(stepper),
        planned_(stepper.planned()),
        spec_(planned_.spec.autotune),
        log_(spec_.known, [this] { return yardstick_seconds(); }),
        calibration_(stepper) {}

  bool tables_stay_close();
  Arithmetic choose_matmuls(bool for_rounds);
  AttentionShortcuts choose_attention(Arithmetic matmuls, bool for_rounds);
  bool fusing_pays(Arithmetic arithmetic);
  RoundCosts measure_costs(Arithmetic arithmetic);
  [[nodiscard]] Measurements measurements() const { return log_.reusable(); }

 private:
  [[nodiscard]] std::span<const Layer> timed_layers(const ModelRunner& runner) const;
  double matmul_seconds(int rows, Arithmetic arithmetic, bool for_rounds);
  double attention_seconds(const AttentionShortcuts& shortcuts, bool for_rounds);
  [[nodiscard]] double yardstick_seconds() const;
  bool stays_close(Context context, const PassMode& mode);
  std::optional<double> control(Context context, bool for_rounds);
  [[nodiscard]] double best_seconds(const std::function<void(ModelRunner&)>& work, int most_tries = 16) const;

  Stepper& stepper_;
  const PlannedSpec& planned_;
  const AutotuneSpec& spec_;
  MeasurementLog log_;
  Calibration calibration_;
};

// Whether the quantized embedding and LM head are accurate enough. Python reads the measurement "tables: excess KL" by
// that name.
bool Autotuner::tables_stay_close() {
  const auto excess = log_.result("tables: excess KL", [&]() -> std::optional<double> {
    const std::optional<double> embedding = calibration_.embedding_divergence();
    const std::optional<double> head = calibration_.head_divergence();
    const std::optional<double> noise = control(Context::kShort, false);
    if (!embedding || !head || !noise) return std::nullopt;
    return std::max(*embedding - *noise, 0.0) + *head;
  });
  return excess && *excess <= spec_.max_divergence;
}

Arithmetic Autotuner::choose_matmuls(bool for_rounds) {
  // For decoding, this adds up the times of three batch sizes. All sizes must use the same precision, or a token's
  // result would depend on the batch size.
  const auto seconds_of = [&](Arithmetic arithmetic) {
    if (!for_rounds) return matmul_seconds(std::min(kPrefillRows, planned_.max_rows()), arithmetic, false);
    return matmul_seconds(1, arithmetic, true) + matmul_seconds(kRoundRows, arithmetic, true) +
           matmul_seconds(2 * kRoundRows, arithmetic, true);
  };
  std::vector options{Arithmetic::kBf16, Arithmetic::kFp16};
  // Without accuracy checks (random weights), never choose int8: real weights might not pass with it.
  if (!spec_.skips_checks) options.push_back(Arithmetic::kInt8);
  if (!spec_.skips_checks && !for_rounds) options.push_back(Arithmetic::kInt8PerToken);
  return fastest_accurate(options, seconds_of, [&](Arithmetic arithmetic) {
    return stays_close(Context::kShort, {{arithmetic}, for_rounds});
  });
}

AttentionShortcuts Autotuner::choose_attention(Arithmetic matmuls, bool for_rounds) {
  std::vector<AttentionShortcuts> options{{}, {.fp16_value_sums = true}};
  // Computing Q.K in int8 is a choice only with the int8 cache. With the int4 cache it is always on.
  if (planned_.spec.cache_codec == CacheCodec::kInt8)
    options.insert(options.end(), {{.int8_scores = true}, {.fp16_value_sums = true, .int8_scores = true}});
  return fastest_accurate(
      options, [&](AttentionShortcuts attention) { return attention_seconds(attention, for_rounds); },
      [&](AttentionShortcuts attention) { return stays_close(Context::kLong, {{matmuls, attention}, for_rounds}); });
}

// Whether decoding should fuse consecutive matmuls into one kernel. That should be faster on a card where they are
// memory-bound, and is slightly slower elsewhere, so both ways are timed.
bool Autotuner::fusing_pays(Arithmetic arithmetic) {
  const Placement& placement = planned_.spec.placement;
  const bool shares_stream = planned_.ranks() > 1 && !placement.uses_nccl();
  if (shares_stream || !stepper_.first_runner().target().decoder.weights_read().has_fusable_matrix) return false;
  const auto seconds = [&](bool fused) {
    return log_.timing(
        concat("rounds: seconds for ", name_of(arithmetic), " matmuls ", fused ? "fused" : "apart"), [&] {
          stepper_.on_each_runner([&](ModelRunner& runner) { embed_any_tokens(runner, kRoundRows); });
          return best_seconds([&](ModelRunner& runner) { replay_feed_forward(runner, kRoundRows, arithmetic, fused); });
        });
  };
  return seconds(true) < 0.99 * seconds(false);
}

RoundCosts Autotuner::measure_costs(Arithmetic arithmetic) {
  WeightsRead timed;
  for (const Layer& layer : timed_layers(stepper_.first_runner())) timed += layer.feed_forward().weights_read();
  const auto timed_bytes = static_cast<double>(timed.bytes);
  const Footprint& footprint = planned_.footprints.front();
  const ModelRunner& runner = stepper_.first_runner();
  const DrafterLimits& drafter = planned_.drafter.limits;
  const int passes = drafter.is_autoregressive() ? drafter.depth : 1;
  RoundCosts costs{.weights_per_byte = static_cast<double>(timed.count) / timed_bytes,
                   .target_bytes = static_cast<double>(footprint.target_round_bytes),
                   .drafter_bytes = static_cast<double>(footprint.drafter_round_bytes) / passes,
                   .target_attention = attention_work(runner.target().decoder, planned_.layout, planned_.ranks())};
  if (const Decoder* decoder = runner.drafter().decoder())
    costs.drafter_attention = attention_work(*decoder, planned_.layout, planned_.ranks());
  // Fewer rows are never slower. A timing that says otherwise is noise, so the timing for more rows replaces it.
  double seconds = INFINITY;
  for (size_t index = kTimedRows.size(); index-- > 0;) {
    seconds = std::min(seconds, matmul_seconds(kTimedRows[index], arithmetic, true));
    costs.seconds_per_byte[index] = seconds / timed_bytes;
  }
  return costs;
}

// The layers whose matmuls are timed. On a card, six run long enough that launch overhead and the L2 cache do not
// distort the time. On a CPU, one is enough.
std::span<const Layer> Autotuner::timed_layers(const ModelRunner& runner) const {
  const std::span<const Layer> layers = runner.target().decoder.layers();
  return layers.first(std::min<size_t>(layers.size(), planned_.spec.placement.devices[0] == kCpuDevice ? 1 : 6));
}

double Autotuner::matmul_seconds(int rows, Arithmetic arithmetic, bool for_rounds) {
  const std::string name =
      concat(pass_name(for_rounds), ": seconds for ", rows, " rows of ", name_of(arithmetic), " matmuls");
  return log_.timing(name, [&] {
    stepper_.on_each_runner([&](ModelRunner& runner) { embed_any_tokens(runner, rows); });
    return best_seconds(
        [&](ModelRunner& runner) { run_feed_forward(runner, timed_layers(runner), rows, {{arithmetic}, for_rounds}); });
  });
}

double Autotuner::attention_seconds(const AttentionShortcuts& shortcuts, bool for_rounds) {
  const int rows = for_rounds ? kRoundRows : std::min(kPrefillRows, planned_.limits.max_chunk);
  return log_.timing(concat(pass_name(for_rounds), ": seconds for attention with ", name_of(shortcuts)), [&] {
    stepper_.on_each_runner([](ModelRunner& runner) { runner.buffers().tables.clear(); });
    return best_seconds([&](ModelRunner& runner) {
      run_full_attention(runner, rows, kLongContext, {{.attention = shortcuts}, for_rounds});
    });
  });
}

// Times a fixed workload, to detect whether another program is slowing the card down. It uses one-token matmuls, which
// are memory-bound and so hardly affected by the card's temperature or power limit.
double Autotuner::yardstick_seconds() const {
  constexpr int kTries = 5;
  stepper_.on_each_runner([](ModelRunner& runner) { embed_any_tokens(runner, 1); });
  return best_seconds(
      [&](ModelRunner& runner) { run_feed_forward(runner, timed_layers(runner), 1, {.for_rounds = true}); }, kTries);
}

// Whether `mode` is accurate enough; false if that cannot be checked. If the KL divergence is over the limit, it is
// compared again after subtracting the KL between two bf16 runs, which is mere rounding noise.
bool Autotuner::stays_close(Context context, const PassMode& mode) {
  if (spec_.skips_checks) return true;
  const std::optional<double> divergence =
      log_.result(concat(kl_name(context, mode.for_rounds), " with ", name_of(mode.shortcuts)),
                  [&] { return calibration_.divergence(context, mode); });
  if (!divergence) return false;
  if (*divergence <= spec_.max_divergence) return true;
  const std::optional<double> noise = control(context, mode.for_rounds);
  return noise && *divergence - *noise <= spec_.max_divergence;
}

std::optional<double> Autotuner::control(Context context, bool for_rounds) {
  return log_.result(concat(kl_name(context, for_rounds), " of bf16 against bf16"),
                     [&] { return calibration_.control(context, for_rounds); });
}

// The best of several runs, because the first loads the kernels, and an idle card takes a while to raise its clocks.
double Autotuner::best_seconds(const std::function<void(ModelRunner&)>& work, int most_tries) const {
  constexpr double kEnoughSeconds = 0.02;
  double best = INFINITY;
  double total = 0;
  for (int tries = 0; tries < 2 || (total < kEnoughSeconds && tries < most_tries); ++tries) {
    const auto start = std::chrono::steady_clock::now();
    stepper_.on_each_runner(work);
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    best = std::min(best, seconds);
    total += tries > 0 ? seconds : 0;
  }
  return best;
}

}  // namespace

AutotuneResult autotune(Stepper& stepper) {
  Autotuner autotuner(stepper);
  const AutotuneSpec& spec = stepper.spec().autotune;
  const bool on_card = stepper.spec().placement.devices[0] != kCpuDevice;
  if (spec.checks_tables && !spec.skips_checks && !autotuner.tables_stay_close())
    return {.measurements = autotuner.measurements()};
  Tuning tuning{{spec.rounds ? *spec.rounds : autotuner.choose_matmuls(true), spec.attention},
                {spec.prefill ? *spec.prefill : autotuner.choose_matmuls(false), spec.attention}};
  // Choose decoding's attention first. Its accuracy check can reuse the long calibration prompt's KV cache, which
  // prefill's check discards.
  if (!spec.rounds) tuning.rounds.attention = autotuner.choose_attention(tuning.rounds.matmuls, true);
  if (!spec.prefill) tuning.prefill.attention = autotuner.choose_attention(tuning.prefill.matmuls, false);
  tuning.fuses_matmuls = on_card && autotuner.fusing_pays(tuning.rounds.matmuls);
  stepper.on_each_runner([&](ModelRunner& runner) { runner.set_tuning(tuning); });
  // The cost model chooses the size of draft trees. On a CPU, drafts that form a chain do not need it.
  if (stepper.planned().drafter.limits.trees || on_card)
    stepper.set_round_costs(autotuner.measure_costs(tuning.rounds.matmuls));
  return {tuning, autotuner.measurements(), stepper.sums_through_host()};
}

}  // namespace ampflash
