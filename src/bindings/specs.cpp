#include "bindings/specs.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "bindings/grammar.h"
#include "core/errors.h"

namespace ampflash::bindings {
namespace {

namespace nb = nanobind;

template <typename T>
void read(nb::handle object, const char* name, T& field) {
  if (!nb::try_cast(object.attr(name), field))
    throw InvalidRequest(concat(name, " is out of range or of a wrong type"));
}

template <typename Enum>
Enum read_choice(nb::handle object, const char* name, const std::map<std::string, Enum>& choices) {
  return choices.at(nb::cast<std::string>(object.attr(name)));
}

Codec read_precision(nb::handle object, const char* name) {
  return read_choice<Codec>(object, name, {{"stored", Codec::kBf16}, {"int8", Codec::kInt8}, {"int4", Codec::kInt4}});
}

CheckpointSpec read_checkpoint(nb::handle object) {
  CheckpointSpec spec;
  read(object, "source", spec.source);
  if (const nb::object tensors = object.attr("tensors"); !tensors.is_none()) {
    std::vector<StoredTensor>& all = spec.tensors.emplace();
    for (const nb::handle stored : tensors) {
      StoredTensor& tensor = all.emplace_back();
      read(stored, "name", tensor.name);
      read(stored, "path", tensor.path);
      read(stored, "offset", tensor.offset);
      read(stored, "dtype", tensor.dtype);
      read(stored, "shape", tensor.shape);
    }
  }
  if (const nb::object stored = object.attr("quantization"); !stored.is_none()) {
    Quantization& quantization = spec.quantization.emplace();
    quantization.packing = read_choice<Packing>(stored, "packing",
                                                {{"gptq", Packing::kGptq},
                                                 {"gptq_v2", Packing::kGptqV2},
                                                 {"awq", Packing::kAwq},
                                                 {"compressed_tensors", Packing::kCompressedTensors}});
    read(stored, "group_size", quantization.group_size);
    read(stored, "symmetric", quantization.symmetric);
  }
  return spec;
}

LayerSpec read_layer(nb::handle object) {
  LayerSpec spec;
  read(object, "heads", spec.heads);
  read(object, "kv_heads", spec.kv_heads);
  read(object, "head_dim", spec.head_dim);
  read(object, "window", spec.window);
  read(object, "causal", spec.causal);
  read(object, "score_scale", spec.score_scale);
  read(object, "rope_frequencies", spec.rope_frequencies);
  read(object, "rope_magnitude", spec.rope_magnitude);
  read(object, "values_from_keys", spec.values_from_keys);
  return spec;
}

DecoderSpec read_decoder(nb::handle object) {
  DecoderSpec spec;
  spec.family = read_choice<Family>(
      object, "family", {{"gemma4", Family::kGemma4}, {"qwen3", Family::kQwen3}, {"llama", Family::kLlama}});
  read(object, "prefix", spec.prefix);
  read(object, "hidden_size", spec.hidden_size);
  read(object, "intermediate_size", spec.intermediate_size);
  read(object, "norm_epsilon", spec.norm_epsilon);
  spec.float_codec = read_precision(object, "precision");
  for (const nb::handle layer : object.attr("layers")) spec.layers.push_back(read_layer(layer));
  return spec;
}

TargetSpec read_target(nb::handle object) {
  TargetSpec spec{read_checkpoint(object.attr("checkpoint")), read_decoder(object.attr("decoder"))};
  read(object, "vocab_size", spec.vocab_size);
  read(object, "tied_head", spec.tied_head);
  read(object, "embedding_scale", spec.embedding_scale);
  read(object, "logit_cap", spec.logit_cap);
  read(object, "max_positions", spec.max_positions);
  spec.table_codec = read_precision(object, "table_precision");
  return spec;
}

DFlashSpec read_dflash(nb::handle object) {
  DFlashSpec spec{read_checkpoint(object.attr("checkpoint")), read_decoder(object.attr("decoder"))};
  read(object, "taps", spec.taps);
  read(object, "block_size", spec.block_size);
  read(object, "first_draft_row", spec.first_draft_row);
  read(object, "depth", spec.depth);
  read(object, "mask_token", spec.mask_token);
  read(object, "own_embedding", spec.own_embedding);
  read(object, "own_head_size", spec.own_head_size);
  read(object, "embedding_scales", spec.embedding_scales);
  read(object, "probe_prompts", spec.probe_prompts);
  read(object, "probe_stop_tokens", spec.probe_stop_tokens);
  spec.head_codec = read_precision(object, "head_precision");
  spec.drafting = read_choice<Drafting>(
      object, "drafting",
      {{"chains", Drafting::kChains}, {"trees", Drafting::kTrees}, {"trees_with_lookup", Drafting::kTreesWithLookup}});
  read(object, "logit_scale", spec.logit_scale);
  read(object, "logit_cap", spec.logit_cap);
  return spec;
}

PromptLookupSpec read_prompt_lookup(nb::handle object) {
  PromptLookupSpec spec;
  read(object, "depth", spec.depth);
  read(object, "min_match", spec.min_match);
  read(object, "max_match", spec.max_match);
  return spec;
}

TrialSpec read_trials(nb::handle object) {
  const std::map<std::string, std::optional<Arithmetic>> choices{
      {"auto", std::nullopt}, {"bf16", Arithmetic::kBf16}, {"fp16", Arithmetic::kFp16}, {"int8", Arithmetic::kInt8}};
  TrialSpec spec{read_choice(object, "rounds", choices), read_choice(object, "prefill", choices)};
  read(object, "text", spec.text);
  read(object, "known", spec.known);
  return spec;
}

}  // namespace

EngineSpec read_engine_spec(nb::handle object) {
  EngineSpec spec{read_target(object.attr("target"))};
  const nb::object drafter = object.attr("drafter");
  if (nb::hasattr(drafter, "checkpoint")) {
    spec.drafter = read_dflash(drafter);
  } else if (!drafter.is_none()) {
    spec.drafter = read_prompt_lookup(drafter);
  }
  read(object, "devices", spec.placement.devices);
  read(object, "nccl_library", spec.placement.nccl_library);
  read(object, "force_nccl", spec.placement.force_nccl);
  read(object, "try_mailboxes", spec.placement.try_mailboxes);
  read(object, "use_graphs", spec.placement.use_graphs);
  read(object, "threads", spec.placement.threads);
  read(object, "max_model_len", spec.memory.max_model_len);
  read(object, "memory_utilization", spec.memory.utilization);
  read(object, "memory_limit_bytes", spec.memory.limit_bytes);
  read(object, "kv_cache_bytes", spec.memory.cache_bytes);
  read(object, "prefix_caching", spec.memory.prefix_caching);
  read(object, "host_cache_bytes", spec.memory.host_cache_bytes);
  spec.cache_codec = read_choice<CacheCodec>(
      object, "cache_precision", {{"bf16", CacheCodec::kHalf}, {"int8", CacheCodec::kInt8}, {"fp8", CacheCodec::kFp8}});
  spec.trials = read_trials(object.attr("trials"));
  read(object, "forced_acceptance", spec.forced_acceptance);
  read(object, "max_num_seqs", spec.max_num_seqs);
  read(object, "max_num_batched_tokens", spec.max_num_batched_tokens);
  return spec;
}

Request read_request(nb::handle object) {
  Request request;
  read(object, "id", request.id);
  read(object, "prompt", request.prompt);
  read(object, "max_tokens", request.max_tokens);
  read(object, "min_tokens", request.min_tokens);
  read(object, "stop_tokens", request.stop_tokens);
  read(object, "allowed_tokens", request.allowed_tokens);
  read(object, "temperature", request.temperature);
  read(object, "top_k", request.top_k);
  read(object, "top_p", request.top_p);
  read(object, "min_p", request.min_p);
  read(object, "seed", request.seed);
  read(object, "top_logprobs", request.top_logprobs);
  read(object, "trace_drafts", request.trace_drafts);
  read(object, "max_drafts", request.max_drafts);
  read(object, "tree_rows", request.tree_rows);
  read(object, "logit_bias", request.logit_bias);
  read(object, "presence_penalty", request.presence_penalty);
  read(object, "frequency_penalty", request.frequency_penalty);
  read(object, "repetition_penalty", request.repetition_penalty);
  read(object, "cache_salt", request.cache_salt);
  read(object, "resume_points", request.resume_points);
  request.grammar = read_grammar(object.attr("grammar"));
  return request;
}

}  // namespace ampflash::bindings
