#include "bindings/specs.h"

namespace ampflash::bindings {
namespace {

void read_precision(Fields& fields, const char* name, Codec& codec) {
  fields.read(name, codec, {{"stored", Codec::kBf16}, {"int8", Codec::kInt8}, {"int4", Codec::kInt4}});
}

void read_drafting(Fields& fields, Drafting& drafting) {
  fields.read(
      "drafting", drafting,
      {{"chains", Drafting::kChains}, {"trees", Drafting::kTrees}, {"trees_with_lookup", Drafting::kTreesWithLookup}});
}

void read_rare_tokens(Fields& fields, Range& tokens) {
  std::pair<int, int> bounds;
  fields.read("rare_tokens", bounds);
  tokens = {bounds.first, bounds.second - bounds.first};
}

void read_mlp(Fields& fields, MlpSpec& spec) { fields.read("width_factor", spec.width_factor); }

void read_experts(Fields& fields, ExpertsSpec& spec) {
  fields.read("experts", spec.experts);
  fields.read("chosen", spec.chosen);
  fields.read("width", spec.width);
}

void read_feed_forward(Fields& fields, FeedForwardSpec& spec) {
  fields.read_union("feed_forward", spec, Alternative{"MlpSpec", read_mlp}, Alternative{"ExpertsSpec", read_experts});
}

void read_layer(Fields& fields, LayerSpec& spec) {
  fields.read("heads", spec.heads);
  fields.read("kv_heads", spec.kv_heads);
  fields.read("head_dim", spec.head_dim);
  fields.read("window", spec.window);
  fields.read("causal", spec.causal);
  fields.read("score_scale", spec.score_scale);
  fields.read("rope_frequencies", spec.rope_frequencies);
  fields.read("rope_magnitude", spec.rope_magnitude);
  fields.read("values_from_keys", spec.values_from_keys);
  fields.read("keys_from", spec.keys_from);
  fields.read("gated_output", spec.gated_output);
  read_feed_forward(fields, spec.feed_forward);
}

void read_delta_net_layer(Fields& fields, DeltaNetLayerSpec& spec) {
  fields.read("key_heads", spec.key_heads);
  fields.read("value_heads", spec.value_heads);
  fields.read("stores_decay_rates", spec.stores_decay_rates);
  read_feed_forward(fields, spec.feed_forward);
}

void read_decoder(Fields& fields, DecoderSpec& spec) {
  fields.read("family", spec.family,
              {{"gemma4", Family::kGemma4},
               {"qwen3", Family::kQwen3},
               {"qwen3_5", Family::kQwen35},
               {"llama", Family::kLlama}});
  fields.read("prefix", spec.prefix);
  fields.read("hidden_size", spec.hidden_size);
  fields.read("intermediate_size", spec.intermediate_size);
  fields.read("norm_epsilon", spec.norm_epsilon);
  fields.read("norm_offset", spec.norm_offset);
  fields.read("layer_input_size", spec.layer_input_size);
  fields.read("conv_kernel_size", spec.conv_kernel_size);
  fields.read("conv_group_size", spec.conv_group_size);
  read_precision(fields, "precision", spec.float_codec);
  fields.read_union("layers", spec.layers, Alternative{"LayerSpec", read_layer},
                    Alternative{"DeltaNetLayerSpec", read_delta_net_layer});
}

void read_dflash(Fields& fields, DFlashSpec& spec) {
  fields.read("checkpoint", spec.checkpoint, read_checkpoint);
  fields.read("decoder", spec.decoder, read_decoder);
  fields.read("taps", spec.taps);
  fields.read("block_size", spec.block_size);
  fields.read("first_draft_row", spec.first_draft_row);
  fields.read("depth", spec.depth);
  fields.read("mask_token", spec.mask_token);
  fields.read("own_embedding", spec.own_embedding);
  fields.read("own_head_size", spec.own_head_size);
  fields.read("embedding_scales", spec.embedding_scales);
  fields.read("probe_prompts", spec.probe_prompts);
  fields.read("probe_stop_tokens", spec.probe_stop_tokens);
  read_precision(fields, "head_precision", spec.head_codec);
  read_drafting(fields, spec.drafting);
  read_rare_tokens(fields, spec.rare_tokens);
  fields.read("logit_scale", spec.logit_scale);
  fields.read("logit_cap", spec.logit_cap);
  fields.read("markov_rank", spec.markov_rank);
  fields.read("selector_rank", spec.selector_rank);
  fields.read("selector_top_k", spec.selector_top_k);
  fields.read("code_size", spec.code_size);
  fields.read("bridge_rank", spec.bridge_rank);
}

void read_assistant(Fields& fields, AssistantSpec& spec) {
  fields.read("checkpoint", spec.checkpoint, read_checkpoint);
  fields.read("decoder", spec.decoder, read_decoder);
  fields.read("depth", spec.depth);
  fields.read("tied_head", spec.tied_head);
  fields.read("clusters", spec.clusters);
  fields.read("kept_clusters", spec.kept_clusters);
  read_drafting(fields, spec.drafting);
  read_precision(fields, "head_precision", spec.head_codec);
}

void read_mtp(Fields& fields, MtpSpec& spec) {
  fields.read("checkpoint", spec.checkpoint, read_checkpoint);
  fields.read("decoder", spec.decoder, read_decoder);
  fields.read("depth", spec.depth);
  read_precision(fields, "head_precision", spec.head_codec);
  read_rare_tokens(fields, spec.rare_tokens);
  read_drafting(fields, spec.drafting);
}

void read_prompt_lookup(Fields& fields, PromptLookupSpec& spec) {
  fields.read("depth", spec.depth);
  fields.read("min_match", spec.min_match);
  fields.read("max_match", spec.max_match);
}

void read_target(Fields& fields, TargetSpec& spec) {
  fields.read("checkpoint", spec.checkpoint, read_checkpoint);
  fields.read("decoder", spec.decoder, read_decoder);
  fields.read("vocab_size", spec.vocab_size);
  fields.read("tied_head", spec.tied_head);
  fields.read("embedding_scale", spec.embedding_scale);
  fields.read("logit_cap", spec.logit_cap);
  fields.read("max_positions", spec.max_positions);
  read_precision(fields, "table_precision", spec.table_codec);
  fields.read("head_in_halves", spec.head_in_halves);
}

}  // namespace

void read_models(Fields& fields, EngineSpec& spec) {
  fields.read("target", spec.target, read_target);
  fields.read_union("drafter", spec.drafter, Alternative{"DFlashSpec", read_dflash},
                    Alternative{"AssistantSpec", read_assistant}, Alternative{"MtpSpec", read_mtp},
                    Alternative{"PromptLookupSpec", read_prompt_lookup});
}

}  // namespace ampflash::bindings
