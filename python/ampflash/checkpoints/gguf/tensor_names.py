"""Gives a GGUF file's tensors the names that transformers has for them, and splits those that the converter joined."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from ampflash.checkpoints.gguf.contents import Contents
from ampflash.checkpoints.gguf.tensor_types import BY_NAME
from ampflash.errors import StartupError
from ampflash.specs import StoredTensor

Tensors = dict[str, StoredTensor]

# These map GGUF's names to transformers'. An entry for a module "X" also covers the tensor "X.weight".
LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}

_IN_LAYER = re.compile(r"blk\.([0-9]{1,4})\.(.+)")
# Tensors that `renamed` skips: RoPE's divisors, and the vision tower, audio tower and Qwen's MTP layer that Ollama's
# files hold beside the text model.
_NOT_WEIGHTS = re.compile(r"rope_freqs\.weight|(v|a|mm|mtp|model\.vision_tower)\..+")


def stacked_experts(module: str) -> dict[str, str]:
    return {f"ffn_{part}_exps": f"{module}.{part}_proj" for part in ("gate", "up", "gate_up", "down")}


def decoder_names(prefix: str, layer: Mapping[str, str]) -> dict[str, str]:
    """Extends the name map for one layer to a whole decoder. In the result, "{}" stands for a layer's number."""
    outside = {"token_embd": f"{prefix}embed_tokens", "output_norm": f"{prefix}norm", "output": "lm_head"}
    return outside | {f"blk.{{}}.{own}": f"{prefix}layers.{{}}.{theirs}" for own, theirs in layer.items()}


def in_layer(name: str) -> tuple[int, str]:
    """Splits "blk.3.attn_q.weight" into 3 and "attn_q.weight". A tensor outside the layers has the number -1."""
    found = _IN_LAYER.fullmatch(name)
    return (int(found[1]), found[2]) if found else (-1, name)


def renamed(contents: Contents, tensors: Tensors, names: Mapping[str, str]) -> Iterator[StoredTensor]:
    """Renames `tensors` by `names`. Raises for an unknown tensor, since ignoring it would give wrong answers."""
    for name, tensor in tensors.items():
        if _NOT_WEIGHTS.fullmatch(name):
            continue
        layer, rest = in_layer(name)
        key = f"blk.{{}}.{rest}" if layer >= 0 else name
        module, _, suffix = key.rpartition(".")
        if key in names:
            yield replace(tensor, name=names[key].format(layer))
        elif suffix == "weight" and module in names:
            yield from _weights_of(contents, names[module].format(layer), tensor)
        else:
            raise StartupError(
                f"{contents.origin} holds the tensor {name!r}, so it is a variant of {contents.architecture} that "
                "ampflash does not implement."
            )


def _weights_of(contents: Contents, module: str, tensor: StoredTensor) -> Iterator[StoredTensor]:
    """Names `tensor` as the weight of `module`. A stack of experts is split, as the engine reads each separately."""
    block, _, part = module.rpartition(".")
    if not block.endswith("experts"):
        yield replace(tensor, name=f"{module}.weight")
        return
    parts = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
    if len(tensor.shape) != 3 or tensor.shape[1] % len(parts) or tensor.shape[0] * len(contents.tensors) > 2**21:
        raise StartupError(f"{contents.origin}: {tensor.name} has the shape {list(tensor.shape)}, unlike any experts.")
    shape = (tensor.shape[1] // len(parts), tensor.shape[2])
    size = BY_NAME[tensor.dtype].bytes_of(shape)
    for index, (expert, name) in enumerate(product(range(tensor.shape[0]), parts)):
        yield replace(tensor, name=f"{block}.{expert}.{name}.weight", shape=shape, offset=tensor.offset + index * size)


def split_rows(contents: Contents, tensors: Tensors, joined: str, rows: Mapping[str, int]) -> None:
    """Replaces the matrix `joined` in `tensors` by its parts. `rows` maps each part's module name to its row count."""
    tensor = tensors.pop(joined)
    if len(tensor.shape) != 2 or sum(rows.values()) != tensor.shape[0] or min(rows.values()) < 1:
        raise StartupError(
            f"{contents.origin}: {joined} has the shape {list(tensor.shape)}, which does not fit the rest of its layer."
        )
    offset = tensor.offset
    for module, count in rows.items():
        name, shape = f"blk.{in_layer(joined)[0]}.{module}.weight", (count, tensor.shape[1])
        tensors[name] = replace(tensor, name=name, shape=shape, offset=offset)
        offset += BY_NAME[tensor.dtype].bytes_of(shape)


def with_separate_qkv(contents: Contents, query_rows_per_output: int = 1) -> Tensors:
    """The file's tensors, with attention's q, k and v as three matrices even if the converter joined them."""
    tensors = dict(contents.tensors)
    for name, tensor in contents.tensors.items():
        layer, rest = in_layer(name)
        if rest == "attn_qkv.weight" and (output := tensors.get(f"blk.{layer}.attn_output.weight")):
            queries = query_rows_per_output * output.shape[-1]
            keys = (tensor.shape[0] - queries) // 2
            split_rows(contents, tensors, name, {"attn_q": queries, "attn_k": keys, "attn_v": keys})
    return tensors
