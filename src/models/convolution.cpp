#include "models/convolution.h"

namespace ampflash {
namespace {

class Convolved final : public Block {
 public:
  Convolved(std::unique_ptr<Block> inner, const LayerSource& source, const std::string& module)
      : inner_(std::move(inner)), spec_(source.decoder) {
    const int size = 2 * spec_.conv_kernel_size * spec_.hidden_size;
    offset_projection_ = source.replicated(
        source.linear(module + ".kernel_projection", size / spec_.conv_group_size, spec_.hidden_size));
    base_kernels_ = source.loader.gains(source.checkpoint, source.path(module) + ".base_kernel", size);
    offsets_ = source.scratch.take_for_pass<Bf16>(source.scratch.max_rows() * offset_projection_.outputs);
  }

  // The second convolution reads the output of `inner_` with no explicit wait for its all-reduce. That is safe, because
  // all-reduces are asynchronous only in a pass that is split into micro-batches, and a DFlash pass never is.
  void forward(ResidualStream& stream) const override {
    const Pass& pass = stream.pass();
    stream.for_each_micro_batch([&](MicroBatch& batch) {
      batch.forbid_partial_sums();
      batch.matmul(offsets_, batch.normed(), offset_projection_);
    });
    convolve(pass, 0, pass.activations.normed);
    inner_->forward(stream);
    convolve(pass, 1, pass.activations.branch);
  }

  [[nodiscard]] WeightsRead weights_read() const override {
    return inner_->weights_read() += WeightsRead{offset_projection_};
  }
  void list_path_commits(const KvCache& cache, std::vector<CachePlane>& planes) const override {
    inner_->list_path_commits(cache, planes);
  }

 private:
  void convolve(const Pass& pass, int side, Bf16* rows) const {
    const int64_t first = int64_t{side} * spec_.conv_kernel_size * spec_.hidden_size;
    pass.backend().for_cells(pass.sequences.count, spec_.hidden_size,
                             ConvolveBlocks{.x = rows,
                                            .block_rows = pass.sequences.max_rows,
                                            .width = spec_.hidden_size,
                                            .length = spec_.conv_kernel_size,
                                            .group_size = spec_.conv_group_size,
                                            .coefficients = base_kernels_ + first,
                                            .offsets = offsets_ + first / spec_.conv_group_size,
                                            .offset_stride = offset_projection_.outputs});
  }

  std::unique_ptr<Block> inner_;
  const DecoderSpec& spec_;
  // The coefficients for convolving the block's input, then those for its output. Shape: [2][kernel size][hidden size].
  const float* base_kernels_;
  // Computes, from a row's input, the offsets that are added to `base_kernels_` for that row.
  Matrix offset_projection_;
  Bf16* offsets_;
};

}  // namespace

std::unique_ptr<Block> with_convolutions(std::unique_ptr<Block> block, const LayerSource& source,
                                         const std::string& module) {
  if (source.decoder.conv_kernel_size == 0) return block;
  return std::make_unique<Convolved>(std::move(block), source, module);
}

}  // namespace ampflash
