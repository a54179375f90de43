#include "kernels/cuda/host_all_reduce.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kChunkValues = 8;

__device__ int64_t nanoseconds() {
  int64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ volatile uint32_t& flag(HostAllReduceFlag& flag) { return flag.value; }

__device__ void await(const HostAllReduceArgs& args, int peer, uint32_t epoch) {
  const int64_t deadline = nanoseconds() + args.timeout_nanoseconds;
  // Wait until the peer's call counter (epoch) reaches ours. The peer may already be one call ahead, and the counters
  // wrap around, so compare their signed difference.
  for (int polls = 0; static_cast<int32_t>(flag(args.flags->posted[peer][blockIdx.x]) - epoch) < 0; ++polls) {
    // `timed_out` is in host memory, where a read takes a microsecond, so check it rarely.
    if (polls % 64 != 63) continue;
    if (nanoseconds() > deadline) flag(args.flags->timed_out) = 1;
    if (flag(args.flags->timed_out) != 0) break;
  }
  __threadfence_system();
}

// Even and odd calls (epochs) use separate buffers, and two are enough: a rank that starts call e + 2 has seen every
// peer's data for call e + 1, so all peers have finished reading the data of call e. The 1 in the launch
// bounds keeps ptxas from spilling registers on sm_80 in order to fit more blocks on an SM.
__global__ void __launch_bounds__(kThreads, 1) host_all_reduce_kernel(const __grid_constant__ HostAllReduceArgs args) {
  const uint32_t epoch = args.epochs[blockIdx.x] + 1;
  const int64_t rank_chunks = args.capacity / kChunkValues;
  uint4* parts = reinterpret_cast<uint4*>(args.parts) + int64_t{epoch % 2} * args.ranks * rank_chunks;
  auto* data = reinterpret_cast<uint4*>(args.data);
  const int64_t chunks = args.size / kChunkValues;
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  constexpr int64_t kStep = int64_t{kHostAllReduceBlocks} * kThreads;

  for (int64_t chunk = first; chunk < chunks; chunk += kStep) parts[args.rank * rank_chunks + chunk] = data[chunk];
  __threadfence_system();
  __syncthreads();
  const int peer = static_cast<int>(threadIdx.x);
  if (peer == args.rank) {
    flag(args.flags->posted[peer][blockIdx.x]) = epoch;
    args.epochs[blockIdx.x] = epoch;
  }
  __syncwarp();
  if (peer != args.rank && peer < args.ranks) await(args, peer, epoch);
  __syncthreads();

  for (int64_t chunk = first; chunk < chunks; chunk += kStep) {
    float2 sums[kChunkValues / 2]{};
    for (int rank = 0; rank < args.ranks; ++rank) {
      const uint4 part = rank == args.rank ? data[chunk] : __ldcv(parts + rank * rank_chunks + chunk);
      const uint32_t pairs[]{part.x, part.y, part.z, part.w};
#pragma unroll
      for (int i = 0; i < kChunkValues / 2; ++i) {
        sums[i] = {sums[i].x + widen_pair(pairs[i]).x, sums[i].y + widen_pair(pairs[i]).y};
      }
    }
    const auto pair = [&](int i) { return narrow_pair(sums[i].x, sums[i].y); };
    data[chunk] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

}  // namespace

void host_all_reduce(const HostAllReduceArgs& args, const Queue& queue) {
  launch(host_all_reduce_kernel, dim3(kHostAllReduceBlocks), kThreads, queue, args);
}

}  // namespace ampflash::cuda
