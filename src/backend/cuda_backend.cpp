#include "backend/cuda_backend.h"

#include <algorithm>
#include <thread>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/operations.h"

namespace ampflash {

// Gives attention the same signature as the other operations, by passing the queue's scratch memory as its workspace.
void cuda::attention(const AttentionArgs& args, const Queue& queue) { attention(args, queue.scratch, queue); }

namespace {

using cuda::check;

constexpr size_t kCounterBytes = cuda::kCounters * sizeof(uint32_t);

size_t scratch_bytes(const Workload& workload, int multiprocessors) {
  return std::max({cuda::sample_workspace_bytes(workload.sampled_rows, workload.vocab_size),
                   cuda::refine_workspace_bytes(workload.sampled_rows, workload.vocab_size),
                   cuda::linear_scratch_bytes(workload.max_rows, workload.max_inputs),
                   cuda::attention_workspace_bytes(multiprocessors)});
}

}  // namespace

size_t cuda_workspace_bytes(const Workload& workload, int multiprocessors) {
  return cuda::linear_workspace_bytes(multiprocessors) + kCounterBytes + scratch_bytes(workload, multiprocessors);
}

Stream make_stream(int card, bool urgent) {
  check(cudaSetDevice(card), "opening a card");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? -1 : 0), "creating a stream");
  return {stream, cudaStreamDestroy};
}

CudaEvent make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | flags), "creating an event");
  return {event, cudaEventDestroy};
}

CudaBackend::CudaBackend(CudaRank place)
    : place_(std::move(place)),
      queue_{place_.stream.get(),
             place_.multiprocessors > 0 ? place_.multiprocessors : cards().at(place_.card).multiprocessors},
      // Fusing matmuls delays their launches. It is turned off when ranks share a stream, because another rank's
      // kernels could then be launched ahead of a delayed matmul.
      matmuls_(queue_, !place_.shares_stream || place_.team->size() == 1),
      graphs_(*this, *place_.team, place_.rank, place_.shares_stream) {
  bind_thread();
  for (CudaEvent& mark : marks_) mark = make_event();
}

void CudaBackend::bind_thread() { check(cudaSetDevice(place_.card), "opening a card"); }

Buffer CudaBackend::allocate(size_t bytes) {
  if (place_.memory) return place_.memory->allocate(bytes);
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating planned memory, which another program may have taken since");
  return {static_cast<std::byte*>(data), [](std::byte* pointer) { cudaFree(pointer); }};
}

Buffer CudaBackend::allocate_staging(size_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMallocHost(&data, bytes);
  cudaGetLastError();  // clears the error, since the caller may fall back to pageable memory and carry on
  check(status, "allocating pinned host memory");
  return {static_cast<std::byte*>(data), [](std::byte* pointer) { cudaFreeHost(pointer); }};
}

void CudaBackend::allocate_workspace(const Workload& workload) {
  const size_t bytes = cuda_workspace_bytes(workload, queue_.multiprocessors);
  matmuls_.flush();
  workspace_ = allocate(bytes);
  matmuls_.set_workspace(workspace_.get());
  const auto rest = std::span(workspace_.get(), bytes).subspan(cuda::linear_workspace_bytes(queue_.multiprocessors));
  queue_.counters = reinterpret_cast<uint32_t*>(rest.data());
  queue_.scratch = rest.subspan(kCounterBytes);
  check(cudaMemsetAsync(workspace_.get(), 0, bytes, stream()), "clearing the workspace");
}

void CudaBackend::copy(void* destination, const void* source, size_t bytes) {
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream()), "copying");
}

void CudaBackend::mark(Mark mark) {
  check(cudaEventRecord(marks_[static_cast<int>(mark)].get(), stream()), "marking the stream");
}

// Polls instead of blocking, so that it can throw if another rank fails. A blocking wait could hang, because a queued
// collective never finishes without that rank.
void CudaBackend::wait(Mark mark) {
  cudaEvent_t event = marks_[static_cast<int>(mark)].get();
  cudaError_t status = cudaEventQuery(event);
  for (; status == cudaErrorNotReady; status = cudaEventQuery(event)) {
    place_.team->throw_if_abandoned();
    std::this_thread::yield();
  }
  check(status, "running a step");
}

Fence CudaBackend::fence() {
  CudaEvent event = make_event(cudaEventBlockingSync);
  check(cudaEventRecord(event.get(), stream()), "marking the stream");
  return [event = std::move(event), card = place_.card] {
    check(cudaSetDevice(card), "opening a card");
    check(cudaEventSynchronize(event.get()), "running a step");
  };
}

void CudaBackend::copy_now(void* destination, const void* source, size_t bytes) const {
  check(cudaSetDevice(place_.card), "opening a card");
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, cudaStreamPerThread), "copying");
  check(cudaStreamSynchronize(cudaStreamPerThread), "copying");
}

void CudaBackend::begin_capture() {
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "starting a graph");
}

GraphStream::Graph CudaBackend::end_capture() {
  // Drops matmuls whose launch is still delayed for fusing. There are some only if the captured code threw.
  matmuls_.discard();
  cudaGraph_t recorded = nullptr;
  check(cudaStreamEndCapture(stream(), &recorded), "recording a graph");
  const std::shared_ptr<CUgraph_st> owner(recorded, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, recorded), "building a graph");
  Graph graph(executable, cudaGraphExecDestroy);
  check(cudaGraphUpload(executable, stream()), "uploading a graph");
  return graph;
}

bool CudaBackend::launch(const Graph& graph) {
  const cudaError_t status = cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph.get()), stream());
  if (status != cudaErrorMemoryAllocation) check(status, "replaying a graph");
  return status == cudaSuccess;
}

void CudaBackend::clear_error() { cudaGetLastError(); }

const cuda::Queue& CudaBackend::flushed_queue() const {
  matmuls_.flush();
  return queue_;
}

void CudaBackend::replay(const GraphKey& key, const std::function<void()>& body) {
  const auto whole_body = [&] {
    body();
    matmuls_.flush();
  };
  place_.use_graphs ? graphs_.replay(key, whole_body) : body();
}

void CudaBackend::forget_graphs() { graphs_.clear(); }

PartialSums CudaBackend::linear(const LinearArgs& args) { return matmuls_.linear(args); }

void CudaBackend::for_cells(int rows, int columns, const CellTask& task) {
  cuda::for_cells(rows, columns, task, flushed_queue());
}

#define AMPFLASH_DEFINE(name, Args) \
  void CudaBackend::name(const Args& args) { submit(args, cuda::name); }
AMPFLASH_OPERATIONS(AMPFLASH_DEFINE)
#undef AMPFLASH_DEFINE

}  // namespace ampflash
