// Speculative decoding relies on this: a row's output is the same, bit for bit, in any batch and in a replayed graph.
#include <algorithm>

#include "staging.h"

namespace ampflash::attention_test {
namespace {

std::vector<Problem> layers() {
  return {{.kv_heads = 2, .group = 2, .head_dim = 256, .window_left = 199, .ring = true},
          {.kv_heads = 2, .group = 8, .head_dim = 512, .compact_keys = true, .page_tokens = 208},
          {.group = 3, .head_dim = 512, .codec = CacheCodec::kInt8, .shortcuts = {true, true}},
          {.group = 8, .head_dim = 256, .codec = CacheCodec::kFp8, .soft_cap = 30, .key_splits = 2},
          {.group = 3, .head_dim = 512, .type = HalfType::kFp16, .key_splits = 3},
          {.group = 8, .head_dim = 512, .codec = CacheCodec::kInt4, .compact_keys = true},
          {.group = 3, .head_dim = 512, .codec = CacheCodec::kInt8, .compact_keys = true, .shortcuts = {true, true}},
          {.kv_heads = 2, .group = 8, .head_dim = 128},
          {.group = 3, .head_dim = 64}};
}

template <typename T>
bool has_rows(const std::vector<T>& all, int all_rows, int first_row, const std::vector<T>& part) {
  return std::equal(part.begin(), part.end(), all.begin() + std::ssize(all) / all_rows * first_row);
}

TEST_P(OnEveryDevice, ARowHasTheSameBitsInAnyBatch) {
  constexpr int kPrefix = 430;
  constexpr int kRows = 32;
  for (Problem problem : layers()) {
    problem.row_invariant = true;
    problem.sequences = {{5, 77, 1}, {kRows, kPrefix + kRows}, {1, 300, 2}};
    const Answer together = solve(GetParam(), problem);
    for (const auto& [first, rows] : {std::pair{0, 1}, {1, 1}, {17, 1}, {18, 1}, {31, 1}, {3, 9}, {10, 16}}) {
      problem.sequences = {{rows, kPrefix + first + rows}};
      const Answer alone = solve(GetParam(), problem);
      EXPECT_TRUE(has_rows(together.out, kRows + 6, 5 + first, alone.out)) << problem;
      EXPECT_TRUE(has_rows(together.log_sum_exp, kRows + 6, 5 + first, alone.log_sum_exp)) << problem;
    }
  }
}

// With one sequence, the attention kernel merges its own key splits. Forty sequences need the separate merge kernel,
// and get fewer splits if `max_length` is set.
TEST_P(OnEveryDevice, ARowHasTheSameBitsHoweverItsSplitsAreMerged) {
  std::vector<Problem> problems = layers();
  problems.push_back({.kv_heads = 4, .group = 2, .head_dim = 256, .window_left = 1023});
  for (Problem problem : problems) {
    for (const int length : {30, 300}) {
      problem.row_invariant = true;
      problem.max_length = 0;
      problem.sequences = {{2, length}};
      const Answer alone = solve(GetParam(), problem);
      problem.sequences.resize(40, {1, 2});
      for (const int bound : {0, length}) {
        problem.max_length = bound;
        const Answer together = solve(GetParam(), problem);
        EXPECT_TRUE(has_rows(together.out, 41, 0, alone.out)) << problem << ", bound " << bound;
        EXPECT_TRUE(has_rows(together.log_sum_exp, 41, 0, alone.log_sum_exp)) << problem << ", bound " << bound;
      }
    }
  }
}

TEST_P(OnEveryDevice, ABatchTooLargeForTheWorkspaceRunsInParts) {
  Problem problem{.group = 8, .head_dim = 512, .compact_keys = true, .row_invariant = true};
  for (int id = 0; id < 12; ++id) problem.sequences.push_back({id % 4 == 0 ? 32 : 7, 40 + 17 * id, id});
  EXPECT_TRUE(matches_reference(GetParam(), problem));
}

TEST_P(OnEveryDevice, AGraphFollowsChangedLengthsAndRows) {
  if (GetParam() == Place::kCpu) GTEST_SKIP() << "the CPU has no graphs";
  for (Problem problem : layers()) {
    problem.shortcuts = {};
    problem.sequences = {{16, 500, 1}, {3, 3, 2}, {9, 131, 3}};
    Device device(GetParam());
    AttentionArgs args = stage(device, problem);
    const Sequences final = args.sequences;
    auto* row_starts = device.upload<int32_t>({0, 0, 0, 0});
    auto* lengths = device.upload<int32_t>({0, 0, 0});
    args.sequences.row_starts = row_starts;
    args.sequences.lengths = lengths;

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    cuda::check(cudaStreamBeginCapture(device.stream(), cudaStreamCaptureModeGlobal), "starting a capture");
    device.attention(args);
    cuda::check(cudaStreamEndCapture(device.stream(), &graph), "ending a capture");
    cuda::check(cudaGraphInstantiate(&replay, graph, 0), "instantiating a graph");
    cuda::check(cudaGraphLaunch(replay, device.stream()), "replaying an empty batch");
    device.copy(row_starts, final.row_starts, 4 * sizeof(int32_t));
    device.copy(lengths, final.lengths, 3 * sizeof(int32_t));
    cuda::check(cudaGraphLaunch(replay, device.stream()), "replaying");
    EXPECT_TRUE(matches(read_answer(device, args), problem));
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
  }
}

}  // namespace
}  // namespace ampflash::attention_test
