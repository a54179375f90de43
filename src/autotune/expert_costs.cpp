#include "autotune/expert_costs.h"

#include <algorithm>

#include "core/errors.h"

namespace ampflash {
namespace {

// The means over several rounds of one request.
struct TimedRound {
  double seconds = 0;
  double experts = 0;  // how many distinct experts a layer read
};

// Times the rounds of one request that verifies `max_drafts` draft tokens a round. For any `max_drafts` above 0,
// `judges_drafter` gives the round the rows of a full-length chain, but unused rows are not routed to experts. So two
// such timings differ only by the cost of the extra experts.
TimedRound run_rounds(Stepper& stepper, int max_drafts) {
  constexpr int kWarmUpRounds = 3;  // the first ones load kernels and record graphs
  constexpr int kTimedRounds = 6;
  const Request request{.prompt = {0},
                        .max_tokens = stepper.plan().max_model_len,
                        .temperature = 1,
                        .max_drafts = max_drafts,
                        .judges_drafter = true,
                        .cache_salt = "round costs"};
  stepper.reset_stats();
  stepper.add(request);
  while (!stepper.idle() && stepper.stats().rounds < kWarmUpRounds) stepper.step();
  stepper.reset_stats();
  while (!stepper.idle() && stepper.stats().rounds < kTimedRounds) stepper.step();
  const Stats stats = stepper.stats();
  stepper.cancel(request.id);
  while (!stepper.idle()) stepper.step();
  stepper.reset_stats();
  const auto rounds = static_cast<double>(std::max<int64_t>(stats.rounds, 1));
  return {stats.round_seconds / rounds, stats.distinct_experts / rounds};
}

TimedRound time_round(Stepper& stepper, MeasurementLog& log, int max_drafts) {
  const CheckedSpec& checked = stepper.planned();
  // Logged measurements may be reused by a later start with another drafter. So the measurement's name includes the
  // drafter's depth and size.
  const std::string round = concat(" with ", max_drafts, " of ", checked.drafter.limits.depth, " drafts from ",
                                   stepper.planned().footprints.front().drafter_round_bytes, " bytes");
  std::optional<TimedRound> timed;
  const double seconds = log.timing("rounds: seconds" + round, [&] {
    timed = run_rounds(stepper, max_drafts);
    return timed->seconds;
  });
  const std::optional<double> experts =
      log.result("rounds: experts" + round, [&] { return (timed ? *timed : run_rounds(stepper, max_drafts)).experts; });
  return {seconds, experts.value_or(0)};
}

}  // namespace

void add_expert_costs(RoundCosts& costs, Stepper& stepper, MeasurementLog& log) {
  // If two rounds differ by fewer experts than this, the difference of their times is mostly noise.
  constexpr double kFewestExtraExperts = 2;
  // Used if the timings cannot give an expert's cost: its time per byte is then this multiple of a large matrix's.
  constexpr double kUsualSlowdown = 1.4;
  const ModelRunner& runner = stepper.first_runner();
  const WeightsRead target = runner.target().decoder.weights_read();
  const DrafterLimits& drafter = stepper.planned().drafter.limits;
  const double at_full_speed = static_cast<double>(target.expert_bytes) * costs.seconds_per_byte.front();
  double per_expert = kUsualSlowdown * at_full_speed;

  costs.target_overhead = std::max(0.0, time_round(stepper, log, 0).seconds - costs.seconds(1, 1, {}, 0));
  if (const Decoder* decoder = runner.drafter().decoder()) {
    const TimedRound one = time_round(stepper, log, 1);
    const TimedRound all = time_round(stepper, log, drafter.depth);
    if (all.experts >= one.experts + kFewestExtraExperts)
      per_expert = std::max(at_full_speed, (all.seconds - one.seconds) / (all.experts - one.experts));

    const int rows = 1 + drafter.depth;
    DraftWork work = draft_work(drafter, 1, rows);
    if (drafter.is_autoregressive()) work.rows = 1;  // the timed rounds draft one token a pass, not a beam
    const double explained = costs.seconds(1, rows, work, 0) + per_expert * (one.experts - target.chosen_experts);
    costs.drafter_overhead = std::max(0.0, one.seconds - explained) / work.passes;
    costs.seconds_per_drafter_expert = per_expert * static_cast<double>(decoder->weights_read().expert_bytes) /
                                       static_cast<double>(target.expert_bytes);
  }
  costs.seconds_per_target_expert = per_expert;
  costs.expert_spread = {target.experts, target.chosen_experts};
}

}  // namespace ampflash
