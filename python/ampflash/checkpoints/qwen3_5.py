"""Reads the config of the text decoder of Qwen3.5, 3.6 and 3.8. Missing keys default as in transformers."""

from typing import Literal

from ampflash.checkpoints.decoder import Count, FamilyName, LlamaLikeConfig
from ampflash.checkpoints.rope import Rope
from ampflash.specs import Checkpoint, DecoderSpec, LayerSpec, TargetSpec
from ampflash.specs.models import DeltaNetLayerSpec, FeedForwardSpec, MlpSpec

_CONVOLUTION_TAPS = 4


class Qwen35Config(LlamaLikeConfig):
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4  # applies only without layer_types
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    partial_rotary_factor: float = 0.25
    attn_output_gate: bool = True
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = DeltaNetLayerSpec.head_dim
    linear_value_head_dim: Count = DeltaNetLayerSpec.head_dim
    linear_conv_kernel_dim: Count = _CONVOLUTION_TAPS
    output_gate_type: str = "swish"
    # Set for GGUF files, where a norm's tensor holds 1 + weight, and the tensor `A_log` holds -exp(A_log).
    folded_constants: bool = False

    def target(self, origin: str, checkpoint: Checkpoint, family: FamilyName, prefix: str) -> TargetSpec:
        return self.target_of(origin, checkpoint, self.decoder(origin, family=family, prefix=prefix))

    def decoder(self, origin: str, *, family: FamilyName = "qwen3_5", prefix: str) -> DecoderSpec:
        rope = self.rope(origin)
        linear_dims = {self.linear_key_head_dim, self.linear_value_head_dim} - {DeltaNetLayerSpec.head_dim}
        self.check(
            origin,
            {
                f"the activation {self.hidden_act!r}": self.hidden_act != "silu",
                f"the output_gate_type {self.output_gate_type!r}": self.output_gate_type not in ("swish", "silu"),
                f"linear attention with heads of size {min(linear_dims, default=0)}": linear_dims,
                f"a convolution of {self.linear_conv_kernel_dim} taps": self.linear_conv_kernel_dim
                != _CONVOLUTION_TAPS,
                "proportional RoPE": rope.rope_type == "proportional",
            },
        )
        attention = self._attention_layer(rope)
        delta_net = DeltaNetLayerSpec(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            stores_decay_rates=self.folded_constants,
            feed_forward=self.feed_forward(),
        )
        return DecoderSpec(
            family=family,
            prefix=prefix,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            norm_epsilon=self.rms_norm_eps,
            norm_offset=0.0 if self.folded_constants else 1.0,
            layers=tuple(attention if self._has_attention(i) else delta_net for i in range(self.num_hidden_layers)),
        )

    def feed_forward(self) -> FeedForwardSpec:
        return MlpSpec()

    def _attention_layer(self, rope: Rope) -> LayerSpec:
        return LayerSpec(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            window=0,
            causal=True,
            score_scale=self.head_dim**-0.5,
            rope_frequencies=rope.frequencies(int(self.head_dim * rope.partial_rotary_factor)),
            rope_magnitude=rope.magnitude(),
            gated_output=self.attn_output_gate,
            feed_forward=self.feed_forward(),
        )

    def _has_attention(self, index: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[index] == "full_attention"
        return (index + 1) % self.full_attention_interval == 0
