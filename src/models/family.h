// What sets one family of models apart from another, beyond the sizes in its config.
#pragma once

#include <cstdint>

#include "kernels/operations.h"

namespace ampflash {

enum class Family : uint8_t { kGemma4, kQwen3, kLlama, kQwen35 };

// The modules' names in a checkpoint. The defaults are Llama's, and null means that the family has no such module.
struct TensorNames {
  const char* head = "lm_head";

  // In a checkpoint, the names below are preceded by DecoderSpec::prefix, such as "model.".
  const char* embedding = "embed_tokens";
  const char* final_norm = "norm";
  const char* layers = "layers";
  const char* layer_input_embedding = nullptr;
  const char* layer_input_projection = nullptr;
  const char* layer_input_norm = nullptr;

  // In a checkpoint, the names below are preceded by a layer's prefix, such as "model.layers.0.". "Mixer" means
  // attention or Gated DeltaNet, and "layer input" means Gemma-4's per-layer embedding.
  const char* mixer_norm = "input_layernorm";
  const char* q = "self_attn.q_proj";
  const char* k = "self_attn.k_proj";
  const char* v = "self_attn.v_proj";
  const char* q_norm = nullptr;
  const char* k_norm = nullptr;
  const char* attention_output = "self_attn.o_proj";
  const char* delta_net = "linear_attn";
  const char* mixer_output_norm = nullptr;
  const char* feed_forward_norm = "post_attention_layernorm";
  const char* gate = "mlp.gate_proj";
  const char* up = "mlp.up_proj";
  const char* down = "mlp.down_proj";
  const char* feed_forward_output_norm = nullptr;
  const char* layer_input_gate = nullptr;
  const char* layer_input_output = nullptr;
  const char* layer_input_output_norm = nullptr;
  const char* layer_scalar = nullptr;
};

// The names of a mixture-of-experts block's tensors within a layer. Null means that the family has no such tensor.
struct ExpertNames {
  const char* experts = nullptr;
  const char* router = nullptr;
  const char* shared = nullptr;
  const char* shared_gate = nullptr;
  // The rest are Gemma's. Its router and its routed experts each read the residual stream through a norm of their own.
  // The routed experts' sum and the shared expert's output also get separate norms before they are added.
  const char* router_gains = nullptr;
  const char* routed_input_norm = nullptr;
  const char* expert_scales = nullptr;
  const char* routed_output_norm = nullptr;
  const char* shared_output_norm = nullptr;
};

struct FamilyTraits {
  Epilogue activation = Epilogue::kGatedSilu;  // between the MLP's two matmuls
  bool normalises_values = false;              // each value head gets an RMSNorm with no learned weights
  bool shares_keys = false;                    // a layer may attend to an earlier layer's keys and values
  bool multimodal_rope = false;                // RoPE takes its positions from Pass::rope_positions (M-RoPE)
  TensorNames names;
  ExpertNames expert_names;
};

const FamilyTraits& traits_of(Family family);

}  // namespace ampflash
