// Locates one sequence's data in a call of Gated DeltaNet (see kernels/delta_net.h), for the CPU and CUDA kernels.
#pragma once

#include "kernels/delta_net.h"

namespace ampflash {

// A token's "index" is 0 for the sequence's first row in this call. Earlier tokens, which are read from the log, have
// negative indices.
struct DeltaSequence {
  AMPFLASH_HOST_DEVICE DeltaSequence(const DeltaNetArgs& args, int sequence)
      : args(args),
        extent(sequence_extent(args.sequences, sequence)),
        first(args.advances[sequence].from - extent.prefix()),
        stored_end(args.advances[sequence].to - extent.prefix()),
        state(args.cache.state(sequence)) {}

  [[nodiscard]] AMPFLASH_HOST_DEVICE bool exists(int index) const { return extent.prefix() + index >= 0; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool has_stored_matrices() const { return exists(first - 1); }
  // The index of the first row that this call must write to the log. Later calls replay the rows from `stored_end` on,
  // and their convolution also reads the kDeltaHistory rows before those.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int first_logged_row() const { return std::max(0, stored_end - kDeltaHistory); }

  [[nodiscard]] AMPFLASH_HOST_DEVICE float* matrix(int head) const {
    return reinterpret_cast<float*>(state) + head * kDeltaHeadDim * kDeltaHeadDim;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE Bf16* log_entry(int index) const {
    const int entry = (extent.prefix() + index) % args.cache.table.page_tokens;
    return reinterpret_cast<Bf16*>(state + args.shape.matrix_bytes()) + entry * args.shape.log_width();
  }
  // Points to a row's inputs: q, k and v before the convolution, and then the output gate z.
  [[nodiscard]] AMPFLASH_HOST_DEVICE const Bf16* row_inputs(int index) const {
    return args.inputs + row(index) * (args.shape.channels() + args.shape.value_width());
  }
  // Like row_inputs(), but `index` may be negative. Such a token comes from the log, and has no z.
  [[nodiscard]] AMPFLASH_HOST_DEVICE const Bf16* inputs(int index) const {
    return index < 0 ? log_entry(index) : row_inputs(index);
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE const Bf16* gates(int index) const {
    return index < 0 ? log_entry(index) + args.shape.channels() : args.gates + row(index) * args.shape.gate_width();
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE Bf16* out(int index) const {
    return args.out + row(index) * args.shape.value_width();
  }
  // Bit j is set if row j is row `index` or one of its ancestors. Only for rounds.
  [[nodiscard]] AMPFLASH_HOST_DEVICE uint32_t path(int index) const {
    return args.ancestors == nullptr ? low_bits(index + 1) : args.ancestors[row(index)];
  }

  const DeltaNetArgs& args;
  SequenceExtent extent;
  int first;       // before the call, the stored state matrix S includes the tokens with index < first
  int stored_end;  // after the call, it includes those with index < stored_end
  std::byte* state;

 private:
  [[nodiscard]] AMPFLASH_HOST_DEVICE int64_t row(int index) const { return extent.first_row + index; }
};

// Where one value head's data starts. q, k, v and the output gate z are offsets into a token's inputs. a and b are
// offsets into its gates: the decay is computed from the value at a, and the update's strength (beta) from that at b.
struct DeltaColumns {
  constexpr DeltaColumns(DeltaNetShape shape, int head)
      : key_head(head / (shape.value_heads / shape.key_heads)),
        is_first_of_key_head(head % (shape.value_heads / shape.key_heads) == 0),
        q(key_head * kDeltaHeadDim),
        k(q + shape.key_heads * kDeltaHeadDim),
        v((2 * shape.key_heads + head) * kDeltaHeadDim),
        z(v + shape.value_width()),
        a(head),
        b(shape.value_heads + head) {}

  int key_head;
  bool is_first_of_key_head;
  int q;
  int k;
  int v;
  int z;
  int a;
  int b;
};

}  // namespace ampflash
