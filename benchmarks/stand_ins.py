"""Writes full-size stand-ins for Gemma-4-31B and its drafters: real shapes and formats, random values.

    python benchmarks/stand_ins.py models             # configs alone, for --load-format dummy
    python benchmarks/stand_ins.py models --weights   # and 30 GB of safetensors

The tokenizer is the miniature's, so a stand-in can be served. What it says is noise.
"""

import argparse
import json
import math
import shutil
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MINIATURE = Path(__file__).parents[1] / "tests" / "miniature"
HIDDEN, VOCABULARY, POSITIONS, GROUP = 5376, 262144, 262144, 128
SHARD_TENSORS = 100

Json = dict[str, Any]


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    content: str


def bf16(values: np.ndarray) -> np.ndarray:
    return (values.astype("<f4").view("<u4") >> 16).astype("<u2")


def make_pools() -> dict[str, tuple[str, bytes]]:
    """For each kind of content, its type and values to repeat. The count is prime, so rows differ."""
    random, count = np.random.default_rng(0), 4_000_037
    pools = {
        "weights": ("BF16", bf16(random.normal(0, 0.02, count))),
        "gains": ("BF16", bf16(random.uniform(0.4, 0.6, count))),
        "codes": ("I32", random.integers(0, 2**32, count, dtype="<u4")),
        "scales": ("F16", random.uniform(-0.005, 0.005, count).astype("<f2")),
        "zeros": ("I32", np.full(count, 0x77777777, "<u4")),
        "offsets": ("I64", np.zeros(count, "<i8")),
        "flags": ("BOOL", np.arange(count) < 32000),
    }
    return {content: (dtype, values.tobytes()) for content, (dtype, values) in pools.items()}


def write_file(path: Path, tensors: list[Tensor], pools: dict[str, tuple[str, bytes]]) -> None:
    header, sizes = {}, []
    for name, shape, content in tensors:
        dtype = pools[content][0]
        sizes.append(math.prod(shape) * {"BOOL": 1, "I32": 4, "I64": 8}.get(dtype, 2))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [sum(sizes[:-1]), sum(sizes)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor, size in zip(tensors, sizes, strict=True):
            pool = memoryview(pools[tensor.content][1])
            for done in range(0, size, len(pool)):
                file.write(pool[: size - done])


def write_weights(folder: Path, tensors: list[Tensor]) -> None:
    shards = [tensors[first : first + SHARD_TENSORS] for first in range(0, len(tensors), SHARD_TENSORS)]
    names = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        weight_map = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    pools = make_pools()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name, shard: write_file(folder / name, shard, pools), names, shards))


def layer_linears(heads: int, kv_heads: int, head_dim: int, width: int) -> dict[str, tuple[int, int]]:
    return {
        "self_attn.q_proj": (heads * head_dim, HIDDEN),
        "self_attn.k_proj": (kv_heads * head_dim, HIDDEN),
        "self_attn.v_proj": (kv_heads * head_dim, HIDDEN),
        "self_attn.o_proj": (HIDDEN, heads * head_dim),
        "mlp.gate_proj": (width, HIDDEN),
        "mlp.up_proj": (width, HIDDEN),
        "mlp.down_proj": (HIDDEN, width),
    }


def layer_norms(prefix: str, head_dim: int, *stream_norms: str) -> Iterator[Tensor]:
    for name in ("input", "post_attention", *stream_norms):
        yield Tensor(f"{prefix}{name}_layernorm.weight", (HIDDEN,), "gains")
    for name in "qk":
        yield Tensor(f"{prefix}self_attn.{name}_norm.weight", (head_dim,), "gains")


def target_tensors(config: Json) -> Iterator[Tensor]:
    yield Tensor("model.language_model.embed_tokens.weight", (VOCABULARY, HIDDEN), "weights")
    yield Tensor("model.language_model.norm.weight", (HIDDEN,), "gains")
    for index, kind in enumerate(config["text_config"]["layer_types"]):
        prefix = f"model.language_model.layers.{index}."
        kv_heads, head_dim = (4, 512) if kind == "full_attention" else (16, 256)
        yield Tensor(f"{prefix}layer_scalar", (1,), "gains")
        yield from layer_norms(prefix, head_dim, "pre_feedforward", "post_feedforward")
        for module, (outputs, inputs) in layer_linears(32, kv_heads, head_dim, 21504).items():
            if kind == "full_attention" and module == "self_attn.v_proj":
                continue
            yield Tensor(f"{prefix}{module}.qweight", (inputs // 8, outputs), "codes")
            yield Tensor(f"{prefix}{module}.qzeros", (inputs // GROUP, outputs // 8), "zeros")
            yield Tensor(f"{prefix}{module}.scales", (inputs // GROUP, outputs), "scales")


def drafter_tensors(layers: Json, taps: int) -> Iterator[Tensor]:
    yield Tensor("fc.weight", (HIDDEN, taps * HIDDEN), "weights")
    yield Tensor("hidden_norm.weight", (HIDDEN,), "gains")
    yield Tensor("norm.weight", (HIDDEN,), "gains")
    shape = (layers[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"))
    linears = layer_linears(*shape)
    for index in range(layers["num_hidden_layers"]):
        yield from layer_norms(f"layers.{index}.", layers["head_dim"])
        yield from (Tensor(f"layers.{index}.{module}.weight", size, "weights") for module, size in linears.items())


def full_size(name: str, section: str | None, **changes: Any) -> Json:
    """The miniatures' configs have the released ones' keys; only the sizes differ."""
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
    # The tower counts in a plan. It gets no weights, so a stand-in with weights serves text only.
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
    """The first release, of April 2026, as third parties describe it."""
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
        # Unlike the real one it is no copy of the target's table, which makes the memory plan harder to meet.
        Tensor("embed_tokens.weight", (VOCABULARY, HIDDEN), "gains"),
        Tensor("lm_head.weight", (32000, HIDDEN), "weights"),
        Tensor("d2t", (32000,), "offsets"),
        Tensor("t2d", (VOCABULARY,), "flags"),
    ]


MODELS = {
    "gemma-4-31B-it-int4-AutoRound": target,
    "gemma-4-31B-it-speculator-dflash": redhat_drafter,
    "gemma-4-31B-it-DFlash": zlab_drafter,
}


def compressed(layout: str, **weights: Any) -> Json:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*vision.*"],
    }


# The target's other releases, as their model cards and third parties describe them. These get no weights.
OTHER_FORMATS = {
    "gemma-4-31B-it-qat-w4a16-ct": compressed("pack-quantized", num_bits=4, group_size=32),
    "gemma-4-31B-it-AWQ-4bit": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "gemma-4-31B-it-AWQ": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 64,
        "modules_to_not_convert": ["model.layers.0."],
    },
    "gemma-4-31B-it-FP8-dynamic": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "gemma-4-31B-it-FP8-block": compressed("float-quantized", num_bits=8, type="float", strategy="block"),
}


def write_configs(folder: Path, config: Json, *, with_tokenizer: bool) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if with_tokenizer:
        for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
            shutil.copyfile(MINIATURE / "target-autoround" / file, folder / file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", action="store_true")
    arguments = parser.parse_args()
    if taken := [name for name in (*MODELS, *OTHER_FORMATS) if (arguments.folder / name).exists()]:
        parser.error(f"{arguments.folder / taken[0]} exists and may be the real model; choose another folder")
    for name, describe in MODELS.items():
        config, tensors = describe()
        write_configs(arguments.folder / name, config, with_tokenizer=describe is target)
        if arguments.weights:
            write_weights(arguments.folder / name, tensors)
    for name, settings in OTHER_FORMATS.items():
        write_configs(arguments.folder / name, target()[0] | {"quantization_config": settings}, with_tokenizer=True)


if __name__ == "__main__":
    main()
