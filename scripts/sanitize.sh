#!/usr/bin/env bash
# Runs the kernel tests under compute-sanitizer, which comes with the CUDA toolkit. It needs a card.
set -euo pipefail
tests=${1:-"$(dirname "$0")/../build/native/tests/cpp"}
check() {
  compute-sanitizer --error-exitcode 1 --tool "$1" "$tests/$2" --gtest_brief=1 --gtest_filter="$3"
}
for tool in memcheck racecheck; do
  check $tool engine_tests '*/CudaAs3090:-*SamplesFollow*'
  check $tool attention_tests '*EveryKernel*Gpu'
done
