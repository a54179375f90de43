"""Gives the engine one module for each expert, however a checkpoint stores a layer's experts."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ampflash.checkpoints.safetensors import ITEM_BYTES
from ampflash.errors import StartupError
from ampflash.specs import DecoderSpec, StoredTensor
from ampflash.specs.models import ExpertsSpec

# The tensors that a linear module may have. `weight_shape` and `input_*` are allowed, but the engine never reads them.
_PARTS = (
    r"(?:weight(?:_packed|_scale|_scale_inv|_zero_point|_g_idx|_shape)?|qweight|qzeros|scales|g_idx|bias"
    r"|input_scale|input_zero_point)"
)
_MOST_TENSORS = 500_000  # limits the memory that a damaged header can take; real models have far fewer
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
    """Splits each tensor that stacks a layer's experts into views named as in `experts.0.gate_proj.weight`.

    Raises if an expert block has a tensor that the engine would not read, since ignoring it would give wrong output.
    """
    listed: dict[str, StoredTensor] = {}
    renamed = list(map(_without_moe, tensors))
    # In a Gemma layer that has `experts`, the `mlp` is the shared expert, so it counts as part of the expert block.
    with_experts = {tensor.name.partition(".experts.")[0] for tensor in renamed if ".experts." in tensor.name}
    for tensor in renamed:
        in_block = _IN_BLOCK.search(tensor.name) or tensor.name.partition(".mlp.")[0] in with_experts
        views: Iterable[StoredTensor] = (tensor,)
        if stacked := _STACKED.fullmatch(tensor.name) if "_proj" in tensor.name else None:
            views = _views(tensor, stacked, source)
        # An empty tensor is allowed, because llm-compressor leaves one beside the stacked experts.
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
    """Raises if the weights have experts but the config has none. The model would otherwise load as a dense one."""
    if any(isinstance(layer.feed_forward, ExpertsSpec) for layer in decoder.layers):
        return
    if unread := next((tensor.name for tensor in tensors if _IN_BLOCK.search(tensor.name)), None):
        raise StartupError(
            f"{source} has the tensor {unread}, but its config has no experts. Use the model's own config."
        )


def _views(stack: StoredTensor, name: re.Match[str], source: str) -> Iterator[StoredTensor]:
    if (part := name["part"]) is None:  # a stored shape or an activation scale, which the engine never reads
        return
    matrices = name["matrix"].split("_")
    experts, *shape = stack.shape or (0,)
    # In gate_up_proj, the first half of the rows is gate and the second half is up. Both matrices share the whole of
    # `_g_idx`, which has an entry for each input, and the whole of a scale that has only one row.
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
