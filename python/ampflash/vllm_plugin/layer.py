"""One layer's attention on vLLM's cache. This module does not import vLLM; backend.py adapts it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ampflash.attention import kernels

# For each of vLLM's cache types, the 8-bit dtype to view its bytes as; None where it has the model's dtype.
CACHE_TYPES: dict[str, torch.dtype | None] = {
    "auto": None,
    "bfloat16": None,
    "float16": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_per_token_head": torch.float8_e4m3fn,
    "int8_per_token_head": torch.int8,
}


def content_bytes(head_size: int) -> int:
    """The cache bytes for one token and KV head in an 8-bit cache: the key, the value, their scales, and padding.

    The padding keeps keys aligned. It grows with the head size, so that in Gemma-4 the page size of one kind of layer
    (sliding or global) stays a multiple of the other's. Otherwise vLLM would pad the global layers' pages to twice
    their size.
    """
    return 2 * head_size + kernels.VECTOR_BYTES * -(-head_size // 256)


@dataclass
class Batch:
    """One step's attention metadata. Its tensors stay at fixed addresses, so that a CUDA graph can replay the step."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    # For each query token that is part of an image, the range of that image's key positions. Do not rename: vLLM 0.35
    # clears this field by name, to keep Gemma-4's global layers causal.
    mm_prefix_query_range_tensor: Tensor | None = None


class CacheViews(NamedTuple):
    k: Tensor
    v: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None


@dataclass
class PagedLayer:
    head_size: int
    scale: float
    sliding_window: int | None
    soft_cap: float
    cache_type: str
    batch_invariant: bool = False

    def views(self, layer: torch.nn.Module, kv_cache: Tensor) -> CacheViews:
        """Splits vLLM's cache [blocks, KV heads, block size, content], with any strides, into key and value views."""
        size = self.head_size
        byte_type = CACHE_TYPES[self.cache_type]
        tokens = (kv_cache if byte_type is None else kv_cache.view(byte_type)).transpose(1, 2)
        k, v = tokens[..., :size], tokens[..., size : 2 * size]
        if byte_type is None:
            return CacheViews(k, v, None, None)
        if not self.cache_type.endswith("per_token_head"):
            return CacheViews(k, v, layer.get_buffer("_k_scale"), layer.get_buffer("_v_scale"))
        scales = tokens[..., 2 * size :].view(torch.float32)
        return CacheViews(k, v, scales[..., 0], scales[..., 1])

    def write(self, layer: torch.nn.Module, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if kv_cache.numel() > 0:
            kernels.write_cache(*self.views(layer, kv_cache), key, value, slots)

    def attend(
        self, layer: torch.nn.Module, query: Tensor, kv_cache: Tensor, batch: Batch | None, output: Tensor
    ) -> Tensor:
        if batch is None:  # vLLM's memory profiling run: allocate the workspace now, so that it is counted
            kernels.workspace(query.device)
            return output.zero_()
        cache = self.views(layer, kv_cache)
        reach = -1 if self.sliding_window is None else self.sliding_window - 1
        rows = batch.num_actual_tokens
        spans = batch.mm_prefix_query_range_tensor
        # vLLM 0.36 keeps Gemma-4's global layers causal within images by setting their `use_mm_prefix` to False.
        if spans is not None and not layer.use_mm_prefix:
            spans = None
        kernels.attend(
            out=output[:rows],
            log_sum_exp=None,
            q=query[:rows],
            k=cache.k,
            v=cache.v,
            table=batch.block_table,
            row_starts=batch.query_start_loc,
            lengths=batch.seq_lens[: batch.query_start_loc.shape[0] - 1],
            max_rows=batch.max_query_len,
            scale=self.scale,
            window_left=reach,
            window_right=0 if batch.causal else reach,
            soft_cap=self.soft_cap,
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
            spans=spans,
            span_rule="inside_window" if getattr(layer, "mm_prefix_clamp_sliding_window", False) else "beyond_window",
            batch_invariant=self.batch_invariant,
        )
        return output
