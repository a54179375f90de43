#include "backend/cpu_backend.h"

#include <cstdlib>
#include <cstring>

#include "backend/releasable_memory.h"
#include "core/errors.h"
#include "kernels/cpu/operations.h"

namespace ampflash {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, std::shared_ptr<ReleasableMemory> memory) : threads_(threads), memory_(std::move(memory)) {}

  Buffer allocate(size_t bytes) override { return memory_ ? memory_->allocate(bytes) : allocate_staging(bytes); }

  Buffer allocate_staging(size_t bytes) override {
    constexpr size_t kAlignment = 256;
    auto* data = static_cast<std::byte*>(std::aligned_alloc(kAlignment, round_up(bytes + 1, kAlignment)));
    if (data == nullptr) throw Error(concat("the system refused ", bytes, " bytes of memory"));
    return {data, [](std::byte* pointer) { std::free(pointer); }};
  }

  void copy(void* destination, const void* source, size_t bytes) override { std::memcpy(destination, source, bytes); }

  PartialSums linear(const LinearArgs& args) override {
    cpu::linear(args, threads_);
    return {};
  }
  void for_cells(int rows, int columns, const CellTask& task) override {
    cpu::for_cells(rows, columns, task, threads_);
  }
#define AMPFLASH_DEFINE(name, Args) \
  void name(const Args& args) override { cpu::name(args, threads_); }
  AMPFLASH_OPERATIONS(AMPFLASH_DEFINE)
#undef AMPFLASH_DEFINE

 private:
  ThreadPool threads_;
  std::shared_ptr<ReleasableMemory> memory_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads, std::shared_ptr<ReleasableMemory> memory) {
  return std::make_unique<CpuBackend>(threads, std::move(memory));
}

}  // namespace ampflash
