#include "models/family.h"

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr FamilyTraits kLlama;

constexpr FamilyTraits kQwen3{.names = {.q_norm = "self_attn.q_norm", .k_norm = "self_attn.k_norm"}};

constexpr FamilyTraits kQwen35{.multimodal_rope = true,
                               .names = kQwen3.names,
                               .expert_names = {.experts = "mlp.experts",
                                                .router = "mlp.gate",
                                                .shared = "mlp.shared_expert",
                                                .shared_gate = "mlp.shared_expert_gate"}};

constexpr FamilyTraits kGemma4{.activation = Epilogue::kGatedGelu,
                               .normalises_values = true,
                               .shares_keys = true,
                               .names = {.layer_input_embedding = "embed_tokens_per_layer",
                                         .layer_input_projection = "per_layer_model_projection",
                                         .layer_input_norm = "per_layer_projection_norm",
                                         .q_norm = "self_attn.q_norm",
                                         .k_norm = "self_attn.k_norm",
                                         .mixer_output_norm = "post_attention_layernorm",
                                         .feed_forward_norm = "pre_feedforward_layernorm",
                                         .feed_forward_output_norm = "post_feedforward_layernorm",
                                         .layer_input_gate = "per_layer_input_gate",
                                         .layer_input_output = "per_layer_projection",
                                         .layer_input_output_norm = "post_per_layer_input_norm",
                                         .layer_scalar = "layer_scalar"},
                               .expert_names = {.experts = "experts",
                                                .router = "router.proj",
                                                .shared = "mlp",
                                                .router_gains = "router.scale",
                                                .routed_input_norm = "pre_feedforward_layernorm_2",
                                                .expert_scales = "router.per_expert_scale",
                                                .routed_output_norm = "post_feedforward_layernorm_2",
                                                .shared_output_norm = "post_feedforward_layernorm_1"}};

}  // namespace

const FamilyTraits& traits_of(Family family) {
  switch (family) {
    case Family::kGemma4:
      return kGemma4;
    case Family::kQwen3:
      return kQwen3;
    case Family::kQwen35:
      return kQwen35;
    case Family::kLlama:
      return kLlama;
  }
  throw Error("the model's family is unknown");
}

}  // namespace ampflash
