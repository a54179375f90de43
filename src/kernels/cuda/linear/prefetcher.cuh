#pragma once

#include "kernels/cuda/linear/fp16_rows.cuh"
#include "kernels/cuda/linear/int8_rows.cuh"
#include "kernels/cuda/linear/stream_k.cuh"
#include "kernels/cuda/linear/tile_copier.cuh"

namespace ampflash::cuda {

// Prepares a pipeline stage's activations: converts them for fp16 arithmetic, or sums their quantization groups for
// ggml weights that have minimums. Call it after this thread's copies have arrived, and before the block's barrier.
template <typename StageT>
__device__ __forceinline__ void prepare_rows(int stage, const MatrixFormat& format) {
  if constexpr (StageT::kArithmetic == Arithmetic::kFp16) {
    narrow_rows<StageT>(shared_pointer(ring_address() + stage));
  } else if constexpr (HoldsGgml<StageT>) {
    if constexpr (StageT::kMayAddMinimums && !StageT::kInt8Rows) {
      if (StageT::known(format).has_minimums) sum_groups<StageT>(shared_pointer(ring_address() + stage));
    }
  }
}

// Fills the GEMM's cp.async pipeline, a ring buffer of stages in shared memory. While one stage is multiplied, all the
// others are being filled. The copies continue straight into the block's next output tile.
template <typename StageT>
class Prefetcher {
 public:
  // `quantized` holds the activations, if they are multiplied in int8.
  __device__ Prefetcher(const LinearArgs& args, const WorkSplit& split, const std::byte* quantized)
      : args_(args), split_(split), quantized_(quantized), tiles_(args.weights.format) {
    rows_place_ = kept(ring_address() + (kInt8Rows ? StageT::kRowsOffset + own_int8_byte()
                                                   : StageT::row_offset(own_row(), own_input() / 8)));
    if constexpr (!StageT::kTall) x_stride_ = kept(static_cast<int>(args.x_stride));
    enter_next_tile_if_due();
  }

  // Starts the copies into all pipeline stages but the last.
  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (; free_stage_ < kLastStage; free_stage_ += StageT::kBytes) {
      refill();
      advance();
      enter_next_tile_if_due();
    }
  }

  // Waits until the next stage has arrived, and returns its offset. The barrier also makes the previous stage safe to
  // refill.
  [[nodiscard]] __device__ __forceinline__ int wait() const {
    const int stage = next_stage();
    wait_copies<StageT::kCount - 2>();
    prepare_rows<StageT>(stage, args_.weights.format);
    __syncthreads();
    return stage;
  }

  // Starts the copies into the free pipeline stage. They are issued all together, not spread among the reads of shared
  // memory, because ptxas puts three idle instructions before each cp.async that follows such a read.
  __device__ __forceinline__ void refill() const {
    tiles_.copy(free_stage_, weights_, steps_left_ > 0);
    if constexpr (kInt8Rows) {
      copy_int8_rows();
    } else {
      copy_rows();
    }
    commit_copies();
  }

  // Moves on to the next pipeline stage. Call it after refill() and before the next wait().
  __device__ __forceinline__ void release() {
    free_stage_ = next_stage();
    advance();
  }

  // Whether the copies have reached the end of an output tile. If so, call enter_next_tile_if_due() before the next
  // refill(). refill() does not do that itself, so that the GEMM's innermost loop has no branch.
  [[nodiscard]] __device__ bool next_tile_is_due() const { return steps_left_ == 0; }

  __device__ __forceinline__ void enter_next_tile_if_due() {
    if (!next_tile_is_due()) return;
    steps_left_ = -1;  // enter_stretch() leaves it negative if the block has no more work
    enter_stretch();
  }

 private:
  static constexpr bool kInt8Rows = StageT::kInt8Rows;
  static constexpr int kLastStage = (StageT::kCount - 1) * StageT::kBytes;
  static constexpr int kRowsAtOnce = StageT::kThreads / StageT::kRowChunks;

  __device__ static int own_int8_byte() { return static_cast<int>(threadIdx.x * kChunkBytes); }
  __device__ static int own_row() { return static_cast<int>(threadIdx.x / StageT::kRowChunks); }
  __device__ static int own_input() { return static_cast<int>(threadIdx.x % StageT::kRowChunks) * 8; }

  [[nodiscard]] __device__ int next_stage() const {
    return free_stage_ == kLastStage ? 0 : free_stage_ + StageT::kBytes;
  }

  // Rows and inputs past the end of the activations are filled with zeros.
  __device__ void copy_rows() const {
    const int rows = steps_left_ > missing_steps_ ? rows_left_ : 0;
    const std::byte* source = rows_;
#pragma unroll
    for (int first = 0; first < StageT::kRows; first += kRowsAtOnce) {
      if (first + kRowsAtOnce <= StageT::kRows || first + own_row() < StageT::kRows) {
        copy_async_or_zero(free_stage_ + rows_place_ + first * StageT::kRowBytes, source, first < rows);
      }
      source += kRowsAtOnce * (StageT::kTall ? args_.x_stride : x_stride_) * 2;
    }
  }

  __device__ void copy_int8_rows() const {
    constexpr int kBytes = kInt8RowsBytes<StageT>;
    constexpr int kBytesAtOnce = StageT::kThreads * kChunkBytes;
#pragma unroll
    for (int first = 0; first < kBytes; first += kBytesAtOnce) {
      const bool exists = first + kBytesAtOnce <= kBytes || first + own_int8_byte() < kBytes;
      copy_async_if(exists && steps_left_ > 0, free_stage_ + (rows_place_ + first), rows_ + first);
    }
  }

  __device__ __forceinline__ void enter_stretch() {
    const Stretch stretch = stretch_at<StageT>(split_, next_position_);
    if (stretch.steps == 0) return;
    next_position_ += stretch.steps;
    steps_left_ = stretch.steps;
    const auto [panel, row_block] = stretch.job;
    // An SM takes two strips of 128 output channels. If the matrix has an odd number of strips, the last one is loaded
    // twice, and the second copy's results are dropped.
    const int strip = min(StageT::strip_in(panel), args_.weights.strips() - 1);
    const std::byte* tile =
        args_.weights.tiles + (int64_t{strip} * split_.steps + stretch.first_step) * tiles_.tile_bytes();
    weights_ = tile + own_tile_chunk() * kChunkBytes;
    if constexpr (kInt8Rows) {
      rows_ = quantized_ + own_int8_byte() +
              (int64_t{row_block} * split_.steps + stretch.first_step) * kInt8RowsBytes<StageT>;
    } else {
      const int row = row_block * StageT::kRows + own_row();
      const int input = stretch.first_step * StageT::kInputs + own_input();
      rows_ = reinterpret_cast<const std::byte*>(args_.x + row * args_.x_stride + input);
      rows_left_ = args_.rows - row;
      missing_steps_ = input + (stretch.steps - 1) * StageT::kInputs >= args_.weights.inputs;
    }
  }

  __device__ __forceinline__ void advance() {
    weights_ += tiles_.tile_bytes();
    rows_ += kInt8Rows ? kInt8RowsBytes<StageT> : StageT::kRowBytes;
    --steps_left_;
  }

  const LinearArgs& args_;
  const WorkSplit& split_;
  const std::byte* quantized_;
  TileCopier<StageT> tiles_;
  int next_position_ = 0;
  int steps_left_ = 0;  // the steps along K that remain to be copied for the current output tile
  // 1 if this thread's activations in the last step along K lie past the row's end, and otherwise 0.
  int missing_steps_ = 0;
  int free_stage_ = 0;
  // A copy of args_.x_stride, which is slow to read in the fused kernel: its arguments are indexed at run time.
  int x_stride_ = 0;
  int rows_left_ = 0;  // the number of activation rows from this thread's first row to the end
  const std::byte* weights_ = nullptr;
  const std::byte* rows_ = nullptr;
  int rows_place_ = 0;  // the shared-memory address, in pipeline stage 0, to which this thread copies activations
};

}  // namespace ampflash::cuda
