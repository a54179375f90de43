#include "backend/nccl_collective.h"

#include <dlfcn.h>

#include <cstdlib>

namespace ampflash {

// The few entry points used, with the values of nccl.h, which NCCL 2 keeps stable.
struct NcclApi {
  using Communicator = void*;
  struct Id {
    std::array<char, 128> bytes;
  };
  static constexpr int kUint8 = 1;
  static constexpr int kBfloat16 = 9;
  static constexpr int kSum = 0;

  explicit NcclApi(const std::string& path) : library(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (library == nullptr) {
      throw Error(
          concat("several cards need NCCL, which did not load (", dlerror(), "); pip install nvidia-nccl-cu13"));
    }
    find(get_unique_id, "ncclGetUniqueId");
    find(init_rank, "ncclCommInitRank");
    find(abort, "ncclCommAbort");
    find(all_reduce, "ncclAllReduce");
    find(all_gather, "ncclAllGather");
    find(error_string, "ncclGetErrorString");
    find(last_error, "ncclGetLastError");
  }

  template <typename Function>
  void find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) throw Error(concat("this NCCL lacks ", name, "; pip install -U nvidia-nccl-cu13"));
  }

  void check(int status, const char* action) const {
    if (status == 0) return;
    throw Error(concat("NCCL error while ", action, ": ", error_string(status), ". ", last_error(nullptr),
                       " NCCL_DEBUG=INFO shows more; a container needs --ipc=host or a larger --shm-size"));
  }

  void* library;
  int (*get_unique_id)(Id*) = nullptr;
  int (*init_rank)(Communicator*, int size, Id, int rank) = nullptr;
  int (*abort)(Communicator) = nullptr;
  int (*all_reduce)(const void*, void*, size_t count, int type, int operation, Communicator, cudaStream_t) = nullptr;
  int (*all_gather)(const void*, void*, size_t count, int type, Communicator, cudaStream_t) = nullptr;
  const char* (*error_string)(int) = nullptr;
  const char* (*last_error)(Communicator) = nullptr;
};

namespace {

class NcclCollective final : public Collective {
 public:
  NcclCollective(CudaBackend& backend, const NcclGroup& group, int rank, int64_t invariant_size)
      : backend_(backend),
        api_(group.api),
        size_(group.size),
        rank_(rank),
        gathered_(backend.allocate(size_ * invariant_size * sizeof(Bf16))) {
    NcclApi::Communicator communicator = nullptr;
    api_->check(api_->init_rank(&communicator, size_, {group.id}, rank), "connecting the cards");
    // Unlike destroying, aborting does not wait for peers, which may have failed.
    communicator_ = {communicator, api_->abort};
    // NCCL sets links up, and takes their memory, on first use. That must happen before the memory is planned.
    all_reduce(reinterpret_cast<Bf16*>(gathered_.get()), invariant_size, false);
    all_gather(gathered_.get(), invariant_size);
    backend.synchronize();
  }

  void all_reduce(Bf16* data, int64_t size, bool row_invariant) override {
    // A ring adds each stretch of the data in another order. Only a sum of two does not notice.
    if (row_invariant && size_ > 2) {
      gather_and_add(data, size);
      return;
    }
    api_->check(
        api_->all_reduce(data, data, size, NcclApi::kBfloat16, NcclApi::kSum, communicator_.get(), backend_.stream()),
        "adding across cards");
  }

  void all_gather(void* parts, size_t part_bytes) override {
    gather(static_cast<std::byte*>(parts) + rank_ * part_bytes, parts, part_bytes);
  }

 private:
  void gather(const void* own, void* parts, size_t part_bytes) {
    api_->check(api_->all_gather(own, parts, part_bytes, NcclApi::kUint8, communicator_.get(), backend_.stream()),
                "gathering across cards");
  }

  void gather_and_add(Bf16* data, int64_t size) {
    gather(data, gathered_.get(), size * sizeof(Bf16));
    SumPartsArgs args{.part_count = size_, .size = size};
    for (int rank = 0; rank < size_; ++rank) args.parts[rank] = reinterpret_cast<Bf16*>(gathered_.get()) + rank * size;
    args.parts[rank_] = data;
    backend_.sum_parts(args);
  }

  CudaBackend& backend_;
  std::shared_ptr<const NcclApi> api_;
  int size_;
  int rank_;
  Buffer gathered_;
  std::shared_ptr<void> communicator_;
};

}  // namespace

NcclGroup::NcclGroup(const std::string& library, int size) : api(std::make_shared<NcclApi>(library)), size(size) {
  // The ranks find each other over a socket. They are in one process, so it need not face the network.
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  NcclApi::Id unique{};
  api->check(api->get_unique_id(&unique), "starting");
  id = unique.bytes;
}

std::unique_ptr<Collective> make_nccl_collective(CudaBackend& backend, const NcclGroup& group, int rank,
                                                 int64_t invariant_size) {
  return std::make_unique<NcclCollective>(backend, group, rank, invariant_size);
}

}  // namespace ampflash
