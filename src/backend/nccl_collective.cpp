#include "backend/nccl_collective.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <thread>

namespace ampflash {

// The NCCL functions that we call, loaded with dlopen. The constants are copied from nccl.h; NCCL 2 keeps them stable.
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

using Communicator = std::shared_ptr<void>;

constexpr std::chrono::seconds kStartLimit{90};
constexpr const char* kBadLinkAdvice =
    "; some machines grant peer access that does not work, so try NCCL_P2P_DISABLE=1";

// Joins the NCCL group, and checks the connection by exchanging known values.
Communicator connect(const NcclGroup& group, int card, int rank) {
  const NcclApi& api = *group.api;
  const Stream stream = make_stream(card);
  NcclApi::Communicator joined = nullptr;
  api.check(api.init_rank(&joined, group.size, {group.id}, rank), "connecting the cards");
  // The deleter is ncclCommAbort, because ncclCommDestroy would wait for the other ranks, which may have failed.
  const Communicator communicator(joined, api.abort);

  // `memory` is small, and is never freed. cudaFree waits for all work on the card, so it would deadlock if another
  // rank on the same card had started a collective that waits for this rank.
  constexpr int kPart = 1 << 16;
  void* memory = nullptr;
  cuda::check(cudaMalloc(&memory, sizeof(Bf16) * kPart * group.size), "trying the link");
  auto* parts = static_cast<Bf16*>(memory);
  std::vector values(kPart * group.size, to_bf16(static_cast<float>(1 + rank)));
  const size_t bytes = values.size() * sizeof(Bf16);
  cuda::check(cudaMemcpyAsync(parts, values.data(), bytes, cudaMemcpyDefault, stream.get()), "trying the link");
  Bf16* own = parts + kPart * rank;
  api.check(api.all_reduce(own, own, kPart, NcclApi::kBfloat16, NcclApi::kSum, joined, stream.get()),
            "trying the link");
  api.check(api.all_gather(own, parts, kPart, NcclApi::kBfloat16, joined, stream.get()), "trying the link");
  cuda::check(cudaStreamSynchronize(stream.get()), "trying the link");
  cuda::check(cudaMemcpyAsync(values.data(), parts, bytes, cudaMemcpyDefault, stream.get()), "trying the link");
  cuda::check(cudaStreamSynchronize(stream.get()), "trying the link");
  const int sum = group.size * (group.size + 1) / 2;
  if (std::ranges::any_of(values, [sum](Bf16 value) { return to_float(value) != static_cast<float>(sum); })) {
    throw Error(concat("the link between the cards delivered wrong values", kBadLinkAdvice));
  }
  return communicator;
}

// NCCL hangs if a rank has failed or a link is dead, so `connect` runs on a detached thread that can be abandoned.
Communicator connect_or_give_up(const NcclGroup& group, const CudaRank& place, int rank) {
  std::packaged_task<Communicator()> task([group, card = place.card, rank] { return connect(group, card, rank); });
  std::future<Communicator> result = task.get_future();
  std::thread(std::move(task)).detach();
  const auto deadline = std::chrono::steady_clock::now() + kStartLimit;
  while (result.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    place.team->throw_if_abandoned();
    if (std::chrono::steady_clock::now() > deadline) {
      throw Error(
          concat("the cards did not reach each other within ", kStartLimit.count(), " seconds", kBadLinkAdvice));
    }
  }
  return result.get();
}

class NcclCollective final : public Collective {
 public:
  NcclCollective(CudaBackend& backend, const NcclGroup& group, int rank, int64_t invariant_size)
      : backend_(backend),
        api_(group.api),
        size_(group.size),
        rank_(rank),
        gathered_(backend.allocate(size_ * invariant_size * sizeof(Bf16))),
        side_stream_(make_stream(backend.place().card, true)),
        communicator_(connect_or_give_up(group, backend.place(), rank)) {}

  void all_reduce(Bf16* data, int64_t size, bool row_invariant) override {
    // NCCL's ring adds each chunk of the data in a different rank order. With three or more ranks, a sum's bits would
    // then depend on its index. So gather all ranks' values, and add them in rank order.
    if (row_invariant && size_ > 2) {
      gather_and_add(data, size);
      return;
    }
    add(data, size, backend_.stream());
  }

  void start_all_reduce(Bf16* data, int64_t size, int lane) override {
    cudaEvent_t event = lanes_.at(lane).get();
    cuda::check(cudaEventRecord(event, backend_.stream()), "adding across cards");
    cuda::check(cudaStreamWaitEvent(side_stream_.get(), event), "adding across cards");
    add(data, size, side_stream_.get());
    cuda::check(cudaEventRecord(event, side_stream_.get()), "adding across cards");
  }

  void finish_all_reduce(int lane) override {
    cuda::check(cudaStreamWaitEvent(backend_.stream(), lanes_.at(lane).get()), "adding across cards");
  }

  [[nodiscard]] bool overlaps() const override { return true; }

  void all_gather(void* parts, size_t part_bytes) override {
    gather(static_cast<std::byte*>(parts) + rank_ * part_bytes, parts, part_bytes);
  }

 private:
  void add(Bf16* data, int64_t size, cudaStream_t stream) {
    api_->check(api_->all_reduce(data, data, size, NcclApi::kBfloat16, NcclApi::kSum, communicator_.get(), stream),
                "adding across cards");
  }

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
  Stream side_stream_;
  std::array<CudaEvent, 2> lanes_{make_event(), make_event()};
  Communicator communicator_;
};

}  // namespace

NcclGroup::NcclGroup(const std::string& library, int size) : api(std::make_shared<NcclApi>(library)), size(size) {
  // NCCL's ranks find each other over a socket. Ours are all in one process, so keep that socket on the loopback
  // interface.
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
