"""ampflash's attention kernels for PyTorch tensors, with flash-attn's interface. There is no backward pass."""

from ampflash.attention.calls import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, write_kv_cache
from ampflash.attention.checks import UnsupportedCallError
from ampflash.attention.huggingface import register_with_transformers
from ampflash.attention.options import Options

__all__ = [
    "Options",
    "UnsupportedCallError",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "register_with_transformers",
    "write_kv_cache",
]
