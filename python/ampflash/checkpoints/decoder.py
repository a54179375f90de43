"""Reads the config of a Qwen3 or Llama decoder. DFlash drafters use it too, as they have the same kind of layers."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from ampflash.checkpoints.rope import Rope
from ampflash.errors import StartupError
from ampflash.schema import Json, Schema, parse
from ampflash.specs import Checkpoint, DecoderSpec, LayerSpec, TargetSpec

WHAT_RUNS = "It runs Gemma-4, Qwen3.5 and its successors, Qwen3 and Llama."
FamilyName = Literal["gemma4", "qwen3", "qwen3_5", "llama"]
LayerType = Literal["full_attention", "sliding_attention"]
# Limits far above any real model's, so that a typo in a config gives an error message, not an overflow or a hang.
Size = Annotated[int, Field(gt=0, le=2**24)]
Count = Annotated[int, Field(gt=0, le=2**10)]


class StackConfig(Schema):
    """The config keys that all supported families have in common."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Size
    rms_norm_eps: PositiveFloat = 1e-6
    layer_types: Sequence[str] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    def check(self, origin: str, unsupported: Mapping[str, object]) -> None:
        """Refuses what the engine cannot run. `unsupported` maps a feature's name to whether this model uses it."""
        biases = {"biases (attention_bias)": self.attention_bias, "biases (mlp_bias)": self.mlp_bias}
        if features := [name for name, used in {**biases, **unsupported}.items() if used]:
            raise StartupError(
                f"{origin} asks for {' and '.join(features)}, which ampflash does not implement. {WHAT_RUNS}"
            )
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise StartupError(
                f"{origin} lists {len(self.layer_types)} layer_types for {self.num_hidden_layers} layers. "
                "Make the two agree."
            )


class LlamaLikeConfig(StackConfig):
    """The config keys of the families that have one RoPE setting for all layers, and no scales or soft caps."""

    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: Json = {}
    rope_parameters: Json = {}

    def rope(self, origin: str) -> Rope:
        inherited = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        return parse(Rope, inherited | self.rope_parameters | self.rope_scaling, f"{origin} (RoPE)")

    def target_of(self, origin: str, checkpoint: Checkpoint, decoder: DecoderSpec) -> TargetSpec:
        return TargetSpec(
            checkpoint=checkpoint,
            decoder=decoder,
            vocab_size=self.vocab_size,
            tied_head=self.tie_word_embeddings,
            embedding_scale=1.0,
            logit_cap=0.0,
            max_positions=max(self.max_position_embeddings, self.rope(origin).scaled_context()),
        )


class DecoderConfig(LlamaLikeConfig):
    model_type: str = "qwen3"
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    layer_types: list[LayerType] | None = None
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    max_window_layers: int = 28

    def target(self, origin: str, checkpoint: Checkpoint, family: FamilyName, prefix: str) -> TargetSpec:
        causal: dict[LayerType, bool] = {"full_attention": True, "sliding_attention": True}
        return self.target_of(origin, checkpoint, self.decoder(origin, family=family, prefix=prefix, causal=causal))

    def decoder(self, origin: str, *, family: FamilyName, prefix: str, causal: Mapping[LayerType, bool]) -> DecoderSpec:
        rope = self.rope(origin)
        layer_types = self._layer_types()
        self.check(
            origin,
            {
                f"the activation {self.hidden_act!r}": self.hidden_act != "silu",
                "partial RoPE": rope.partial_rotary_factor != 1,
                "sliding layers with no sliding_window": "sliding_attention" in layer_types and not self.sliding_window,
            },
        )
        # The default head_dim in transformers is 128 for Qwen3, and hidden_size / heads for Llama.
        head_dim = self.head_dim or (
            128 if self.model_type == "qwen3" else self.hidden_size // self.num_attention_heads
        )
        layers = tuple(
            LayerSpec(
                heads=self.num_attention_heads,
                kv_heads=self.num_key_value_heads or self.num_attention_heads,
                head_dim=head_dim,
                window=(self.sliding_window or 0) if layer_type == "sliding_attention" else 0,
                causal=causal[layer_type],
                score_scale=max(head_dim, 1) ** -0.5,
                rope_frequencies=rope.frequencies(head_dim),
                rope_magnitude=rope.magnitude(),
            )
            for layer_type in layer_types
        )
        return DecoderSpec(
            family=family,
            prefix=prefix,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            norm_epsilon=self.rms_norm_eps,
            layers=layers,
        )

    def _layer_types(self) -> list[LayerType]:
        if self.layer_types is not None:
            return self.layer_types
        windowed = self.use_sliding_window and self.sliding_window is not None
        return [
            "sliding_attention" if windowed and layer >= self.max_window_layers else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]
