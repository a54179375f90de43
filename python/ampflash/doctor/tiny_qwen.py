"""A two-layer Qwen3.5 with random weights and the 27B's head shapes, for testing the kernels that Gemma lacks."""

from dataclasses import replace

from ampflash.checkpoints.qwen3_5 import Qwen35Config
from ampflash.doctor.tiny_gemma import tiny_gemma
from ampflash.schema import parse
from ampflash.specs import EngineSpec, Quantization, Scheme

_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 512,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-12,  # random weights give DeltaNet so small an output that the usual value would hide it
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 24,
}
_FLOAT_GATES = tuple((f"layers.0.linear_attn.in_proj_{gate}", None) for gate in "ab")


def tiny_qwen(devices: tuple[int, ...]) -> EngineSpec:
    """Replaces the decoder of `tiny_gemma`, and keeps its tables, drafter and settings."""
    spec = tiny_gemma(devices)
    target, name = spec.target, spec.target.checkpoint.source
    sizes = {
        "vocab_size": target.vocab_size,
        "hidden_size": target.decoder.hidden_size,
        "max_position_embeddings": target.max_positions,
    }
    decoder = parse(Qwen35Config, _LAYERS | sizes, name).decoder(name, prefix="model.")
    int4 = Quantization(packing="gptq", scheme=Scheme(group_size=128), exceptions=_FLOAT_GATES)
    checkpoint = replace(target.checkpoint, quantization=int4)
    # Without the offset, the norms' random weights are as small as Gemma's, so that the same limits apply.
    decoder = replace(decoder, norm_offset=0.0)
    return replace(spec, target=replace(target, checkpoint=checkpoint, decoder=decoder, embedding_scale=1.0))
