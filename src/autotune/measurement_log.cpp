#include "autotune/measurement_log.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/start_progress.h"

namespace ampflash {
namespace {

// One timing counts as slower than another only if their ratio exceeds this, since even an idle card's timings vary by
// a few percent.
constexpr double kClearlySlower = 1.1;
constexpr int kAttempts = 3;

}  // namespace

MeasurementLog::MeasurementLog(Measurements known, std::function<double()> time_yardstick)
    : values_(std::move(known)), time_yardstick_(std::move(time_yardstick)) {
  if (!values_.contains(kYardstick)) return;
  for (const auto& [name, value] : values_) {
    if (name != kYardstick && name.find(": seconds") != std::string::npos) timings_.insert(name);
  }
}

double MeasurementLog::timing(const std::string& name, const std::function<double()>& measure) {
  if (!has_timed_yardstick_ && !timings_.empty()) check_yardstick();
  if (values_.contains(name)) return values_[name];
  double seconds = INFINITY;
  bool is_disturbed = true;
  for (int attempt = 0; attempt < kAttempts && is_disturbed; ++attempt) {
    const double before = latest_yardstick_ ? *latest_yardstick_ : check_yardstick();
    seconds = std::min(seconds, measure());
    const double after = check_yardstick();
    is_disturbed = std::max(before, after) > kClearlySlower * values_[kYardstick];
  }
  if (is_disturbed) disturbed_.insert(name);
  timings_.insert(name);
  ++start_progress.measurements;
  return values_[name] = seconds;
}

std::optional<double> MeasurementLog::result(const std::string& name,
                                             const std::function<std::optional<double>()>& measure) {
  if (values_.contains(name)) return values_[name];
  const std::optional<double> value = measure();
  latest_yardstick_.reset();
  ++start_progress.measurements;
  if (value) values_[name] = *value;
  return value;
}

Measurements MeasurementLog::reusable() const {
  Measurements kept = values_;
  for (const std::string& name : disturbed_) kept.erase(name);
  return kept;
}

double MeasurementLog::check_yardstick() {
  const double seconds = time_yardstick_();
  has_timed_yardstick_ = true;
  latest_yardstick_ = seconds;
  double& usual = values_.try_emplace(kYardstick, seconds).first->second;
  if (usual > kClearlySlower * seconds) {
    usual = seconds;
    for (const std::string& name : std::exchange(timings_, {})) values_.erase(name);
    disturbed_.clear();
  }
  return seconds;
}

}  // namespace ampflash
