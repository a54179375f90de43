"""Writes ggml.safetensors beside this file: random weights in each ggml type, as llama.cpp's quantizer writes them.

    python tests/formats/make_ggml.py PATH/TO/libggml-base.so

"TYPE.blocks" has the bytes, and "TYPE.values" what the `gguf` package makes of them. The tests need neither tool.
"""

import argparse
import ctypes
from importlib.metadata import version
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ3_S", "IQ4_NL", "IQ4_XS")
WEIGHTS = 3072


def random_weights() -> np.ndarray:
    """Groups differ in spread and mean, to use the whole range of scales and minimums. Some are zero, or tiny."""
    random = np.random.default_rng(0)
    spreads = 0.03 * random.uniform(0.1, 1, (WEIGHTS // 32, 1))
    groups = spreads * (random.normal(size=(WEIGHTS // 32, 32)) + random.normal(size=spreads.shape))
    groups[3] = groups[8:16] = 0
    groups[16:24] *= 1e-2  # its fp16 scales are subnormal
    return groups.astype(np.float32).ravel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    quantize = ctypes.CDLL(parser.parse_args().library).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    weights, tensors = random_weights(), {}
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = np.zeros((WEIGHTS // block_weights, block_bytes), np.uint8)
        quantize(kind, weights.ctypes.data, blocks.ctypes.data, 0, 1, WEIGHTS, None)
        tensors |= {f"{name}.blocks": blocks, f"{name}.values": gguf.dequantize(blocks, kind)}
    save_file(tensors, Path(__file__).with_name("ggml.safetensors"), {"gguf": version("gguf")})


if __name__ == "__main__":
    main()
