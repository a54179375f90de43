#pragma once

#include <algorithm>
#include <vector>

#include "kernels/operations.h"

namespace ampflash {

// A fused matrix from a GGUF file may consist of parts (such as Q, K and V) of different types. Returns one matmul for
// each part, or none if the matrix has no parts. Run them in order, because one may read the output of the one before.
inline std::vector<LinearArgs> split_by_part(const LinearArgs& args) {
  std::vector<LinearArgs> calls;
  auto* out = static_cast<std::byte*>(args.out);
  for (int index = 0; index < args.weights.part_count; ++index) {
    LinearArgs call = args;
    call.weights = args.weights.part(index);
    if (call.weights.outputs == 0) break;
    call.arithmetic = call.effective_arithmetic();
    call.out = out;
    calls.push_back(call);
    if (!args.weights.parts_are_gate_and_up) out += call.weights.outputs * (args.epilogue == Epilogue::kFloat ? 4 : 2);
  }
  if (!args.weights.parts_are_gate_and_up) return calls;
  // The parts are gate and up. calls[0] writes its plain result to `out`, and calls[1] reads it back to compute
  // activation(gate) * up. Only the kernels for Codec::kGgml can read `out` back, so a part in that codec goes last.
  const bool up_is_last = calls[1].weights.format.codec == Codec::kGgml;
  if (!up_is_last) std::ranges::reverse(calls);
  calls[0].epilogue = Epilogue::kBf16;
  calls[0].partial_sum_stride = 0;
  calls[1].out_holds = up_is_last ? OutHolds::kGate : OutHolds::kUp;
  return calls;
}

}  // namespace ampflash
