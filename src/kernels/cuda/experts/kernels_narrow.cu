// The grouped matmul for prefill, in fp16 and int8. A GeForce card's tensor cores run both faster than bf16.
#include "kernels/cuda/experts/grouped_matmul.cuh"
#include "kernels/cuda/experts/launchers.cuh"

namespace ampflash::cuda {
namespace {

template <Arithmetic kArithmetic>
__global__ void __launch_bounds__(kExpertThreads, 3) grouped_kernel(const __grid_constant__ GroupedMatmul matmul) {
  const BlockBatch batch(matmul, blockIdx.x);
  if (batch.rows > 0) multiply_int4<kArithmetic, ExpertBatch::kMostRows>(matmul, batch);
}

__global__ void __launch_bounds__(kExpertThreads, 2) ggml_int8_kernel(const __grid_constant__ GroupedMatmul matmul) {
  const BlockBatch batch(matmul, blockIdx.x);
  if (batch.rows > 0) multiply_ggml<Arithmetic::kInt8, ExpertBatch::kMostRows>(matmul, batch);
}

// A warp quantizes kWarpInputs inputs of one row, and stores them in the order in which the matmul's lanes read them.
template <typename StageT>
__global__ void __launch_bounds__(kExpertThreads)
    quantize_kernel(const __grid_constant__ LinearArgs args, int steps, std::byte* quantized) {
  constexpr int kGroupSize = StageT::kGroupSize;
  const auto row = static_cast<int>(blockIdx.x * kExpertWarps + threadIdx.x / kWarpSize);
  const auto input = static_cast<int>(blockIdx.y * kWarpInputs + threadIdx.x % kWarpSize * 8);
  if (row >= args.rows) return;
  const uint4 pairs = load_own_inputs<StageT>(args, row, input);
  const float scale = int8_scale(warp_reduce<kGroupSize / 8>(greatest_magnitude(pairs), Max{}));
  if (input >= steps * StageT::kInputs) return;
  std::byte* tile =
      quantized + (int64_t{row} * steps + input / StageT::kInputs) * (StageT::kInputs + sizeof(Int8Groups));
  auto& groups = *reinterpret_cast<Int8Groups*>(tile + StageT::kInputs);
  const int slab = input % StageT::kInputs / kSlabInputs;
  const int quarter = input % kSlabInputs / 8;
  const int place = (slab / StageT::kInt8Slabs * 4 + quarter) * StageT::kInt8Slabs + slab % StageT::kInt8Slabs;
  const uint2 codes = int8_codes(pairs, scale);
  store_as(tile + 8 * place, codes);
  if constexpr (kHasGroupSums<StageT>) groups.sums[slab] = group_sum(codes, scale);
  if (input % kGroupSize == 0) groups.scales[input % StageT::kInputs / kGroupSize] = scale;
}

template <int kGroupSize>
using Int4Stage = Stage<Codec::kInt4, kGroupSize, true, Arithmetic::kInt8, ExpertBatch::kMostRows>;
template <bool kWide>
using Int8GgmlStage = GgmlStage<kWide, Arithmetic::kInt8, ExpertBatch::kMostRows>;

auto quantize_kernel_for(const MatrixFormat& format) {
  if (format.codec == Codec::kGgml)
    return format.ggml.is_wide() ? quantize_kernel<Int8GgmlStage<true>> : quantize_kernel<Int8GgmlStage<false>>;
  return format.group_size == 128  ? quantize_kernel<Int4Stage<128>>
         : format.group_size == 64 ? quantize_kernel<Int4Stage<64>>
                                   : quantize_kernel<Int4Stage<32>>;
}

}  // namespace

void launch_fp16(const GroupedMatmul& matmul, const Queue& queue) {
  launch<kExpertSharedBytes>(grouped_kernel<Arithmetic::kFp16>, dim3(matmul.blocks), kExpertThreads, queue, matmul);
}

void launch_int8(GroupedMatmul matmul, int x_rows, std::byte* quantized, const Queue& queue) {
  const Matrix& weights = matmul.weights;
  launch(quantize_kernel_for(weights.format),
         dim3(ceil_div(x_rows, kExpertWarps), ceil_div(weights.inputs, kWarpInputs)), kExpertThreads, queue,
         {.x = static_cast<const Bf16*>(matmul.x), .x_stride = weights.inputs, .rows = x_rows, .weights = weights},
         matmul.steps, quantized);
  matmul.x = quantized;
  launch<kExpertSharedBytes>(
      weights.format.codec == Codec::kGgml ? ggml_int8_kernel : grouped_kernel<Arithmetic::kInt8>, dim3(matmul.blocks),
      kExpertThreads, queue, matmul);
}

}  // namespace ampflash::cuda
