"""ggml's tensor types: the ones that the engine reads, and the names of the others."""

import math
from typing import NamedTuple

from ampflash.specs import StoredTensor


class TensorType(NamedTuple):
    name: str
    block_weights: int  # a row is stored as blocks of this many weights
    block_bytes: int

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes


SUPPORTED = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    23: TensorType("IQ4_XS", 256, 136),
}
BY_NAME = {kind.name: kind for kind in SUPPORTED.values()}

_OTHERS = {
    9: "Q8_1",
    10: "Q2_K",
    15: "Q8_K",
    41: "Q1_0",
    42: "Q2_0",
    34: "TQ1_0",
    35: "TQ2_0",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    22: "IQ2_S",
    29: "IQ1_M",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    39: "MXFP4",
    40: "NVFP4",
    43: "F8_E4M3",
    # These are types of the fork ik_llama.cpp.
    133: "Q6_0",
    137: "IQ2_K",
    138: "IQ3_K",
    139: "IQ4_K",
    140: "IQ5_K",
    141: "IQ6_K",
    157: "IQ2_KL",
    144: "IQ4_KS",
    145: "IQ2_KS",
    146: "IQ4_KSS",
    152: "IQ5_KS",
    156: "IQ3_KS",
    153: "IQ2_KT",
    154: "IQ3_KT",
    155: "IQ4_KT",
    158: "IQ1_KT",
}


def is_in_blocks(tensor: StoredTensor) -> bool:
    return tensor.dtype in BY_NAME and BY_NAME[tensor.dtype].block_weights > 1


def unsupported_name(number: int) -> str:
    return _OTHERS.get(number, f"number {number}")
