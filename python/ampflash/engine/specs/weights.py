"""Where tensors lie, and how they are packed."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """One tensor of a safetensors file that is known to be whole."""

    name: str
    path: str
    offset: int  # from the start of the file
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How int4 modules are stored. A module that still has a float `.weight` is read as such."""

    # "gptq" stores zero - 1, "gptq_v2" the zero itself; "awq" packs along the outputs.
    packing: Literal["gptq", "gptq_v2", "awq", "compressed_tensors"]
    group_size: int  # -1: one group a row
    symmetric: bool


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    source: str  # the folder or hub name, for messages
    tensors: tuple[StoredTensor, ...] | None  # None: random values
    quantization: Quantization | None
