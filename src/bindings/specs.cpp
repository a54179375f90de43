#include "bindings/specs.h"

#include <nanobind/stl/array.h>

namespace ampflash::bindings {
namespace {

void read_autotune(Fields& fields, AutotuneSpec& spec) {
  const Choices<std::optional<Arithmetic>> choices{{"auto", std::nullopt},
                                                   {"bf16", Arithmetic::kBf16},
                                                   {"fp16", Arithmetic::kFp16},
                                                   {"int8", Arithmetic::kInt8},
                                                   {"int8_per_token", Arithmetic::kInt8PerToken}};
  fields.read("rounds", spec.rounds, choices);
  fields.read("prefill", spec.prefill, choices);
  fields.read("fp16_value_sums", spec.attention.fp16_value_sums);
  fields.read("int8_scores", spec.attention.int8_scores);
  fields.read("checks_tables", spec.checks_tables);
  fields.read("skips_checks", spec.skips_checks);
  fields.read("only_checks", spec.only_checks);
  fields.read("max_divergence", spec.max_divergence);
  fields.read("prompts", spec.prompts);
  fields.read("long_prompts", spec.long_prompts);
  fields.read("stop_tokens", spec.stop_tokens);
  fields.read("known", spec.known);
}

void read_vit(Fields& fields, VitShape& shape) {
  fields.read("layers", shape.layers);
  fields.read("hidden_size", shape.hidden_size);
  fields.read("intermediate_size", shape.intermediate_size);
  fields.read("heads", shape.heads);
  fields.read("head_dim", shape.head_dim);
  fields.read("norm_epsilon", shape.norm_epsilon);
  fields.read("rope_theta", shape.rope_theta);
}

void read_gemma_tower(Fields& fields, GemmaTowerSpec& spec) {
  read_vit(fields, spec);
  fields.read("standardize", spec.standardize);
  fields.read("clipped", spec.clipped);
}

void read_qwen_tower(Fields& fields, QwenTowerSpec& spec) {
  read_vit(fields, spec);
  fields.read("frames", spec.frames);
  fields.read("table_side", spec.table_side);
}

void read_patch_embedder(Fields& fields, PatchEmbedderSpec& spec) {
  fields.read("hidden_size", spec.hidden_size);
  fields.read("norm_epsilon", spec.norm_epsilon);
  fields.read("positions", spec.positions);
  fields.read("axes_first", spec.axes_first);
}

void read_vision(Fields& fields, VisionSpec& spec) {
  fields.read("checkpoint", spec.checkpoint, read_checkpoint);
  fields.read_union("tower", spec.tower, Alternative{"GemmaTowerSpec", read_gemma_tower},
                    Alternative{"QwenTowerSpec", read_qwen_tower},
                    Alternative{"PatchEmbedderSpec", read_patch_embedder});
  fields.read("patch_side", spec.patch_side);
  fields.read("pool_side", spec.pool_side);
  fields.read("max_tokens", spec.max_tokens);
  fields.read("channels_first", spec.channels_first);
  fields.read("mean", spec.mean);
  fields.read("deviation", spec.deviation);
  fields.read("bidirectional", spec.bidirectional);
  fields.read("pad_token", spec.pad_token);
}

void read_image(Fields& fields, Image& image) {
  fields.read("first", image.first);
  fields.read("columns", image.columns);
  fields.read("rows", image.rows);
  fields.read("digest", image.digest);
  const auto pixels = nb::cast<nb::bytes>(fields.take("pixels"));
  image.pixels.assign(pixels.c_str(), pixels.c_str() + pixels.size());
}

void read_disk_cache(Fields& fields, DiskCacheSpec& spec) {
  const auto folder = nb::cast<nb::bytes>(fields.take("folder"));
  spec.folder.assign(folder.c_str(), folder.size());
  fields.read("limit_bytes", spec.limit_bytes);
  fields.read("identity", spec.identity);
  fields.read("min_tokens", spec.min_tokens);
  fields.read("urgent_tokens", spec.urgent_tokens);
  fields.read("bytes_per_hour", spec.bytes_per_hour);
  fields.read("urgent_bytes_per_hour", spec.urgent_bytes_per_hour);
}

void read_engine(Fields& fields, EngineSpec& spec) {
  read_models(fields, spec);
  fields.read("devices", spec.placement.devices);
  fields.read("nccl_library", spec.placement.nccl_library);
  fields.read("force_nccl", spec.placement.force_nccl);
  fields.read("try_host_all_reduce", spec.placement.try_host_all_reduce);
  fields.read("use_graphs", spec.placement.use_graphs);
  fields.read("sleep_mode", spec.placement.sleep_mode);
  fields.read("threads", spec.placement.threads);
  fields.read("max_model_len", spec.memory.max_model_len);
  fields.read("memory_utilization", spec.memory.utilization);
  fields.read("memory_limit_bytes", spec.memory.limit_bytes);
  fields.read("kv_cache_bytes", spec.memory.cache_bytes);
  fields.read("prefix_caching", spec.memory.prefix_caching);
  fields.read("host_cache_bytes", spec.memory.host_cache_bytes);
  fields.read("disk_cache", spec.disk_cache, read_disk_cache);
  fields.read("cache_precision", spec.cache_codec,
              {{"bf16", CacheCodec::kHalf},
               {"int8", CacheCodec::kInt8},
               {"int4", CacheCodec::kInt4},
               {"fp8", CacheCodec::kFp8}});
  fields.read("unquantized_cache_layers", spec.unquantized_cache_layers);
  fields.read("vision", spec.vision, read_vision);
  fields.read("autotune", spec.autotune, read_autotune);
  fields.read("forced_acceptance", spec.forced_acceptance);
  fields.read("max_num_seqs", spec.max_num_seqs);
  fields.read("max_num_batched_tokens", spec.max_num_batched_tokens);
  std::vector<nb::bytes> token_texts;
  fields.read("token_texts", token_texts);
  spec.token_texts = strings_of(token_texts);
}

void read_request_fields(Fields& fields, Request& request) {
  fields.read("id", request.id);
  fields.read("prompt", request.prompt);
  fields.read("max_tokens", request.max_tokens);
  fields.read("min_tokens", request.min_tokens);
  fields.read("stop_tokens", request.stop_tokens);
  fields.read("allowed_tokens", request.allowed_tokens);
  fields.read("temperature", request.temperature);
  fields.read("top_k", request.top_k);
  fields.read("top_p", request.top_p);
  fields.read("min_p", request.min_p);
  fields.read("seed", request.seed);
  fields.read("top_logprobs", request.top_logprobs);
  fields.read("prompt_logprobs", request.prompt_logprobs);
  fields.read("first_scored", request.first_scored);
  fields.read("trace_drafts", request.trace_drafts);
  fields.read("queue_ahead", request.queue_ahead);
  fields.read("max_drafts", request.max_drafts);
  fields.read("tree_rows", request.tree_rows);
  fields.read("logit_bias", request.logit_bias);
  fields.read("presence_penalty", request.presence_penalty);
  fields.read("frequency_penalty", request.frequency_penalty);
  fields.read("repetition_penalty", request.repetition_penalty);
  fields.read("cache_salt", request.cache_salt);
  fields.read("resume_points", request.resume_points);
  fields.read("reports_progress", request.reports_progress);
  fields.read("images", request.images, read_image);
  request.grammar = read_grammar(fields.take("grammar"));
}

}  // namespace

std::vector<std::string> strings_of(const std::vector<nb::bytes>& texts) {
  std::vector<std::string> strings;
  strings.reserve(texts.size());
  for (const nb::bytes& text : texts) strings.emplace_back(text.c_str(), text.size());
  return strings;
}

EngineSpec read_engine_spec(nb::handle object) { return Fields::read_all(object, read_engine); }

Request read_request(nb::handle object) { return Fields::read_all(object, read_request_fields); }

}  // namespace ampflash::bindings
