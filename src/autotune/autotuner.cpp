#include "autotune/autotuner.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numbers>

#include "autotune/attention_work.h"
#include "autotune/calibration.h"
#include "autotune/expert_costs.h"
#include "autotune/measurement_log.h"
#include "core/errors.h"

namespace ampflash {
namespace {

// A less accurate option is chosen only if it takes less than this fraction of the more accurate option's time. A
// smaller gain could be noise, since timings vary by a few percent.
constexpr double kWorthwhile = 0.95;
// A shortcut (a lower-precision mode) is judged by its KL divergence from a bf16 run. The control is the KL between two
// bf16 runs that add in different orders, so it measures rounding noise alone. If the control exceeds this value, the
// noise hides a shortcut's effect, and is not subtracted from its KL.
constexpr double kMaxControl = 0.25;
// The limit on a shortcut's KL is raised to allow for the control's statistical error, but by no more than this.
constexpr double kMaxUncertainty = 0.03;
constexpr int kPrefillRows = 1024;
constexpr int kRoundRows = 16;
constexpr int kLongContext = 16384;

enum class Verdict : uint8_t { kPasses, kFails, kUnknown };

const char* pass_name(bool for_rounds) { return for_rounds ? "rounds" : "prefill"; }

std::string kl_name(Context context, bool for_rounds) {
  return concat(pass_name(for_rounds), context == Context::kLong ? ": KL at length" : ": KL");
}

// Returns the fastest of `options` that passes `is_accurate`. `options` is ordered most accurate first, and the first
// needs no check. A less accurate option wins only if it is clearly faster. Checks are slow, so only the current winner
// is checked; if it fails, it is removed and the choice is repeated.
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
  void check_all_matmuls();
  Shortcuts choose_shortcuts(bool for_rounds);
  bool fusing_pays(Arithmetic arithmetic);
  RoundCosts measure_costs(Arithmetic arithmetic);
  [[nodiscard]] Measurements measurements() const { return log_.reusable(); }

 private:
  Arithmetic choose_matmuls(const std::vector<Arithmetic>& options, bool for_rounds);
  [[nodiscard]] std::vector<Arithmetic> matmul_options(bool for_rounds) const;
  [[nodiscard]] std::vector<AttentionShortcuts> attention_options() const;
  [[nodiscard]] std::span<const Layer> timed_layers(const ModelRunner& runner) const;
  double matmul_seconds(int rows, Arithmetic arithmetic, bool for_rounds);
  double head_seconds(int rows);
  double attention_seconds(const AttentionShortcuts& shortcuts, bool for_rounds);
  [[nodiscard]] double yardstick_seconds() const;
  Verdict check(Context context, const PassMode& mode);
  std::optional<double> noise_allowance(Context context, bool for_rounds);
  [[nodiscard]] double best_seconds(const std::function<void(ModelRunner&)>& work, int most_tries = 16) const;

  Stepper& stepper_;
  const PlannedSpec& planned_;
  const AutotuneSpec& spec_;
  MeasurementLog log_;
  Calibration calibration_;
};

// Whether the quantized embedding and LM head are accurate enough. Do not rename the measurement "tables: excess KL",
// which Python looks up by name.
bool Autotuner::tables_stay_close() {
  const auto excess = log_.result("tables: excess KL", [&]() -> std::optional<double> {
    const std::optional<Divergence> embedding = calibration_.embedding_divergence();
    const std::optional<double> head = calibration_.head_divergence();
    if (!embedding || !head) return std::nullopt;
    return std::max(embedding->mean - noise_allowance(Context::kShort, false).value_or(0), 0.0) + *head;
  });
  return excess && *excess <= spec_.max_divergence;
}

void Autotuner::check_all_matmuls() {
  for (const bool for_rounds : {true, false}) {
    for (const Arithmetic arithmetic : matmul_options(for_rounds)) {
      if (arithmetic != Arithmetic::kBf16) check(Context::kShort, {{arithmetic}, for_rounds});
    }
  }
}

// Chooses the matmuls' precision, then attention's shortcuts, which are checked together with those matmuls on a long
// prompt. If that check fails, the matmuls may be the cause, so they are checked alone on the long prompt. If they fail
// too, their precision is ruled out and the choice starts again.
Shortcuts Autotuner::choose_shortcuts(bool for_rounds) {
  std::vector<Arithmetic> options = matmul_options(for_rounds);
  while (true) {
    const Arithmetic matmuls = choose_matmuls(options, for_rounds);
    Verdict latest = Verdict::kUnknown;
    const AttentionShortcuts attention = fastest_accurate(
        attention_options(), [&](AttentionShortcuts each) { return attention_seconds(each, for_rounds); },
        [&](AttentionShortcuts each) {
          latest = check(Context::kLong, {{matmuls, each}, for_rounds});
          return latest == Verdict::kPasses;
        });
    if (latest != Verdict::kFails || matmuls == Arithmetic::kBf16 ||
        check(Context::kLong, {{matmuls}, for_rounds}) != Verdict::kFails) {
      return {matmuls, attention};
    }
    std::erase(options, matmuls);
  }
}

Arithmetic Autotuner::choose_matmuls(const std::vector<Arithmetic>& options, bool for_rounds) {
  // For decoding, compare the total time of three batch sizes. One precision must serve all sizes, or a token's result
  // would depend on the batch size.
  const auto seconds_of = [&](Arithmetic arithmetic) {
    if (!for_rounds) return matmul_seconds(std::min(kPrefillRows, planned_.max_rows()), arithmetic, false);
    return matmul_seconds(1, arithmetic, true) + matmul_seconds(kRoundRows, arithmetic, true) +
           matmul_seconds(2 * kRoundRows, arithmetic, true);
  };
  return fastest_accurate(options, seconds_of, [&](Arithmetic arithmetic) {
    return check(Context::kShort, {{arithmetic}, for_rounds}) == Verdict::kPasses;
  });
}

std::vector<Arithmetic> Autotuner::matmul_options(bool for_rounds) const {
  std::vector options{Arithmetic::kBf16, Arithmetic::kFp16};
  // Without accuracy checks (random weights), never choose int8: real weights might not pass with it.
  if (!spec_.skips_checks) options.push_back(Arithmetic::kInt8);
  if (!spec_.skips_checks && !for_rounds) options.push_back(Arithmetic::kInt8PerToken);
  return options;
}

std::vector<AttentionShortcuts> Autotuner::attention_options() const {
  std::vector<AttentionShortcuts> options{{}, {.fp16_value_sums = true}};
  // Computing Q.K in int8 is a choice only with the int8 cache. With the int4 cache it is always on.
  if (planned_.spec.cache_codec == CacheCodec::kInt8)
    options.insert(options.end(), {{.int8_scores = true}, {.fp16_value_sums = true, .int8_scores = true}});
  return options;
}

// Whether decoding should fuse consecutive matmuls into one kernel. Fusing should be faster on a card where the matmuls
// are memory-bound, and is slightly slower on other cards, so both ways are timed.
bool Autotuner::fusing_pays(Arithmetic arithmetic) {
  const Placement& placement = planned_.spec.placement;
  const bool shares_stream = planned_.ranks() > 1 && !placement.uses_nccl();
  if (shares_stream || !stepper_.first_runner().target().decoder.weights_read().has_fusable_matrix) return false;
  const auto seconds = [&](bool fused) {
    return log_.timing(
        concat("rounds: seconds for ", name_of(arithmetic), " matmuls ", fused ? "fused" : "apart"), [&] {
          stepper_.on_each_runner([&](ModelRunner& runner) {
            runner.buffers().tables.clear();
            embed_any_tokens(runner, kRoundRows);
          });
          return best_seconds([&](ModelRunner& runner) { replay_layers(runner, kRoundRows, arithmetic, fused); });
        });
  };
  return seconds(true) < 0.99 * seconds(false);
}

RoundCosts Autotuner::measure_costs(Arithmetic arithmetic) {
  WeightsRead timed;
  for (const Layer& layer : timed_layers(stepper_.first_runner())) timed += layer.feed_forward().weights_read();
  // A feed-forward block with experts takes a time that depends on its routing, so it cannot give the cost per byte of
  // a dense matmul. A model with experts measures that cost on its LM head instead.
  const bool has_experts = timed.experts > 0;
  if (has_experts) {
    const Target& target = stepper_.first_runner().target();
    timed.bytes = target.head.bytes();
    timed.count = int64_t{target.head.shard_size()} * target.spec.decoder.hidden_size;
  }
  const auto timed_bytes = static_cast<double>(timed.bytes);
  const Footprint& footprint = planned_.footprints.front();
  const ModelRunner& runner = stepper_.first_runner();
  const DrafterLimits& drafter = planned_.drafter.limits;
  const int passes = drafter.is_autoregressive() ? drafter.depth : 1;
  RoundCosts costs{.weights_per_byte = static_cast<double>(timed.count) / timed_bytes,
                   .target_bytes = static_cast<double>(footprint.target_round_bytes),
                   .drafter_bytes = static_cast<double>(footprint.drafter_round_bytes) / passes,
                   .state_bytes = static_cast<double>(planned_.layout.state().matrix_bytes),
                   .target_attention = attention_work(runner.target().decoder, planned_.layout, planned_.ranks()),
                   .rare_token_bytes = static_cast<double>(runner.drafter().rare_token_bytes())};
  if (const Decoder* decoder = runner.drafter().decoder())
    costs.drafter_attention = attention_work(*decoder, planned_.layout, planned_.ranks());
  // A matmul of fewer rows cannot really be slower than one of more rows. So go from the most rows to the fewest, and
  // cap each timing at the one before, to remove noise.
  double seconds = INFINITY;
  for (size_t index = kTimedRows.size(); index-- > 0;) {
    const int rows = kTimedRows[index];
    seconds = std::min(seconds, has_experts ? head_seconds(rows) : matmul_seconds(rows, arithmetic, true));
    costs.seconds_per_byte[index] = seconds / timed_bytes;
  }
  if (has_experts) add_expert_costs(costs, stepper_, log_);
  return costs;
}

// The layers whose matmuls are timed. On a GPU, six layers run long enough that launch overhead and the L2 cache do not
// distort the time. On a CPU, one layer is enough.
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

double Autotuner::head_seconds(int rows) {
  return log_.timing(concat("rounds: seconds for ", rows, " rows of the head"), [&] {
    stepper_.on_each_runner([&](ModelRunner& runner) { embed_any_tokens(runner, rows); });
    return best_seconds([&](ModelRunner& runner) { run_head(runner, rows); });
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

// Whether `mode` is accurate enough: its KL from bf16, less rounding noise, must be at most `max_divergence`. The noise
// is measured only if the KL alone exceeds that limit.
Verdict Autotuner::check(Context context, const PassMode& mode) {
  if (spec_.skips_checks) return Verdict::kPasses;
  const std::optional<double> divergence =
      log_.result(concat(kl_name(context, mode.for_rounds), " with ", name_of(mode.shortcuts)), [&] {
        const std::optional<Divergence> found = calibration_.divergence(context, mode);
        return found ? std::optional(found->mean) : std::nullopt;
      });
  if (!divergence) return Verdict::kUnknown;
  if (*divergence <= spec_.max_divergence) return Verdict::kPasses;
  const std::optional<double> noise = noise_allowance(context, mode.for_rounds);
  if (!noise) return Verdict::kUnknown;
  return *divergence - *noise <= spec_.max_divergence ? Verdict::kPasses : Verdict::kFails;
}

// How much of a measured KL may be mere rounding noise: the KL between two bf16 runs (the control), plus two standard
// errors of a difference between two such KLs. Empty if the control cannot be measured, or exceeds kMaxControl.
std::optional<double> Autotuner::noise_allowance(Context context, bool for_rounds) {
  std::optional<Divergence> control;
  const auto part = [&](const char* name, double Divergence::* field) {
    return log_.result(concat(kl_name(context, for_rounds), name), [&]() -> std::optional<double> {
      if (!control) control = calibration_.control(context, for_rounds);
      return control ? std::optional(*control.*field) : std::nullopt;
    });
  };
  const std::optional<double> mean = part(" of bf16 against bf16", &Divergence::mean);
  const std::optional<double> error = part(" of bf16 against bf16, standard error", &Divergence::standard_error);
  if (!mean || !error || !(*mean <= kMaxControl)) return std::nullopt;
  return *mean + std::min(2 * std::numbers::sqrt2 * *error, kMaxUncertainty);
}

// The shortest time of several runs of `work`. Early runs are slow, because the first loads the kernels, and an idle
// card takes a while to raise its clocks.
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
  if (spec.only_checks) {
    autotuner.check_all_matmuls();
    return {.measurements = autotuner.measurements()};
  }
  Tuning tuning{spec.rounds ? Shortcuts{*spec.rounds, spec.attention} : autotuner.choose_shortcuts(true),
                spec.prefill ? Shortcuts{*spec.prefill, spec.attention} : autotuner.choose_shortcuts(false)};
  tuning.fuses_matmuls = on_card && autotuner.fusing_pays(tuning.rounds.matmuls);
  stepper.on_each_runner([&](ModelRunner& runner) { runner.set_tuning(tuning); });
  // The scheduler uses a cost model to choose how many tokens to draft. Measuring it is slow on a CPU, so there it is
  // measured only for a drafter of trees, which cannot do without it.
  if (stepper.planned().drafter.limits.trees || on_card)
    stepper.set_round_costs(autotuner.measure_costs(tuning.rounds.matmuls));
  return {tuning, autotuner.measurements(), stepper.sums_through_host()};
}

}  // namespace ampflash
