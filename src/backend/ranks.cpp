#include "backend/ranks.h"

#include <algorithm>
#include <set>

#include "backend/cpu_backend.h"
#include "backend/nccl_collective.h"

namespace ampflash {
namespace {

int checked_size(const std::vector<int>& devices) {
  if (devices.empty() || devices.size() > kMaxRanks) {
    throw Error(concat("--tensor-parallel-size is ", devices.size(), " but must be from 1 to ", kMaxRanks));
  }
  const size_t distinct = std::set(devices.begin(), devices.end()).size();
  if (distinct != 1 && (distinct != devices.size() || std::ranges::min(devices) < 0)) {
    throw Error("--devices must give every rank a card of its own, or all of them the same one");
  }
  return static_cast<int>(devices.size());
}

void check_cards(const std::vector<int>& devices) {
  const std::vector<Card> visible = cards();
  for (const int device : devices) {
    if (device < 0 || device >= std::ssize(visible)) {
      throw Error(concat("there is no card ", device, ": ", visible.size(), " are visible; check --devices"));
    }
    if (visible[device].compute_capability.first < 8) {
      throw Error(concat("card ", device, " (", visible[device].name, ") is older than Ampere; try --device cpu"));
    }
  }
}

}  // namespace

Ranks::Ranks(const Placement& placement, int64_t invariant_size)
    : team_(checked_size(placement.devices)),
      ranks_per_device_(static_cast<int>(std::ranges::count(placement.devices, placement.devices[0]))),
      threads_per_rank_(std::max(1, (placement.threads > 0 ? placement.threads : available_cores()) / size())),
      ranks_(size()),
      threads_(size()) {
  for (int index = 0; index < size(); ++index) ranks_[index].shard = {index, size()};
  if (placement.devices[0] == kCpuDevice) {
    for (Rank& rank : ranks_) rank.backend = make_cpu_backend(threads_per_rank_);
  } else {
    place_on_cards(placement, invariant_size);
  }
  for (Rank& rank : ranks_) {
    if (!rank.collective) rank.collective = make_local_collective(*rank.backend, team_, rank.shard.index);
  }
}

void Ranks::place_on_cards(const Placement& placement, int64_t invariant_size) {
  check_cards(placement.devices);
  const bool use_nccl = placement.force_nccl || ranks_per_device_ < size();
  Stream stream;
  for (int index = 0; index < size(); ++index) {
    if (use_nccl || index == 0) stream = make_stream(placement.devices[index]);
    ranks_[index].backend = std::make_unique<CudaBackend>(CudaRank{.card = placement.devices[index],
                                                                   .stream = stream,
                                                                   .team = &team_,
                                                                   .rank = index,
                                                                   .shares_stream = !use_nccl,
                                                                   .use_graphs = placement.use_graphs});
  }
  if (!use_nccl) return;
  const NcclGroup group(placement.nccl_library, size());
  on_each([&](Rank& rank) {
    auto& backend = dynamic_cast<CudaBackend&>(*rank.backend);
    rank.collective = make_nccl_collective(backend, group, rank.shard.index, invariant_size);
  });
}

Ranks::~Ranks() { disconnect(); }

void Ranks::on_each(const std::function<void(Rank&)>& task) {
  threads_.on_each_thread([&](int index) {
    try {
      ranks_[index].backend->bind_thread();
      task(ranks_[index]);
    } catch (const TeamAbandoned&) {
      return;  // the rank that failed first tells why
    } catch (...) {
      team_.abandon();
      throw;
    }
  });
  team_.throw_if_abandoned();
}

void Ranks::disconnect() {
  threads_.on_each_thread([&](int index) {
    ranks_[index].backend->forget_graphs();  // NCCL outlives the graphs that hold its calls
    ranks_[index].collective.reset();
  });
}

}  // namespace ampflash
