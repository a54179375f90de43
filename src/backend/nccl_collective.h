#pragma once

#include <array>
#include <memory>
#include <string>

#include "backend/collective.h"
#include "backend/cuda_backend.h"

namespace ampflash {

struct NcclApi;

// The NCCL library, and the id that a group's ranks share. The library is loaded with dlopen, so that running on one
// card does not need it.
struct NcclGroup {
  NcclGroup(const std::string& library, int size);

  std::shared_ptr<const NcclApi> api;
  int size;
  std::array<char, 128> id{};
};

// Returns when every rank has joined and a test exchange has given the right values. `invariant_size` is the largest
// `size` that Collective::all_reduce will get with `row_invariant` set.
std::unique_ptr<Collective> make_nccl_collective(CudaBackend& backend, const NcclGroup& group, int rank,
                                                 int64_t invariant_size);

}  // namespace ampflash
