#include "backend/ranks.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "backend/copy_all_reduce.h"
#include "backend/cpu_backend.h"
#include "backend/deferred_backend.h"
#include "backend/host_all_reduce.h"
#include "backend/nccl_collective.h"
#include "backend/peer_copy.h"
#include "backend/releasable_memory.h"

namespace ampflash {
namespace {

// The ratio of the largest all-reduce in prefill (1,024 tokens) to the largest in decoding (128 tokens).
constexpr int kRoundsInMicroBatch = 8;

std::shared_ptr<ReleasableMemory> releasable_memory(int device) {
  return std::make_shared<ReleasableMemory>(device == kCpuDevice ? host_virtual_memory() : card_virtual_memory(device));
}

}  // namespace

Ranks::Ranks(const Placement& placement, int64_t invariant_size)
    : team_(static_cast<int>(placement.devices.size())),
      threads_per_rank_(std::max(1, (placement.threads > 0 ? placement.threads : available_cores()) / size())),
      ranks_(size()),
      threads_(size()) {
  std::vector<std::shared_ptr<ReleasableMemory>> memories(size());
  for (int index = 0; index < size(); ++index) {
    ranks_[index].shard = {index, size()};
    if (placement.sleep_mode) ranks_[index].memory = memories[index] = releasable_memory(placement.devices[index]);
  }
  const char* defer = std::getenv("AMPFLASH_TEST_DEFERRED_CPU");
  if (placement.devices[0] != kCpuDevice) {
    place_on_cards(placement, invariant_size);
  } else if (defer != nullptr && std::string_view(defer) == "1") {
    auto backends = make_deferred_backends(team_, threads_per_rank_ * size(), placement.use_graphs, memories);
    for (Rank& rank : ranks_) rank.backend = std::move(backends[rank.shard.index]);
  } else {
    for (Rank& rank : ranks_) rank.backend = make_cpu_backend(threads_per_rank_, rank.memory);
  }
  for (Rank& rank : ranks_) {
    if (!rank.collective) rank.collective = make_local_collective(*rank.backend, team_, rank.shard.index);
  }
}

void Ranks::place_on_cards(const Placement& placement, int64_t invariant_size) {
  const bool use_nccl = placement.uses_nccl();
  const int multiprocessors = common_multiprocessors(placement.devices, cards());
  Stream stream;
  for (int index = 0; index < size(); ++index) {
    if (use_nccl || index == 0) stream = make_stream(placement.devices[index]);
    ranks_[index].backend = std::make_unique<CudaBackend>(CudaRank{.card = placement.devices[index],
                                                                   .stream = stream,
                                                                   .team = &team_,
                                                                   .rank = index,
                                                                   .shares_stream = !use_nccl,
                                                                   .use_graphs = placement.use_graphs,
                                                                   .multiprocessors = multiprocessors,
                                                                   .memory = ranks_[index].memory});
  }
  if (!use_nccl) return;
  // With peer access, NCCL may register the buffers that a graph uses. It would then keep their memory during sleep,
  // and use that old memory after it.
  if (placement.sleep_mode) setenv("NCCL_GRAPH_REGISTER", "0", 1);
  const NcclGroup group(placement.nccl_library, size());
  on_each([&](Rank& rank) {
    auto& backend = dynamic_cast<CudaBackend&>(*rank.backend);
    rank.collective = make_nccl_collective(backend, group, rank.shard.index, invariant_size);
  });
  if (!placement.try_host_all_reduce) return;
  // CopyAllReduce is only for two cards without peer-to-peer access. With that access, or with more cards, NCCL moves
  // fewer bytes through host memory than such copies would.
  if (size() == 2 && !grants_peer_access(placement.devices[0], placement.devices[1]))
    add_copy_all_reduce(kRoundsInMicroBatch * invariant_size);
  const auto buffers = std::make_shared<HostAllReduceBuffers>(*ranks_[0].backend, size(), invariant_size);
  on_each([&](Rank& rank) {
    auto combined =
        std::make_unique<HostAllReduce>(dynamic_cast<CudaBackend&>(*rank.backend), buffers, std::move(rank.collective));
    HostAllReduce& host = *combined;
    rank.collective = std::move(combined);
    const bool chosen = host.choose();
    if (rank.shard.index == 0) sums_through_host_ = chosen;
  });
}

void Ranks::add_copy_all_reduce(int64_t capacity) {
  std::shared_ptr<CopyAllReduceBuffers> buffers;
  try {
    buffers = std::make_shared<CopyAllReduceBuffers>(*ranks_[0].backend, capacity);
  } catch (const Error&) {
    return;  // no more memory can be pinned, as happens under WSL2, so NCCL does prefill's all-reduces
  }
  on_each([&](Rank& rank) {
    auto combined =
        std::make_unique<CopyAllReduce>(dynamic_cast<CudaBackend&>(*rank.backend), buffers, std::move(rank.collective));
    CopyAllReduce& copying = *combined;
    rank.collective = std::move(combined);
    if (!copying.passes_self_test())
      throw Error("copies between the cards delivered wrong values; try --disable-custom-all-reduce");
  });
}

Ranks::~Ranks() { disconnect(); }

void Ranks::on_each(const std::function<void(Rank&)>& task) {
  threads_.on_each_thread([&](int index) {
    try {
      ranks_[index].backend->bind_thread();
      task(ranks_[index]);
    } catch (const TeamAbandoned&) {
      return;  // the rank that failed first throws the real error
    } catch (...) {
      team_.abandon();
      throw;
    }
  });
  team_.throw_if_abandoned();
}

void Ranks::disconnect() {
  threads_.on_each_thread([&](int index) {
    ranks_[index].backend->forget_graphs();  // an NCCL communicator must outlive the graphs that use it
    ranks_[index].collective.reset();
  });
}

}  // namespace ampflash
