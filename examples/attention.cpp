// Attention over one page of a cache, on the CPU. ampflash::cuda::attention takes the same arguments on a card.
#include <ampflash/attention.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <vector>

using namespace ampflash;

int main() {
  constexpr int kHeadDim = 256;
  constexpr int kTokens = 16;  // one page
  constexpr int kRows = 4;     // the queries of the last positions

  // All keys are equal, and position t has the value t. So each output is the mean of the positions that its query
  // sees.
  std::vector<Bf16> keys(size_t{kTokens} * kHeadDim);
  std::vector<Bf16> values(keys.size());
  for (int token = 0; token < kTokens; ++token) {
    std::fill_n(&values[size_t{kHeadDim} * token], kHeadDim, to_bf16(static_cast<float>(token)));
  }
  const std::vector<Bf16> queries(size_t{kRows} * kHeadDim, to_bf16(1));
  std::vector<Bf16> outputs(queries.size());

  const auto paged = [](std::vector<Bf16>& tensor) {
    return PagedTensor{.data = tensor.data(), .page_stride = std::ssize(tensor), .token_stride = kHeadDim};
  };
  const std::array pages{0};
  const std::array row_starts{0, kRows};
  const std::array lengths{kTokens};
  AttentionArgs args{
      .q = queries.data(),
      .out = outputs.data(),
      .q_row_stride = kHeadDim,
      .out_row_stride = kHeadDim,
      .cache = {.k = paged(keys), .v = paged(values), .table = {.pages = pages.data(), .page_tokens = kTokens}},
      .sequences = {row_starts.data(), lengths.data(), /*count=*/1, /*total_rows=*/kRows, /*max_rows=*/kRows},
      .heads = 1,
      .kv_heads = 1,
      .head_dim = kHeadDim,
  };

  ThreadPool threads(available_cores());
  for (const bool causal : {true, false}) {
    args.window_right = causal ? 0 : -1;
    cpu::attention(args, threads);
    std::cout << (causal ? "causal:" : "non-causal:");
    for (int row = 0; row < kRows; ++row) std::cout << ' ' << to_float(outputs[size_t{kHeadDim} * row]);
    std::cout << '\n';
  }
}
