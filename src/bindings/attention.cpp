// Python bindings for the attention kernels. Tensors arrive as raw addresses and strides, which
// python/ampflash/attention has already checked.
#include "kernels/cpu/attention.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <bit>

#include "bindings/module.h"
#include "kernels/cuda/attention/attention.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ampflash::bindings {
namespace {

// A tensor as Python passes it: its address, then the strides of every dimension but the last.
template <size_t kStrides>
using View = std::array<int64_t, kStrides + 1>;
// A CUDA stream's handle and the card's SM count, or nullopt to run on the CPU.
using OptionalQueue = std::optional<std::pair<int64_t, int>>;

template <typename T>
T* at(int64_t address) {
  return std::bit_cast<T*>(address);
}

cuda::Queue to_queue(std::pair<int64_t, int> queue) { return {std::bit_cast<cudaStream_t>(queue.first), queue.second}; }

HalfType half_type(bool is_bf16) { return is_bf16 ? HalfType::kBf16 : HalfType::kFp16; }

void make_cache(PagedCache* cache, View<3> k, View<3> v, View<3> k_scales, View<3> v_scales, int page_tokens,
                CacheCodec codec, bool compact_keys) {
  new (cache) PagedCache{.k = {at<void>(k[0]), k[1], k[2], k[3]},
                         .v = {at<void>(v[0]), v[1], v[2], v[3]},
                         .table = {.page_tokens = page_tokens},
                         .compact_keys = compact_keys,
                         .codec = codec,
                         .k_scales = {at<float>(k_scales[0]), k_scales[1], k_scales[2], k_scales[3]},
                         .v_scales = {at<float>(v_scales[0]), v_scales[1], v_scales[2], v_scales[3]}};
}

void make_sequences(Sequences* sequences, int64_t row_starts, int64_t lengths, int count, int total_rows,
                    int max_rows) {
  new (sequences) Sequences{at<int32_t>(row_starts), at<int32_t>(lengths), count, total_rows, max_rows};
}

void attention(View<2> q, View<2> out, int64_t log_sum_exp, bool is_bf16, std::array<int, 3> heads_and_dim,
               const PagedCache& cache, View<1> table, const Sequences& sequences, float scale, float soft_cap,
               std::pair<int, int> window, int64_t spans, SpanRule span_rule, int64_t ancestors, bool row_invariant,
               std::pair<bool, bool> shortcuts, int key_splits, OptionalQueue queue,
               std::pair<int64_t, size_t> workspace, int threads) {
  AttentionArgs args{.q = at<void>(q[0]),
                     .out = at<void>(out[0]),
                     .q_row_stride = q[1],
                     .q_head_stride = q[2],
                     .out_row_stride = out[1],
                     .out_head_stride = out[2],
                     .cache = cache,
                     .sequences = sequences,
                     .heads = heads_and_dim[0],
                     .kv_heads = heads_and_dim[1],
                     .head_dim = heads_and_dim[2],
                     .scale = scale,
                     .window_left = window.first,
                     .window_right = window.second,
                     .row_invariant = row_invariant,
                     .type = half_type(is_bf16),
                     .soft_cap = soft_cap,
                     .spans = at<KeySpan>(spans),
                     .span_rule = span_rule,
                     .ancestors = at<uint32_t>(ancestors),
                     .log_sum_exp = at<float>(log_sum_exp),
                     .shortcuts = {shortcuts.first, shortcuts.second},
                     .key_splits = key_splits};
  args.cache.table.pages = at<int32_t>(table[0]);
  args.cache.table.stride = table[1];
  if (queue) {
    cuda::attention(args, {at<std::byte>(workspace.first), workspace.second}, to_queue(*queue));
  } else {
    // A pool serves one caller at a time, and its threads do not survive a fork, so each call makes its own.
    ThreadPool pool(threads);
    cpu::attention(args, pool);
  }
}

void write_cache(View<2> k, View<2> v, int64_t slots, bool is_bf16, std::array<int, 3> shape, const PagedCache& cache,
                 OptionalQueue queue) {
  const CacheWriteArgs args{.k = at<void>(k[0]),
                            .v = at<void>(v[0]),
                            .k_row_stride = k[1],
                            .k_head_stride = k[2],
                            .v_row_stride = v[1],
                            .v_head_stride = v[2],
                            .slots = at<int64_t>(slots),
                            .cache = cache,
                            .rows = shape[0],
                            .kv_heads = shape[1],
                            .head_dim = shape[2],
                            .type = half_type(is_bf16)};
  if (queue) {
    cuda::write_attention_cache(args, to_queue(*queue));
  } else {
    cpu::write_attention_cache(args);
  }
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::enum_<CacheCodec>(module, "CacheCodec")
      .value("HALF", CacheCodec::kHalf)
      .value("INT8", CacheCodec::kInt8)
      .value("FP8", CacheCodec::kFp8);
  nb::enum_<SpanRule>(module, "SpanRule")
      .value("INSIDE_WINDOW", SpanRule::kInsideWindow)
      .value("BEYOND_WINDOW", SpanRule::kBeyondWindow)
      .value("ONLY", SpanRule::kOnly);
  nb::class_<PagedCache>(module, "PagedCache").def("__init__", &make_cache);
  nb::class_<Sequences>(module, "Sequences").def("__init__", &make_sequences);

  module.def("attention_workspace_bytes", &cuda::attention_workspace_bytes);
  module.def("attention", &attention, nb::call_guard<nb::gil_scoped_release>(), "q"_a, "out"_a, "log_sum_exp"_a,
             "is_bf16"_a, "heads_and_dim"_a, "cache"_a, "table"_a, "sequences"_a, "scale"_a, "soft_cap"_a, "window"_a,
             "spans"_a, "span_rule"_a, "ancestors"_a, "row_invariant"_a, "shortcuts"_a, "key_splits"_a,
             "queue"_a.none(), "workspace"_a, "threads"_a);
  module.def("write_attention_cache", &write_cache, nb::call_guard<nb::gil_scoped_release>(), "k"_a, "v"_a, "slots"_a,
             "is_bf16"_a, "shape"_a, "cache"_a, "queue"_a.none());
}

}  // namespace ampflash::bindings
