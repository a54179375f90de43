// The dense feed-forward block: down(activation(gate(x)) * up(x)).
#include "models/block.h"
#include "models/source.h"

namespace ampflash {
namespace {

class Mlp final : public FeedForward {
 public:
  Mlp(const LayerSource& source, int width) : activation_(source.decoder.traits().activation) {
    const int hidden = source.decoder.hidden_size;
    const Codec codec = source.decoder.float_codec;
    const Range share = share_of(width, source.shard);
    // The gate and up matrices are merged with their outputs interleaved, so that the matmul's epilogue finds each gate
    // value beside its up value.
    const std::vector<MatrixPart> parts{{source.linear(source.names().gate, width, hidden), share},
                                        {source.linear(source.names().up, width, hidden), share}};
    gate_up_ = source.loader.matrix({parts, Join::kInterleaved, {0, hidden}, codec});
    down_ = source.row_parallel(source.linear(source.names().down, hidden, width), codec);
    activated_ = source.scratch.lease().take<Bf16>(source.scratch.max_rows() * share.count);
  }

  [[nodiscard]] WeightsRead weights_read() const override { return {gate_up_, down_}; }

 private:
  void transform(MicroBatch& batch) const override {
    batch.matmul(activated_, batch.normed(), gate_up_, activation_);
    batch.write_branch(activated_, down_);
  }

  Epilogue activation_;
  Matrix gate_up_;
  Matrix down_;
  Bf16* activated_;
};

}  // namespace

std::unique_ptr<Block> MlpSpec::load(const LayerSource& source) const {
  return std::make_unique<Mlp>(source, source.decoder.intermediate_size * width_factor);
}

}  // namespace ampflash
