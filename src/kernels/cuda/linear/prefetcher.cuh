#pragma once

#include "kernels/cuda/linear/stage.cuh"
#include "kernels/cuda/linear/work_split.cuh"

namespace ampflash::cuda {

// One thread's share of filling a ring of stages. It runs ahead of the arithmetic by all stages but one, and with
// kManyJobs straight across the ends of jobs.
template <typename StageT, bool kManyJobs>
class Prefetcher {
 public:
  __device__ Prefetcher(const LinearArgs& args, const WorkSplit& split, Job job, int first_step, int steps)
      : remaining_(steps), step_(first_step), strip_(job.strip) {
    const int row = job.row_block * StageT::kRows + own_row();
    weights_ = args.weights.tiles + (int64_t{strip_} * split.steps + step_) * tile_bytes(args) + own_byte();
    row_ = args.x + row * args.x_stride + own_input();
    rows_left_ = args.rows - row;
#pragma unroll 1
    for (; free_stage_ < kLastStage; free_stage_ += StageT::kBytes) fill(args, split);
  }

  // Waits for the next stage, and starts to refill the one before it.
  __device__ __forceinline__ const std::byte* next(const LinearArgs& args, const WorkSplit& split) {
    wait_copies<StageT::kCount - 2>();
    __syncthreads();
    fill(args, split);
    free_stage_ = free_stage_ == kLastStage ? 0 : free_stage_ + StageT::kBytes;
    return ring() + free_stage_;
  }

 private:
  static constexpr int kLastStage = (StageT::kCount - 1) * StageT::kBytes;
  static constexpr int kRowsAtOnce = kLinearThreads / StageT::kRowChunks;

  __device__ static const std::byte* ring() {
    extern __shared__ uint4 chunks[];
    return reinterpret_cast<const std::byte*>(chunks);
  }

  __device__ static int own_byte() { return static_cast<int>(threadIdx.x) * kChunkBytes; }
  __device__ static int own_row() { return static_cast<int>(threadIdx.x / StageT::kRowChunks); }
  __device__ static int own_input() { return static_cast<int>(threadIdx.x % StageT::kRowChunks) * 8; }

  __device__ static int tile_bytes(const LinearArgs& args) {
    return args.weights.format.has_zeros ? StageT::kRowsOffset : StageT::kZerosOffset;
  }

  __device__ __forceinline__ void fill(const LinearArgs& args, const WorkSplit& split) {
    if (remaining_-- > 0) {
      copy_weights(shared_address(ring()) + free_stage_, args);
      copy_rows(shared_address(ring()) + free_stage_, args);
      advance(args, split);
    }
    commit_copies();
  }

  __device__ void copy_weights(uint32_t stage, const LinearArgs& args) const {
    constexpr int kWordRowsAtOnce = kLinearThreads / StageT::kWordRowChunks;
    const int word_row = static_cast<int>(threadIdx.x / StageT::kWordRowChunks);
    const int chunk = static_cast<int>(threadIdx.x % StageT::kWordRowChunks);
#pragma unroll
    for (int first = 0; first < kTileWordRows; first += kWordRowsAtOnce) {
      copy_async(stage + StageT::codes_offset(first + word_row, chunk), weights_ + first * kStripOutputs * 4);
    }
    if (StageT::kGroupSize > 0 && kTileCodeBytes + own_byte() < tile_bytes(args)) {
      copy_async(stage + kTileCodeBytes + own_byte(), weights_ + kTileCodeBytes);
    }
  }

  // Rows and inputs that do not exist become zeros.
  __device__ void copy_rows(uint32_t stage, const LinearArgs& args) const {
    const uint32_t destination = stage + StageT::row_offset(own_row(), own_input() / 8);
    const int rows = step_ * StageT::kInputs + own_input() < args.weights.inputs ? rows_left_ : 0;
    const Bf16* source = row_ + step_ * StageT::kInputs;
#pragma unroll
    for (int first = 0; first < StageT::kRows; first += kRowsAtOnce) {
      if (first + kRowsAtOnce <= StageT::kRows || first + own_row() < StageT::kRows) {
        copy_async_or_zero(destination + first * StageT::kRowBytes, source, first < rows);
      }
      source += kRowsAtOnce * args.x_stride;
    }
  }

  __device__ void advance(const LinearArgs& args, const WorkSplit& split) {
    weights_ += tile_bytes(args);
    if (++step_ < split.steps || !kManyJobs) return;
    step_ = 0;
    if (++strip_ < split.strips) return;
    strip_ = 0;
    weights_ = args.weights.tiles + own_byte();
    row_ += StageT::kRows * args.x_stride;
    rows_left_ -= StageT::kRows;
  }

  int free_stage_ = 0;
  int remaining_;
  int step_;
  int strip_;
  int rows_left_ = 0;  // from this thread's first row on
  const std::byte* weights_ = nullptr;
  const Bf16* row_ = nullptr;
};

}  // namespace ampflash::cuda
