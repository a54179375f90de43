"""Presents a GGUF file of Qwen3.5 or a successor, with any experts and MTP layer, as a transformers checkpoint."""

from dataclasses import replace

from pydantic import Field

from ampflash.checkpoints.decoder import Count, Size
from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.decoder import DecoderSettings, Translation
from ampflash.checkpoints.gguf.tensor_names import (
    HEAD_NORMS,
    LAYER,
    Tensors,
    decoder_names,
    in_layer,
    renamed,
    split_rows,
    stacked_experts,
    with_separate_qkv,
)
from ampflash.errors import StartupError
from ampflash.schema import Json, Many
from ampflash.specs import StoredTensor

_LAYER = {
    **LAYER,
    **HEAD_NORMS,
    "post_attention_norm": "post_attention_layernorm",
    # Gated DeltaNet
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # in Ollama's files
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    # Experts
    **stacked_experts("mlp.experts"),
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_NAMES = decoder_names("model.language_model.", _LAYER)
_MTP_NAMES = {f"blk.{{}}.{own}": f"mtp.layers.0.{theirs}" for own, theirs in _LAYER.items()} | {
    "blk.{}.nextn.eh_proj": "mtp.fc",
    "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.{}.nextn.shared_head_norm": "mtp.norm",
}


class _Settings(DecoderSettings):
    mtp_layers: int = Field(default=0, ge=0, le=2**4, alias="nextn_predict_layers")  # counted in `block_count`
    full_attention_interval: Count = 4
    recurrent: Many[bool] | None = Field(default=None, alias="attention.recurrent_layers")
    rope_sections: Many[int] = Field(default=[11, 11, 10], alias="rope.dimension_sections")
    conv_kernel: Count = Field(alias="ssm.conv_kernel")
    key_dim: Count = Field(alias="ssm.state_size")
    key_heads: Count = Field(alias="ssm.group_count")
    value_heads: Count = Field(alias="ssm.time_step_rank")
    value_width: Size = Field(alias="ssm.inner_size")
    expert_shared_feed_forward_length: int = 0


def translate_qwen3_5(contents: Contents) -> Translation:
    settings = contents.settings(_Settings)
    if settings.value_heads % settings.key_heads:
        raise StartupError(
            f"{contents.origin} has {settings.value_heads} value heads (ssm.time_step_rank), which is no multiple of "
            f"its {settings.key_heads} key heads (ssm.group_count). Convert the model again."
        )
    layers = settings.block_count - settings.mtp_layers
    order = _value_head_order(settings)
    tensors = {name: _as_in_transformers(tensor, settings, order) for name, tensor in _unjoined(contents).items()}
    main = {name: tensor for name, tensor in tensors.items() if in_layer(name)[0] < layers}
    mtp = {name: tensor for name, tensor in tensors.items() if in_layer(name)[0] == layers}
    model_type = "qwen3_5_moe" if settings.expert_count else "qwen3_5"
    text = _text_config(contents, settings, layers) | {"mtp_num_hidden_layers": settings.mtp_layers if mtp else 0}
    return Translation(
        {"model_type": model_type, "text_config": text},
        (*renamed(contents, main, _NAMES), *renamed(contents, mtp, _MTP_NAMES)),
    )


def _text_config(contents: Contents, settings: _Settings, layers: int) -> Json:
    config: Json = settings.target_config(contents) | {
        "num_hidden_layers": layers,
        "full_attention_interval": settings.full_attention_interval,
        "linear_conv_kernel_dim": settings.conv_kernel,
        "linear_num_key_heads": settings.key_heads,
        "linear_num_value_heads": settings.value_heads,
        "linear_key_head_dim": settings.key_dim,
        "linear_value_head_dim": settings.value_width // settings.value_heads,
        "folded_constants": True,
    }
    config["rope_parameters"] |= {"mrope_section": settings.rope_sections[:3], "mrope_interleaved": True}
    if settings.recurrent is not None:
        config["layer_types"] = [
            "linear_attention" if each else "full_attention" for each in settings.recurrent[:layers]
        ]
    if settings.expert_count:
        del config["intermediate_size"]
        config |= {
            "num_experts": settings.expert_count,
            "num_experts_per_tok": settings.expert_used_count,
            "moe_intermediate_size": settings.expert_feed_forward_length,
            "shared_expert_intermediate_size": settings.expert_shared_feed_forward_length,
        }
    return config


def _unjoined(contents: Contents) -> Tensors:
    """Splits the projections that newer converters join."""
    tensors = with_separate_qkv(contents, query_rows_per_output=2)  # attn_q also holds a gate for each output
    for name, tensor in contents.tensors.items():
        (layer, rest), rows = in_layer(name), tensor.shape[0]
        if rest == "attn_qkv_gate.weight":
            gates = contents.shape(f"blk.{layer}.ssm_out.weight")[-1]
            split_rows(contents, tensors, name, {"attn_qkv": rows - gates, "attn_gate": gates})
        elif rest == "ssm_beta_alpha.weight":
            split_rows(contents, tensors, name, {"ssm_beta": rows // 2, "ssm_alpha": rows // 2})
    return tensors


def _value_head_order(settings: _Settings) -> tuple[int, ...]:
    """For each of Gated DeltaNet's value heads in transformers' order, its index in the file.

    In transformers, value head v belongs to key head v // per_key. In the file, it belongs to key head v % key_heads.
    """
    per_key = settings.value_heads // settings.key_heads
    return tuple(head % per_key * settings.key_heads + head // per_key for head in range(settings.value_heads))


def _as_in_transformers(tensor: StoredTensor, settings: _Settings, order: tuple[int, ...]) -> StoredTensor:
    # In attn_qkv and ssm_conv1d, the query and key heads come first and stay in place. Only the value heads after them
    # are reordered. `row_order` permutes equal blocks of rows, and all heads are equally wide, so a block is one head.
    before = 2 * settings.key_heads
    after_keys = (*range(before), *(before + head for head in order))
    match in_layer(tensor.name)[1].partition(".")[0]:
        case "attn_qkv":
            return replace(tensor, row_order=after_keys)
        case "ssm_conv1d":
            return replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[-1]), row_order=after_keys)
        case "attn_gate" | "ssm_alpha" | "ssm_beta":
            return replace(tensor, row_order=order)
        case "ssm_out" | "ssm_a" | "ssm_dt":
            return replace(tensor, column_order=order)
        case "ffn_gate_inp_shexp":
            return replace(tensor, shape=(1, tensor.shape[-1]))
    return tensor
