#include "backend/cpu_backend.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>

#include "core/errors.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/operations.h"

namespace ampflash {
namespace {

// Unlike the count of free pages, this includes the file cache that the kernel would give up.
int64_t available_memory(int64_t otherwise) {
  std::ifstream info("/proc/meminfo");
  std::string name;
  for (int64_t kibibytes = 0; info >> name >> kibibytes; info.ignore(std::numeric_limits<int>::max(), '\n')) {
    if (name == "MemAvailable:") return kibibytes * 1024;
  }
  return otherwise;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  [[nodiscard]] DeviceMemory memory() const override {
    const int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return {"the CPU", true, total, available_memory(total)};
  }

  Buffer allocate(size_t bytes) override {
    constexpr size_t kAlignment = 256;
    auto* data = static_cast<std::byte*>(std::aligned_alloc(kAlignment, round_up(bytes + 1, kAlignment)));
    if (data == nullptr) throw Error(concat("the system refused ", bytes, " bytes of memory"));
    return {data, [](std::byte* pointer) { std::free(pointer); }};
  }

  Buffer allocate_staging(size_t bytes) override { return allocate(bytes); }
  void copy(void* destination, const void* source, size_t bytes) override { std::memcpy(destination, source, bytes); }

  void embed(const EmbedArgs& args) override { cpu::embed(args); }
  void linear(const LinearArgs& args) override { cpu::linear(args, threads_); }
  void add_norm(const AddNormArgs& args) override { cpu::add_norm(args, threads_); }
  void rotate(const RotateArgs& args) override { cpu::rotate(args, threads_); }
  void attention(const AttentionArgs& args) override { cpu::attention(args, threads_); }
  void sum_parts(const SumPartsArgs& args) override { cpu::sum_parts(args); }
  void sample(const SampleArgs& args) override { cpu::sample(args, threads_); }
  void place_drafts(const PlaceDraftsArgs& args) override { cpu::place_drafts(args); }
  void accept(const AcceptArgs& args) override { cpu::accept(args); }

 private:
  ThreadPool threads_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) { return std::make_unique<CpuBackend>(threads); }

}  // namespace ampflash
