#include "autotune/measurement_log.h"

#include <gtest/gtest.h>

namespace ampflash::testing {
namespace {

// A machine on which everything takes `slowdown` times as long as when it is idle.
struct Machine {
  double slowdown = 1;
  int timed = 0;

  MeasurementLog start(const Measurements& known) {
    return {known, [this] { return slowdown; }};
  }
  double time(MeasurementLog& log, const std::string& name, double idle_seconds) {
    return log.timing(name, [&] { return ++timed, idle_seconds * slowdown; });
  }
};

constexpr const char* kYardstick = MeasurementLog::kYardstick;

TEST(MeasurementLog, AnIdleStartReplacesABusyStartsTimingsAndKeepsItsOtherResults) {
  Machine machine{.slowdown = 2};
  MeasurementLog busy = machine.start({});
  EXPECT_EQ(machine.time(busy, "a: seconds", 3), 6);
  EXPECT_EQ(busy.result("KL", [] { return 0.5; }), 0.5);

  machine.slowdown = 1;
  MeasurementLog idle = machine.start(busy.reusable());
  EXPECT_EQ(machine.time(idle, "a: seconds", 3), 3);
  EXPECT_EQ(idle.reusable(), (Measurements{{kYardstick, 1}, {"a: seconds", 3}, {"KL", 0.5}}));
}

TEST(MeasurementLog, ABusyStartUsesAnIdleStartsTimingsAndAddsNone) {
  const Measurements known{{kYardstick, 1}, {"a: seconds", 3}};
  Machine machine{.slowdown = 2};
  MeasurementLog log = machine.start(known);
  EXPECT_EQ(machine.time(log, "a: seconds", 3), 3);
  EXPECT_EQ(machine.timed, 0);
  EXPECT_EQ(machine.time(log, "b: seconds", 4), 8);
  EXPECT_EQ(log.reusable(), known);
}

TEST(MeasurementLog, ATimingDuringABurstOfLoadIsRepeated) {
  Machine machine;
  MeasurementLog log = machine.start({});
  machine.time(log, "a: seconds", 3);
  int attempts = 0;
  EXPECT_EQ(log.timing("b: seconds", [&] { return machine.slowdown = ++attempts == 1 ? 2 : 1.05; }), 1.05);
  EXPECT_EQ(log.reusable(), (Measurements{{kYardstick, 1}, {"a: seconds", 3}, {"b: seconds", 1.05}}));
}

TEST(MeasurementLog, ACheckThatCannotRunLeavesNoResult) {
  MeasurementLog log = Machine{}.start({});
  EXPECT_FALSE(log.result("KL", [] { return std::nullopt; }));
  EXPECT_TRUE(log.reusable().empty());
}

}  // namespace
}  // namespace ampflash::testing
