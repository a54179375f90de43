"""Where a checkpoint's tensors are stored, and how they are quantized."""

from dataclasses import dataclass
from typing import Literal

# How quantized weights are laid out in a checkpoint. "gptq" stores each zero point minus 1, and "gptq_v2" the zero
# point itself. FP8 checkpoints count as "compressed_tensors".
Packing = Literal["gptq", "gptq_v2", "awq", "compressed_tensors"]


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """One tensor of a safetensors or GGUF file. Its bytes have been checked to lie within the file."""

    name: str
    path: str
    offset: int  # in bytes, from the start of the file
    dtype: str  # as safetensors or ggml spells it
    shape: tuple[int, ...]
    modified_ns: int = 0  # the file's mtime when its header was read; 0 if unknown
    # Set if the file stores the rows or columns in another order than the model needs. The axis is cut into len(order)
    # equal blocks, and the model's block i is the file's block order[i]. A vector counts as a single row.
    row_order: tuple[int, ...] = ()
    column_order: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Scheme:
    codec: Literal["int4", "int8", "fp8"] = "int4"
    group_size: int  # how many input channels share a scale; -1: all of them
    symmetric: bool = True
    act_order: bool = False
    block_outputs: int = 1  # how many output channels share a scale


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """A checkpoint's quantization config.

    With real weights, the tensors' shapes take priority, and this supplies only what they do not reveal. With random
    weights there are no stored tensors, so this determines the shapes.
    """

    packing: Packing
    scheme: Scheme  # the default for the decoder's layers
    # Modules that do not use `scheme`, named as in "layers.0.mlp.up_proj". A scheme of None means unquantized.
    exceptions: tuple[tuple[str, Scheme | None], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    source: str  # the folder or hub name, for messages
    tensors: tuple[StoredTensor, ...] | None  # None: random weights
    quantization: Quantization | None
