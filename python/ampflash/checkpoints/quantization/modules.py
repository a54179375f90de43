"""The linear modules of a model, by the names that a quantizer's config uses."""

from collections.abc import Iterator

from ampflash.schema import Json, Schema

_ATTENTION_MODULES = tuple(f"self_attn.{name}_proj" for name in "qkvo")
_DELTA_NET_MODULES = (*(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "a", "b")), "linear_attn.out_proj")
_MOST_LAYERS = 1024
_MOST_EXPERTS = 256  # the engine refuses a model with more
_FIRST_EXPERT = "experts.0."


def _mlp_modules(*mlps: str) -> tuple[str, ...]:
    return tuple(f"{mlp}.{name}_proj" for mlp in mlps for name in ("gate", "up", "down"))


class _Depth(Schema):
    num_hidden_layers: int = 0
    model_type: str = ""
    mtp_num_hidden_layers: int = 0
    num_experts: int = 0

    def feed_forward_modules(self) -> tuple[str, ...]:
        if not self.num_experts:
            return _mlp_modules("mlp")
        if self.model_type.startswith("qwen3_5"):
            return ("mlp.gate", "mlp.shared_expert_gate", *_mlp_modules("mlp.shared_expert", "mlp.experts.0"))
        return ("router.proj", *_mlp_modules("mlp", "experts.0"))


class Layers(_Depth):
    text_config: _Depth | None = None
    transformer_layer_config: _Depth | None = None
    dflash_config: Json = {}

    def modules(self) -> Iterator[tuple[str, str]]:
        """Yields each linear module's name in the engine, paired with its name in the quantizer's config.

        Of a layer's experts it yields only the first, since matching patterns against them all would take minutes.
        """
        is_drafter = self.transformer_layer_config or self.dflash_config
        prefix = "model.language_model." if self.text_config else "" if is_drafter else "model."
        decoder = self.text_config or self.transformer_layer_config or self
        mixers = _ATTENTION_MODULES + (_DELTA_NET_MODULES if decoder.model_type.startswith("qwen3_5") else ())
        for layer in range(min(decoder.num_hidden_layers, _MOST_LAYERS)):
            for module in mixers + decoder.feed_forward_modules():
                yield f"layers.{layer}.{module}", f"{prefix}layers.{layer}.{module}"
        if decoder.mtp_num_hidden_layers:
            for module in ("fc", *(f"layers.0.{name}" for name in _ATTENTION_MODULES + decoder.feed_forward_modules())):
                yield f"mtp.{module}", f"mtp.{module}"
        yield "lm_head", "lm_head"
        if is_drafter:
            yield "fc", "fc"

    def alike(self, module: str) -> list[str]:
        """Expands a name from `modules()`: expert 0's matrix to that of every expert, and any other name to itself."""
        experts = min((self.text_config or self).num_experts, _MOST_EXPERTS) if _FIRST_EXPERT in module else 1
        return [module.replace(_FIRST_EXPERT, f"experts.{expert}.") for expert in range(experts)]
