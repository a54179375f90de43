// The interface of a decoder layer's sublayers, here called blocks: attention and feed-forward.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "models/residual_stream.h"

namespace ampflash {

// The size of the weights that one forward pass reads, from which the scheduler and `ampflash bench` estimate times.
struct WeightsRead {
  WeightsRead() = default;
  WeightsRead(std::initializer_list<Matrix> matrices) {
    for (const Matrix& matrix : matrices) {
      bytes += matrix.bytes();
      count += int64_t{matrix.inputs} * matrix.outputs;
      max_inputs = std::max(max_inputs, matrix.inputs);
      has_fusable_matrix |= matrix.format.codec == Codec::kInt4 && matrix.ordered_inputs == 0;
    }
  }

  WeightsRead& operator+=(const WeightsRead& other) {
    bytes += other.bytes;
    count += other.count;
    max_inputs = std::max(max_inputs, other.max_inputs);
    has_fusable_matrix |= other.has_fusable_matrix;
    expert_bytes += other.expert_bytes;
    experts = std::max(experts, other.experts);
    chosen_experts = std::max(chosen_experts, other.chosen_experts);
    return *this;
  }

  size_t bytes = 0;
  int64_t count = 0;
  // The largest input width of any of the matrices, which determines the size of the back end's matmul workspace.
  int max_inputs = 0;
  bool has_fusable_matrix = false;  // some matrix is int4 without act-order, so its matmul can join a fused kernel
  // Each token reads only `chosen_experts` of a layer's `experts`, and `bytes` and `count` include only that many. A
  // batch reads more, since its tokens choose different experts. `expert_bytes` is the size of one expert, summed over
  // the layers.
  size_t expert_bytes = 0;
  int experts = 0;
  int chosen_experts = 0;
};

// A sublayer, such as attention or an MLP. Its constructor loads the weights and reserves all buffers. `forward` must
// not allocate or wait for the device, because it may be captured in a CUDA graph.
class Block : NoCopy {
 public:
  virtual ~Block() = default;

  // Reads the normed residual stream, and writes an output that the layer then adds to the stream.
  virtual void forward(ResidualStream& stream) const = 0;

  [[nodiscard]] virtual WeightsRead weights_read() const = 0;

  // Appends to `planes` each KV cache buffer (a plane) that this block writes. After a draft tree is verified, the
  // engine commits the accepted path: in each plane, it moves the accepted tokens' entries to consecutive positions.
  virtual void list_path_commits(const KvCache& /*cache*/, std::vector<CachePlane>& /*planes*/) const {}
};

// A block that transforms each row by itself, and so can finish one micro-batch before it starts the next.
class FeedForward : public Block {
 public:
  void forward(ResidualStream& stream) const override {
    stream.for_each_micro_batch([this](MicroBatch& batch) { transform(batch); });
  }

 private:
  // Computes the block for one micro-batch. It must read `batch.normed()`, and end by calling `batch.write_branch`.
  virtual void transform(MicroBatch& batch) const = 0;
};

}  // namespace ampflash
