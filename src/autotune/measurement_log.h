#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "runtime/tuning.h"

namespace ampflash {

// Caches autotuning's measurements by name, and decides which of them later starts may reuse.
//
// Other programs can slow a timing down. To detect that, a fixed short workload (the yardstick) is timed before and
// after each timing, and compared with its usual time, which is saved across starts. If the yardstick ran slower than
// usual, the timing is tried again a few times, and is saved only if one try is undisturbed. If the yardstick ever runs
// clearly faster than usual, then the machine was busy before, and all earlier timings are dropped.
class MeasurementLog {
 public:
  static constexpr const char* kYardstick = "yardstick: seconds";

  // `known` holds the results of an earlier start. Those with ": seconds" in their names are timings. If `known` has no
  // kYardstick entry to check those timings against, they are never dropped.
  MeasurementLog(Measurements known, std::function<double()> time_yardstick);

  double timing(const std::string& name, const std::function<double()>& measure);
  // Returns the known value for `name`, or else calls `measure`, which returns nothing if it cannot run. This is for
  // results that other programs cannot distort, such as a KL divergence, so the yardstick is not timed.
  std::optional<double> result(const std::string& name, const std::function<std::optional<double>()>& measure);

  [[nodiscard]] Measurements reusable() const;

 private:
  double check_yardstick();

  Measurements values_;
  std::function<double()> time_yardstick_;
  std::set<std::string> timings_;
  std::set<std::string> disturbed_;
  std::optional<double> latest_yardstick_;  // the yardstick's last time; empty if other work ran since
  bool has_timed_yardstick_ = false;
};

}  // namespace ampflash
