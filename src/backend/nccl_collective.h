#pragma once

#include <array>
#include <memory>
#include <string>

#include "backend/collective.h"
#include "backend/cuda_backend.h"

namespace ampflash {

struct NcclApi;

// What the ranks of one group share. NCCL is loaded on demand, so that one card or none can do without it.
struct NcclGroup {
  NcclGroup(const std::string& library, int size);

  std::shared_ptr<const NcclApi> api;
  int size;
  std::array<char, 128> id{};
};

// Returns when every rank has joined and the links have passed a trial.
// Row-invariant sums take at most `invariant_size` elements.
std::unique_ptr<Collective> make_nccl_collective(CudaBackend& backend, const NcclGroup& group, int rank,
                                                 int64_t invariant_size);

}  // namespace ampflash
