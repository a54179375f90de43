"""Reads the config of Gemma-4's text decoder. Missing keys default as in transformers' Gemma4TextConfig."""

import math
from collections.abc import Mapping
from dataclasses import replace

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt

from ampflash.checkpoints.decoder import Count, FamilyName, LayerType, Size, StackConfig
from ampflash.checkpoints.rope import Rope
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, DecoderSpec, LayerSpec, TargetSpec
from ampflash.specs.models import ExpertsSpec, FeedForwardSpec, MlpSpec

_DEFAULT_ROPE: dict[LayerType, Json] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_BF16_SIGNIFICANT_BITS = 8


def kv_source_layer(layer: LayerSpec, layers: Mapping[int, LayerSpec]) -> int:
    """The index of the last layer that has its own KV cache and is of `layer`'s kind (sliding or global), or -1."""
    owners = (i for i, other in layers.items() if other.keys_from < 0 and bool(other.window) == bool(layer.window))
    return max(owners, default=-1)


class _LayerOverride(Schema):
    model_config = ConfigDict(extra="forbid")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(StackConfig):
    layer_types: list[LayerType] | None = None
    num_key_value_heads: Count
    head_dim: Count = 256
    sliding_window: Size = 512
    attention_k_eq_v: bool = False
    # A config gives the global layers' head_dim and KV head count either in the next two keys, as Google's released
    # configs do, or in per_layer_config, which takes priority.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _LayerOverride] | None = None
    rope_parameters: dict[LayerType, Json] = {}
    final_logit_softcapping: NonNegativeFloat = 0.0
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    hidden_size_per_layer_input: int = Field(default=256, ge=0, le=2**12)
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None
    use_bidirectional_attention: str = ""

    def embedding_scale(self) -> float:
        """sqrt(hidden_size), rounded to bf16 as in training: 73.5 for Gemma-4-31B, not 73.32."""
        fraction, exponent = math.frexp(math.sqrt(self.hidden_size))
        return math.ldexp(round(fraction * 2**_BF16_SIGNIFICANT_BITS), exponent - _BF16_SIGNIFICANT_BITS)

    def target(self, origin: str, checkpoint: Checkpoint, family: FamilyName, prefix: str) -> TargetSpec:
        return TargetSpec(
            checkpoint=checkpoint,
            decoder=self.decoder(origin, family=family, prefix=prefix),
            vocab_size=self.vocab_size,
            tied_head=self.tie_word_embeddings,
            embedding_scale=self.embedding_scale(),
            logit_cap=self.final_logit_softcapping,
            max_positions=self.max_position_embeddings,
        )

    def decoder(self, origin: str, *, family: FamilyName = "gemma4", prefix: str) -> DecoderSpec:
        self.check(
            origin,
            {
                "experts beside a use_double_wide_mlp": self.enable_moe_block and self.use_double_wide_mlp,
                "bidirectional text attention": self.use_bidirectional_attention == "all",
                f"the activation {self.hidden_activation!r}": self.hidden_activation != "gelu_pytorch_tanh",
            },
        )
        return DecoderSpec(
            family=family,
            prefix=prefix,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            norm_epsilon=self.rms_norm_eps,
            layers=self._layers(origin),
            layer_input_size=self.hidden_size_per_layer_input,
        )

    def _layers(self, origin: str) -> tuple[LayerSpec, ...]:
        layers: dict[int, LayerSpec] = {}
        for index in range(self.num_hidden_layers):
            layer = self._layer(index, origin)
            if index >= self.num_hidden_layers - self.num_kv_shared_layers:
                mlp = MlpSpec(width_factor=2) if self.use_double_wide_mlp else layer.feed_forward
                layer = replace(layer, keys_from=kv_source_layer(layer, layers), feed_forward=mlp)
                if layer.keys_from < 0:
                    raise StartupError(
                        f"{origin}: layer {index} is a shared KV layer, but no earlier layer of its kind has keys. "
                        "Lower num_kv_shared_layers."
                    )
            layers[index] = layer
        return tuple(layers.values())

    def _layer(self, index: int, origin: str) -> LayerSpec:
        is_global = self.layer_types[index] == "full_attention" if self.layer_types else index % 6 == 5
        is_global |= index == self.num_hidden_layers - 1
        layer_type: LayerType = "full_attention" if is_global else "sliding_attention"
        override = self._override(index, is_global)
        head_dim = override.head_dim or self.head_dim
        rope_settings = self.rope_parameters.get(layer_type, _DEFAULT_ROPE[layer_type])
        inherited = {"original_max_position_embeddings": self.max_position_embeddings}
        rope = parse(Rope, inherited | rope_settings, f"{origin} (RoPE)")
        return LayerSpec(
            heads=self.num_attention_heads,
            kv_heads=override.num_key_value_heads or self.num_key_value_heads,
            head_dim=head_dim,
            window=0 if is_global else self.sliding_window,
            causal=True,
            score_scale=1.0,
            rope_frequencies=rope.frequencies(head_dim),
            rope_magnitude=rope.magnitude(),
            values_from_keys=is_global and self.attention_k_eq_v,
            feed_forward=self._feed_forward(origin),
        )

    def _feed_forward(self, origin: str) -> FeedForwardSpec:
        if not self.enable_moe_block:
            return MlpSpec()
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise StartupError(
                f"{origin} sets enable_moe_block, which needs num_experts, top_k_experts and moe_intermediate_size."
            )
        return ExpertsSpec(experts=self.num_experts, chosen=self.top_k_experts, width=self.moe_intermediate_size)

    def _override(self, index: int, is_global: bool) -> _LayerOverride:
        if self.per_layer_config is not None:
            return self.per_layer_config.get(index, _LayerOverride())
        if not is_global:
            return _LayerOverride()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _LayerOverride(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)


class Gemma4UnifiedConfig(Gemma4Config):
    """Gemma-4-12B's decoder. It has another default window, and never has per-layer embeddings."""

    sliding_window: Size = 1024
    hidden_size_per_layer_input: int = Field(default=0, ge=0, le=0)
