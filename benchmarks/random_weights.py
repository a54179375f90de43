"""Writes random weights that match a folder's config.json: Gemma-4 in AutoRound's int4, or a DFlash drafter of z-lab's.

    python benchmarks/random_weights.py FOLDER...

With a release's config, tokenizer and template in the folder, the model then loads as the release does, and says noise.
"""

import argparse
import json
import math
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

SHARD_TENSORS = 100

Json = dict[str, Any]


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    content: str


def make_pools() -> dict[str, tuple[str, bytes]]:
    """For each kind of tensor, its dtype and a pool of random values. The pool's size is prime, so that rows differ."""
    import numpy as np  # imported late: writing configs alone must work without numpy

    def bf16(values: np.ndarray) -> np.ndarray:
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2")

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


def layer_linears(config: Json, kv_heads: int, head_dim: int) -> dict[str, tuple[int, int]]:
    hidden, width, attended = (
        config["hidden_size"],
        config["intermediate_size"],
        config["num_attention_heads"] * head_dim,
    )
    return {
        "self_attn.q_proj": (attended, hidden),
        "self_attn.k_proj": (kv_heads * head_dim, hidden),
        "self_attn.v_proj": (kv_heads * head_dim, hidden),
        "self_attn.o_proj": (hidden, attended),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }


def layer_norms(prefix: str, hidden: int, head_dim: int, *stream_norms: str) -> Iterator[Tensor]:
    for name in ("input", "post_attention", *stream_norms):
        yield Tensor(f"{prefix}{name}_layernorm.weight", (hidden,), "gains")
    for name in "qk":
        yield Tensor(f"{prefix}self_attn.{name}_norm.weight", (head_dim,), "gains")


def float_layers(config: Json, prefix: str, suffix: str, *stream_norms: str) -> Iterator[Tensor]:
    linears = layer_linears(config, config["num_key_value_heads"], config["head_dim"])
    for index in range(config["num_hidden_layers"]):
        yield from layer_norms(f"{prefix}{index}.", config["hidden_size"], config["head_dim"], *stream_norms)
        yield from (Tensor(f"{prefix}{index}.{module}{suffix}", size, "weights") for module, size in linears.items())


def target_tensors(config: Json) -> Iterator[Tensor]:
    text, group = config["text_config"], config["quantization_config"]["group_size"]
    hidden = text["hidden_size"]
    yield Tensor("model.language_model.embed_tokens.weight", (text["vocab_size"], hidden), "weights")
    yield Tensor("model.language_model.norm.weight", (hidden,), "gains")
    for index, kind in enumerate(text["layer_types"]):
        prefix = f"model.language_model.layers.{index}."
        scope = "global_" if kind == "full_attention" else ""
        head_dim = text[f"{scope}head_dim"]
        yield Tensor(f"{prefix}layer_scalar", (1,), "gains")
        yield from layer_norms(prefix, hidden, head_dim, "pre_feedforward", "post_feedforward")
        for module, (outputs, inputs) in layer_linears(text, text[f"num_{scope}key_value_heads"], head_dim).items():
            if kind == "full_attention" and module == "self_attn.v_proj":
                continue
            yield Tensor(f"{prefix}{module}.qweight", (inputs // 8, outputs), "codes")
            yield Tensor(f"{prefix}{module}.qzeros", (inputs // group, outputs // 8), "zeros")
            yield Tensor(f"{prefix}{module}.scales", (inputs // group, outputs), "scales")


def tower_tensors(config: Json) -> Iterator[Tensor]:
    if not (tower := config.get("vision_config")):
        return
    prefix, hidden = "model.vision_tower.", tower["hidden_size"]
    patches = f"{prefix}patch_embedder."
    yield Tensor(f"{patches}input_proj.weight", (hidden, 3 * tower["patch_size"] ** 2), "weights")
    yield Tensor(f"{patches}position_embedding_table", (2, tower["position_embedding_size"], hidden), "weights")
    yield from float_layers(tower, f"{prefix}encoder.layers.", ".linear.weight", "pre_feedforward", "post_feedforward")
    yield from (Tensor(prefix + name, (hidden,), "gains") for name in ("std_bias", "std_scale"))
    text_hidden = config["text_config"]["hidden_size"]
    yield Tensor("model.embed_vision.embedding_projection.weight", (text_hidden, hidden), "weights")


def drafter_tensors(layers: Json, taps: int) -> Iterator[Tensor]:
    hidden = layers["hidden_size"]
    yield Tensor("fc.weight", (hidden, taps * hidden), "weights")
    yield Tensor("hidden_norm.weight", (hidden,), "gains")
    yield Tensor("norm.weight", (hidden,), "gains")
    yield from float_layers(layers, "layers.", ".weight")


def tensors_for(config: Json) -> list[Tensor]:
    if "dflash_config" in config:
        return list(drafter_tensors(config, len(config["dflash_config"]["target_layer_ids"])))
    return [*target_tensors(config), *tower_tensors(config)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    for folder in parser.parse_args().folders:
        if any(folder.glob("*.safetensors*")):
            parser.error(f"{folder} has weights, which may be the real ones")
        try:
            tensors = tensors_for(json.loads((folder / "config.json").read_bytes()))
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"{folder} has no config.json of a kind that this script knows: {error!r}")
        write_weights(folder, tensors)


if __name__ == "__main__":
    main()
