"""Gives the engine one module for each expert, however a checkpoint stores a layer's experts."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ampflash.checkpoints.safetensors import ITEM_BYTES
from ampflash.errors import StartupError
from ampflash.specs import DecoderSpec, StoredTensor
from ampflash.specs.models import ExpertsSpec

# The tensors that the engine reads of a linear module, and those that hold nothing it needs: the module's shape, and
# settings for activations, whose precision the engine picks itself.
_PARTS = (
    r"(?:weight(?:_packed|_scale|_scale_inv|_zero_point|_g_idx|_shape)?|qweight|qzeros|scales|g_idx|bias"
    r"|input_scale|input_zero_point)"
)
_MOST_TENSORS = 500_000  # four times as many as the largest model has; bounds what a damaged header can cost
_IN_BLOCK = re.compile(r"layers\.\d+\.(?:mlp\.)?(?:experts|router|moe|shared_expert|shared_expert_gate|gate)\.")
_UNDERSTOOD = re.compile(
    rf"(?:experts\.\d+|shared_expert|mlp)\.(?:gate|up|down)_proj\.{_PARTS}$"
    rf"|(?:router\.proj|mlp\.gate|shared_expert_gate)\.{_PARTS}$|router\.(?:per_expert_)?scale$"
)
_STACKED = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<matrix>gate_up|gate|up|down)_proj(?:\.weight)?(?:"
    r"(?P<part>|_packed|_scale|_scale_inv|_zero_point|_g_idx)|_shape|[._](?:input|activation)_(?:scale|zero_point))"
)


def per_expert(tensors: Iterable[StoredTensor], source: str) -> tuple[StoredTensor, ...]:
    """Replaces each stack of experts by views of its parts, named as in `experts.0.gate_proj.weight`.

    Any other tensor of an expert block that the engine would not read is an error, as the model would be wrong without.
    """
    listed: dict[str, StoredTensor] = {}
    renamed = list(map(_without_moe, tensors))
    # Gemma's shared expert is the `mlp` beside a layer's `experts`.
    with_experts = {tensor.name.partition(".experts.")[0] for tensor in renamed if ".experts." in tensor.name}
    for tensor in renamed:
        in_block = _IN_BLOCK.search(tensor.name) or tensor.name.partition(".mlp.")[0] in with_experts
        views: Iterable[StoredTensor] = (tensor,)
        if stacked := _STACKED.fullmatch(tensor.name) if "_proj" in tensor.name else None:
            views = _views(tensor, stacked, source)
        # llm-compressor leaves an empty tensor beside its stacks.
        elif in_block and not _UNDERSTOOD.search(tensor.name) and 0 not in tensor.shape:
            raise StartupError(
                f"{source} has the tensor {tensor.name}, which ampflash does not understand. "
                "Use a checkpoint in one of the formats of docs/formats.md."
            )
        for view in views:
            if listed.setdefault(view.name, view) is not view:
                raise StartupError(f"{source} stores {view.name} twice, under different names. Download it again.")
            if len(listed) > _MOST_TENSORS:
                raise StartupError(f"{source} has more than {_MOST_TENSORS:,} tensors, counting each expert's.")
    for name, tensor in listed.items():
        is_scaled = f"{name}_scale" in listed or f"{name}_scale_inv" in listed
        if is_scaled and tensor.dtype in ("BF16", "F16", "F32") and _IN_BLOCK.search(name):
            raise StartupError(f"{source} stores {name} as {tensor.dtype}, but with scales, so its meaning is unclear.")
    return tuple(listed.values())


def _without_moe(tensor: StoredTensor) -> StoredTensor:
    """Some quantizers name Gemma's experts as vLLM does internally: `moe.experts` where transformers has `experts`."""
    name = tensor.name.replace(".moe.experts.", ".experts.")
    return tensor if name == tensor.name else replace(tensor, name=name)


def refuse_unread_experts(tensors: Iterable[StoredTensor], decoder: DecoderSpec, source: str) -> None:
    """Without `enable_moe_block`, a Gemma's weights would load as a dense model that ignores its experts."""
    if any(isinstance(layer.feed_forward, ExpertsSpec) for layer in decoder.layers):
        return
    if unread := next((tensor.name for tensor in tensors if _IN_BLOCK.search(tensor.name)), None):
        raise StartupError(
            f"{source} has the tensor {unread}, but its config has no experts. Use the model's own config."
        )


def _views(stack: StoredTensor, name: re.Match[str], source: str) -> Iterator[StoredTensor]:
    if (part := name["part"]) is None:
        return
    matrices = name["matrix"].split("_")
    experts, *shape = stack.shape or (0,)
    # Gate's half comes before up's. They share an act-order, which lists inputs, and may share one scale.
    is_halved = len(matrices) == 2 and part != "_g_idx" and shape[:1] > [1]
    is_valid = experts > 0 and (len(shape) == 2 or part in ("_g_idx", "_scale", "_scale_inv"))
    if not is_valid or stack.dtype not in ITEM_BYTES or (is_halved and shape[0] % 2):
        raise StartupError(
            f"{source} has the tensor {stack.name} of type {stack.dtype} and shape {list(stack.shape)}, "
            "which is no stack of experts' matrices."
        )
    expert_bytes = math.prod(shape) * ITEM_BYTES[stack.dtype]
    if is_halved:
        shape[0] //= 2
    for expert in range(experts):
        for index, matrix in enumerate(matrices):
            yield replace(
                stack,
                name=f"{name['experts']}.{expert}.{matrix}_proj.weight{part}",
                offset=stack.offset + expert * expert_bytes + (index * expert_bytes // 2 if is_halved else 0),
                shape=tuple(shape),
            )
