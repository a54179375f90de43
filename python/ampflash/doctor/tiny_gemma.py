"""A two-layer Gemma-4 and a DFlash drafter with random weights, for testing the kernels.

They have the 31B's attention head shapes and weight formats, but a small hidden size.
"""

from dataclasses import replace

from ampflash.checkpoints.dflash import read_dflash
from ampflash.checkpoints.gemma4 import Gemma4Config
from ampflash.schema import parse
from ampflash.specs import Checkpoint, EngineSpec, Quantization, Scheme
from ampflash.startup.devices import nccl_library

VOCABULARY = 1024
WINDOW = 128
_NAME = "the self-test's model"
_STACK = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "max_position_embeddings": 512,
    "num_attention_heads": 32,
}
_TARGET = _STACK | {
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": False,  # a tied random head would mostly predict its own input token
}
_DRAFTER = _STACK | {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "use_sliding_window": True,
    "dflash_config": {"target_layer_ids": [0, 1], "block_size": 16, "mask_token_id": 4, "input_embedding_scale": 22.5},
}


def tiny_gemma(devices: tuple[int, ...]) -> EngineSpec:
    int4 = Quantization(packing="gptq", scheme=Scheme(group_size=128))
    checkpoint = Checkpoint(source=_NAME, tensors=None, quantization=int4)
    stored = parse(Gemma4Config, _TARGET, _NAME).target(_NAME, checkpoint, "gemma4", "model.")
    target = replace(stored, table_precision="int8", head_in_halves=True)
    drafter = read_dflash(_NAME, _DRAFTER, replace(checkpoint, quantization=None), target)
    # Raise the drafter's attention score scale. With random weights its attention would otherwise be almost uniform,
    # and a wrong mask would barely change the output.
    layers = tuple(replace(layer, score_scale=1.0) for layer in drafter.decoder.attention_layers().values())
    return EngineSpec(
        target=target,
        drafter=replace(drafter, decoder=replace(drafter.decoder, layers=layers), drafting="trees_with_lookup"),
        devices=devices,
        nccl_library=nccl_library(),
        max_num_seqs=1,
        max_num_batched_tokens=256,
        kv_cache_bytes=64 * 2**20,
        prefix_caching=False,
    )
