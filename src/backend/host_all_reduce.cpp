#include "backend/host_all_reduce.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

namespace ampflash {
namespace {

// How long the all-reduce kernel spin-waits for the other ranks. Windows resets a card whose kernel runs for two
// seconds, so the self-test gives up before that. The timeout while serving is much longer, because a healthy rank's
// host thread may be delayed.
constexpr std::chrono::milliseconds kSelfTestTimeout{500};
constexpr std::chrono::seconds kTimeout{30};
constexpr int kTestSums = 32;

// The number of elements in each all-reduce of the self-test and the timing. `capacity` holds the activations of 128
// tokens, so this is 16 tokens.
int64_t test_size(const HostAllReduceBuffers& buffers) { return buffers.capacity / 8; }

}  // namespace

HostAllReduceBuffers::HostAllReduceBuffers(Backend& backend, int ranks, int64_t capacity)
    : ranks(ranks),
      capacity(capacity),
      flags(backend.allocate_staging(sizeof(cuda::HostAllReduceFlags))),
      parts(backend.allocate_staging(2 * sizeof(Bf16) * ranks * capacity)) {
  std::fill_n(flags.get(), sizeof(cuda::HostAllReduceFlags), std::byte{0});
}

HostAllReduce::HostAllReduce(CudaBackend& backend, std::shared_ptr<HostAllReduceBuffers> buffers,
                             std::unique_ptr<Collective> other)
    : backend_(backend),
      buffers_(std::move(buffers)),
      epochs_(backend.allocate(cuda::kHostAllReduceBlocks * sizeof(uint32_t))),
      test_data_(backend.allocate(test_size(*buffers_) * sizeof(Bf16))),
      args_{.rank = backend.place().rank,
            .ranks = buffers_->ranks,
            .flags = reinterpret_cast<cuda::HostAllReduceFlags*>(buffers_->flags.get()),
            .parts = reinterpret_cast<Bf16*>(buffers_->parts.get()),
            .capacity = buffers_->capacity,
            .epochs = reinterpret_cast<uint32_t*>(epochs_.get())},
      other_(std::move(other)) {
  set_timeout(kSelfTestTimeout);
  const std::array<uint32_t, cuda::kHostAllReduceBlocks> zeros{};
  backend.copy(epochs_.get(), zeros.data(), sizeof(zeros));
  // CUDA loads a kernel at its first launch, which may synchronize the card and deadlock with a rank that is
  // spin-waiting. So load the kernel now, with an empty all-reduce that waits for nobody.
  cuda::HostAllReduceArgs alone = args_;
  alone.ranks = 0;
  cuda::host_all_reduce(alone, {backend.stream()});
  backend.synchronize();
  backend.place().team->meet();
}

void HostAllReduce::all_reduce(Bf16* data, int64_t size, bool row_invariant) {
  if (!in_use_ || !row_invariant) {
    other_->all_reduce(data, size, row_invariant);
    return;
  }
  args_.data = data;
  args_.size = size;
  cuda::host_all_reduce(args_, {backend_.stream()});
}

// Each all-reduce gets new values, so that stale data in host memory fails the test. The values are small integers,
// whose sums are exact.
bool HostAllReduce::passes_self_test() {
  std::vector<Bf16> values(test_size(*buffers_));
  const size_t bytes = values.size() * sizeof(Bf16);
  bool right = true;
  for (int repeat = 0; repeat < kTestSums; ++repeat) {
    const auto value = [repeat](size_t index, int factor) {
      return to_bf16(static_cast<float>((index + repeat) % 7 * factor));
    };
    for (size_t index = 0; index < values.size(); ++index) values[index] = value(index, args_.rank + 1);
    backend_.copy(test_data_.get(), values.data(), bytes);
    all_reduce(reinterpret_cast<Bf16*>(test_data_.get()), std::ssize(values), true);
    backend_.synchronize();
    backend_.copy(values.data(), test_data_.get(), bytes);
    backend_.synchronize();
    for (size_t index = 0; index < values.size(); ++index) {
      right &= values[index].bits == value(index, args_.ranks * (args_.ranks + 1) / 2).bits;
    }
  }
  return backend_.place().team->all_agree(args_.rank, right && !timed_out());
}

bool HostAllReduce::choose() {
  const double own_seconds = passes_self_test() ? seconds() : INFINITY;
  in_use_ = false;  // so that `seconds` now times `other_`
  in_use_ = own_seconds < seconds() && !timed_out();
  set_timeout(kTimeout);
  return in_use_;
}

void HostAllReduce::check() const {
  if (in_use_ && timed_out()) throw Error("one card has stopped answering the others; try --disable-custom-all-reduce");
}

bool HostAllReduce::timed_out() const { return std::atomic_ref(args_.flags->timed_out.value) != 0; }

// Returns the slowest rank's time for kTestSums calls of `all_reduce`, run in a CUDA graph to exclude launch overhead.
double HostAllReduce::seconds() {
  double best = INFINITY;
  for (int tries = 0; tries < 4; ++tries) {
    const auto start = std::chrono::steady_clock::now();
    backend_.replay({}, [&] {
      for (int repeat = 0; repeat < kTestSums; ++repeat) {
        all_reduce(reinterpret_cast<Bf16*>(test_data_.get()), test_size(*buffers_), true);
      }
    });
    backend_.synchronize();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, backend_.place().team->largest(args_.rank, taken.count()));
  }
  backend_.forget_graphs();
  return best;
}

}  // namespace ampflash
