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
    # With random weights, DeltaNet's output is so small that the usual epsilon would dominate its norm.
    "rms_norm_eps": 1e-12,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 24,
}
_FLOAT_GATES = tuple((f"layers.0.linear_attn.in_proj_{gate}", None) for gate in "ab")


def tiny_qwen(devices: tuple[int, ...]) -> EngineSpec:
    """`tiny_gemma`'s spec with a Qwen3.5 decoder. The embedding table, drafter and settings stay the same."""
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
    # Qwen adds 1 to its norms' weights. Leave that out, so that the random weights are as small as in `tiny_gemma` and
    # self_test.py can use the same error limits.
    decoder = replace(decoder, norm_offset=0.0)
    return replace(spec, target=replace(target, checkpoint=checkpoint, decoder=decoder, embedding_scale=1.0))
