#include "backend/copy_all_reduce.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace ampflash {
namespace {

constexpr int kPieces = CopyAllReduceBuffers::kPieces;
constexpr const char* kAction = "adding across cards";

void record(const CudaEvent& event, cudaStream_t stream) { cuda::check(cudaEventRecord(event.get(), stream), kAction); }

// Makes `stream` wait for the latest `record` of the event so far. An event that was never recorded causes no wait.
void await(cudaStream_t stream, const CudaEvent& event) {
  cuda::check(cudaStreamWaitEvent(stream, event.get()), kAction);
}

void copy_piece(void* to, const void* from, size_t bytes, int piece, cudaStream_t stream) {
  const auto piece_bytes = round_up<size_t>(ceil_div<size_t>(bytes, kPieces), 4096);
  const size_t first = piece * piece_bytes;
  if (first >= bytes) return;
  cuda::check(cudaMemcpyAsync(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first,
                              std::min(piece_bytes, bytes - first), cudaMemcpyDefault, stream),
              kAction);
}

}  // namespace

CopyAllReduceBuffers::CopyAllReduceBuffers(Backend& backend, int64_t capacity) : capacity(capacity) {
  for (auto& lane : ends) {
    for (End& end : lane) end.outgoing = backend.allocate_staging(capacity * sizeof(Bf16));
  }
}

CopyAllReduce::CopyAllReduce(CudaBackend& backend, std::shared_ptr<CopyAllReduceBuffers> buffers,
                             std::unique_ptr<Collective> other)
    : backend_(backend),
      rank_(backend.place().rank),
      buffers_(std::move(buffers)),
      send_stream_(make_stream(backend.place().card)),
      receive_stream_(make_stream(backend.place().card)),
      other_(std::move(other)) {
  for (size_t lane = 0; lane < lanes_.size(); ++lane) {
    lanes_[lane].incoming = backend.allocate(buffers_->capacity * sizeof(Bf16));
    lanes_[lane].computed = make_event();
    CopyAllReduceBuffers::End& own = buffers_->ends[lane][rank_];
    for (CudaEvent& event : own.sent) event = make_event();
    own.received = make_event();
  }
  backend.place().team->meet();
}

// All-reduces reuse the same CUDA events. So a rank must queue its waits after the peer has recorded this call's
// events, and before the peer records the next call's. The two host barriers (`meet`) ensure that order without
// blocking on a GPU.
void CopyAllReduce::start_all_reduce(Bf16* data, int64_t size, int lane) {
  if (size > buffers_->capacity) {
    other_->start_all_reduce(data, size, lane);
    return;
  }
  Lane& state = lanes_.at(lane);
  state.data = data;
  state.size = size;
  const CopyAllReduceBuffers::End& own = buffers_->ends[lane][rank_];
  const CopyAllReduceBuffers::End& peer = buffers_->ends[lane][1 - rank_];
  const size_t bytes = size * sizeof(Bf16);

  record(state.computed, backend_.stream());
  await(send_stream_.get(), state.computed);
  // The peer must have fetched the previous message from `own.outgoing` before this one overwrites it.
  await(send_stream_.get(), peer.received);
  for (int piece = 0; piece < kPieces; ++piece) {
    copy_piece(own.outgoing.get(), data, bytes, piece, send_stream_.get());
    record(own.sent[piece], send_stream_.get());
  }
  backend_.place().team->meet();

  // The sum kernel of this lane's previous all-reduce reads `incoming`. It was queued before `computed`, so after this
  // wait `incoming` may be overwritten.
  await(receive_stream_.get(), state.computed);
  for (int piece = 0; piece < kPieces; ++piece) {
    await(receive_stream_.get(), peer.sent[piece]);
    copy_piece(state.incoming.get(), peer.outgoing.get(), bytes, piece, receive_stream_.get());
  }
  record(own.received, receive_stream_.get());
  backend_.place().team->meet();
}

void CopyAllReduce::finish_all_reduce(int lane) {
  Lane& state = lanes_.at(lane);
  Bf16* data = std::exchange(state.data, nullptr);
  if (data == nullptr) {
    other_->finish_all_reduce(lane);
    return;
  }
  const CopyAllReduceBuffers::End& own = buffers_->ends[lane][rank_];
  await(backend_.stream(), own.sent.back());  // the sum overwrites `data`, so all of it must have been sent
  await(backend_.stream(), own.received);
  backend_.sum_parts({{data, reinterpret_cast<Bf16*>(state.incoming.get())}, 2, state.size});
}

// There are two sets of buffers ("lanes"), and each is tested with two all-reduces of different values. So the test
// fails if the second one reads stale data that the first left in host memory.
bool CopyAllReduce::passes_self_test() {
  std::vector<Bf16> values(std::min<int64_t>(buffers_->capacity, 1 << 16));
  const size_t bytes = values.size() * sizeof(Bf16);
  const Buffer data = backend_.allocate(bytes);
  bool right = true;
  for (int repeat = 0; repeat < 4; ++repeat) {
    const auto value = [repeat](size_t index, int factor) {
      return to_bf16(static_cast<float>((index + repeat) % 11 * factor));
    };
    for (size_t index = 0; index < values.size(); ++index) values[index] = value(index, rank_ + 1);
    backend_.copy(data.get(), values.data(), bytes);
    start_all_reduce(reinterpret_cast<Bf16*>(data.get()), std::ssize(values), repeat % 2);
    finish_all_reduce(repeat % 2);
    backend_.copy(values.data(), data.get(), bytes);
    backend_.synchronize();
    for (size_t index = 0; index < values.size(); ++index) right &= values[index].bits == value(index, 3).bits;
  }
  return backend_.place().team->all_agree(rank_, right);
}

}  // namespace ampflash
