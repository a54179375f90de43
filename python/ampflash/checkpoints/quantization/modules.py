"""The linear modules of a model, by the names that a quantizer's config uses."""

from collections.abc import Iterator

from ampflash.schema import Json, Schema

_MLP_MODULES = tuple(f"mlp.{name}_proj" for name in ("gate", "up", "down"))
_ATTENTION_MODULES = tuple(f"self_attn.{name}_proj" for name in "qkvo")
_DELTA_NET_MODULES = (*(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "a", "b")), "linear_attn.out_proj")
_MOST_LAYERS = 1024


class _Depth(Schema):
    num_hidden_layers: int = 0
    model_type: str = ""
    mtp_num_hidden_layers: int = 0


class Layers(_Depth):
    text_config: _Depth | None = None
    transformer_layer_config: _Depth | None = None
    dflash_config: Json = {}

    def modules(self) -> Iterator[tuple[str, str]]:
        """Yields each linear module's name in the engine, paired with its name in the quantizer's config."""
        is_drafter = self.transformer_layer_config or self.dflash_config
        prefix = "model.language_model." if self.text_config else "" if is_drafter else "model."
        decoder = self.text_config or self.transformer_layer_config or self
        mixers = _ATTENTION_MODULES + (_DELTA_NET_MODULES if decoder.model_type.startswith("qwen3_5") else ())
        for layer in range(min(decoder.num_hidden_layers, _MOST_LAYERS)):
            for module in mixers + _MLP_MODULES:
                yield f"layers.{layer}.{module}", f"{prefix}layers.{layer}.{module}"
        if decoder.mtp_num_hidden_layers:
            for module in ("fc", *(f"layers.0.{name}" for name in _ATTENTION_MODULES + _MLP_MODULES)):
                yield f"mtp.{module}", f"mtp.{module}"
        yield "lm_head", "lm_head"
        if is_drafter:
            yield "fc", "fc"
