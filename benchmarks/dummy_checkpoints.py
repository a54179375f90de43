"""Writes dummy checkpoints of Gemma-4 and Qwen models and their drafters: real shapes and formats, random values.

    python benchmarks/dummy_checkpoints.py models             # configs alone, for --load-format dummy
    python benchmarks/dummy_checkpoints.py models --weights   # and 30 GB of safetensors, for Gemma-4-31B

The 31B's tokenizer is the miniature's, so it can be served; the replies are noise. To fill a folder that holds a
release's own config and tokenizer, use random_weights.py.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

from dummy_experts import expert_configs
from dummy_gemma_12b import CONFIGS_12B
from dummy_qwen import QWEN_CONFIGS
from random_weights import Json, Tensor, drafter_tensors, target_tensors, write_weights

MINIATURE = Path(__file__).resolve().parents[1] / "tests" / "miniature"
HIDDEN, VOCABULARY, POSITIONS = 5376, 262144, 262144
TARGET, FP8_TARGET, DRAFTER = "gemma-4-31B-it-int4-AutoRound", "gemma-4-31B-it-FP8-dynamic", "gemma-4-31B-it-DFlash"


def full_size(name: str, section: str | None, **changes: Any) -> Json:
    """The config of one of the tiny test models in tests/miniature, scaled up to the released model's sizes."""
    config: Json = json.loads((MINIATURE / name / "config.json").read_bytes())
    sizes = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS}
    (config[section] if section else config).update(sizes, **changes)
    return config


def target() -> tuple[Json, list[Tensor]]:
    config = full_size(
        "target-autoround",
        "text_config",
        intermediate_size=21504,
        num_hidden_layers=60,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 10,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
        sliding_window=1024,
    )
    # The vision tower counts in the memory plan. --weights writes none for it, so those files serve text only.
    config["vision_config"] = {
        "model_type": "gemma4_vision",
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
        "position_embedding_size": 10240,
        "standardize": True,
    }
    return config, list(target_tensors(config))


def zlab_drafter() -> tuple[Json, list[Tensor]]:
    config = full_size(
        "drafter-zlab",
        None,
        intermediate_size=10752,
        num_hidden_layers=5,
        layer_types=["sliding_attention"] * 4 + ["full_attention"],
        num_attention_heads=64,
        num_key_value_heads=8,
        sliding_window=2048,
        num_target_layers=60,
        dflash_config={"mask_token_id": 4, "target_layer_ids": [1, 12, 23, 35, 46, 57]},
    )
    return config, list(drafter_tensors(config, 6))


def redhat_drafter() -> tuple[Json, list[Tensor]]:
    """The config and tensors of RedHatAI's first DFlash drafter (April 2026), from third parties' descriptions."""
    config = full_size(
        "drafter-speculators",
        "transformer_layer_config",
        intermediate_size=21504,
        num_hidden_layers=5,
        num_attention_heads=32,
        num_key_value_heads=16,
    )
    config.update(aux_hidden_state_layer_ids=[1, 17, 29, 47, 58], draft_vocab_size=32000)
    config["speculators_config"]["verifier"]["name_or_path"] = "google/gemma-4-31B-it"
    return config, [
        *drafter_tensors(config["transformer_layer_config"], 5),
        # This embedding differs from the target's, so it cannot be shared: the worst case for memory.
        Tensor("embed_tokens.weight", (VOCABULARY, HIDDEN), "gains"),
        Tensor("lm_head.weight", (32000, HIDDEN), "weights"),
        Tensor("d2t", (32000,), "offsets"),
        Tensor("t2d", (VOCABULARY,), "flags"),
    ]


MODELS = {
    TARGET: target,
    "gemma-4-31B-it-speculator-dflash": redhat_drafter,
    DRAFTER: zlab_drafter,
}


def compressed(layout: str, **weights: Any) -> Json:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*vision.*"],
    }


# Other quantized releases of Gemma-4-31B, from their model cards and third parties. Only their configs are written.
OTHER_FORMATS = {
    "gemma-4-31B-it-qat-w4a16-ct": compressed("pack-quantized", num_bits=4, group_size=32),
    "gemma-4-31B-it-AWQ-4bit": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "gemma-4-31B-it-AWQ": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 64,
        "modules_to_not_convert": ["model.layers.0."],
    },
    FP8_TARGET: compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "gemma-4-31B-it-FP8-block": compressed("float-quantized", num_bits=8, type="float", strategy="block"),
}
CONFIGS_ALONE = CONFIGS_12B | QWEN_CONFIGS | expert_configs(target()[0])


def write_configs(folder: Path, config: Json, *, with_tokenizer: bool) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if with_tokenizer:
        for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(MINIATURE / "target-autoround" / file, folder / file)


def write_all(folder: Path, *, with_weights: bool = False) -> None:
    for name, describe in MODELS.items():
        config, tensors = describe()
        write_configs(folder / name, config, with_tokenizer=describe is target)
        if with_weights:
            write_weights(folder / name, tensors)
    for name, settings in OTHER_FORMATS.items():
        write_configs(folder / name, target()[0] | {"quantization_config": settings}, with_tokenizer=True)
    for name, config in CONFIGS_ALONE.items():
        write_configs(folder / name, config, with_tokenizer=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", action="store_true")
    arguments = parser.parse_args()
    if taken := [name for name in (*MODELS, *OTHER_FORMATS, *CONFIGS_ALONE) if (arguments.folder / name).exists()]:
        parser.error(f"{arguments.folder / taken[0]} exists and may be the real model; choose another folder")
    write_all(arguments.folder, with_weights=arguments.weights)


if __name__ == "__main__":
    main()
