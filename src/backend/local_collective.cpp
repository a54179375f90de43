#include "backend/collective.h"

namespace ampflash {
namespace {

class LocalCollective final : public Collective {
 public:
  LocalCollective(Backend& backend, Team& team, int rank) : backend_(backend), team_(team), rank_(rank) {}

  void all_reduce(Bf16* data, int64_t size, bool /*row_invariant*/) override {
    if (team_.size() == 1) return;
    team_.posted[rank_] = data;
    team_.once(rank_, [&] {
      SumPartsArgs args{.part_count = team_.size(), .size = size};
      for (int rank = 0; rank < team_.size(); ++rank) args.parts[rank] = static_cast<Bf16*>(team_.posted[rank]);
      backend_.sum_parts(args);
    });
  }

  // Overlapping all-reduces with compute gains nothing when ranks share a device. It is enabled so that tests on one
  // device cover the code path that several cards use.
  [[nodiscard]] bool overlaps() const override { return team_.size() > 1; }

  void all_gather(void* parts, size_t part_bytes) override {
    team_.posted[rank_] = parts;
    team_.meet();
    for (int peer = 0; peer < team_.size(); ++peer) {
      if (peer == rank_) continue;
      const size_t offset = peer * part_bytes;
      backend_.copy(static_cast<std::byte*>(parts) + offset, static_cast<std::byte*>(team_.posted[peer]) + offset,
                    part_bytes);
    }
    team_.meet();
  }

 private:
  Backend& backend_;
  Team& team_;
  int rank_;
};

}  // namespace

std::unique_ptr<Collective> make_local_collective(Backend& backend, Team& team, int rank) {
  return std::make_unique<LocalCollective>(backend, team, rank);
}

}  // namespace ampflash
