"""The backend, metadata builder and implementation classes that vLLM requires of an attention back end."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import __version__, envs
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges
from vllm.v1.kv_cache_interface import AttentionSpec

from ampflash.attention import UnsupportedCallError
from ampflash.attention.checks import HEAD_SIZES, PAGE_MULTIPLE
from ampflash.vllm_plugin.layer import CACHE_TYPES, Batch, PagedLayer, content_bytes
from ampflash.vllm_plugin.releases import warn_if_unchecked

warn_if_unchecked(__version__)


class AmpflashBuilder(AttentionMetadataBuilder[Batch]):
    # CUDA graphs are supported only for batches whose queries all have one length. The kernel launch depends on
    # max_query_len, and a replayed mixed batch could hold a longer query than its graph was captured with.
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # must be overridden, as vLLM declares it abstract
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise UnsupportedCallError(["requests of one batch must be all causal or all non-causal"])
        return Batch(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            causal=common.causal,
            mm_prefix_query_range_tensor=self._image_spans(common),
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """Does nothing: the metadata's tensors are vLLM's own buffers, so they are already up to date."""

    def _image_spans(self, common: CommonAttentionMetadata) -> Tensor | None:
        """For each query token, the range of positions of the image that it belongs to.

        None if this step has no image token, as is always so in decoding.
        """
        if not common.mm_req_doc_ranges or not any(common.mm_req_doc_ranges.values()):
            return None
        lengths = common.seq_lens_cpu_upper_bound  # exact during prefill, the only time that queries are image tokens
        # A fresh pinned buffer each step, because an earlier asynchronous copy may still be reading the previous one.
        spans = torch.full(
            (common.num_actual_tokens, 2), -1, dtype=torch.int32, device="cpu", pin_memory=self.device.type == "cuda"
        )
        rows = fill_mm_prefix_query_ranges(
            spans.numpy(),
            common.mm_req_doc_ranges,
            common.query_start_loc_cpu,
            common.seq_lens.cpu() if lengths is None else lengths,
        )
        return spans.to(self.device, non_blocking=True) if rows else None


class AmpflashImpl(AttentionImpl[Batch]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        features = {"alibi_slopes": alibi_slopes, **extras}
        reasons = [f"{name} is not supported" for name, value in features.items() if value is not None]
        if attn_type != AttentionType.DECODER:
            reasons.append(f"{attn_type} attention is not supported")
        if reasons:
            raise UnsupportedCallError(reasons)
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._layer = PagedLayer(
            head_size, self.scale, sliding_window, logits_soft_cap or 0.0, kv_cache_dtype, envs.VLLM_BATCH_INVARIANT
        )

    def do_kv_cache_update(
        self, layer: torch.nn.Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        self._layer.write(layer, key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedCallError(["quantizing the output is not supported"])
        return self._layer.attend(layer, query, kv_cache, attn_metadata, output)


class AmpflashBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_TYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[AmpflashImpl]:
        return AmpflashImpl

    @staticmethod
    def get_builder_cls() -> type[AmpflashBuilder]:
        return AmpflashBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: AttentionSpec | None = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_SIZES)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        return replace(spec, state_content_bytes=content_bytes(spec.head_size))

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *args: Any, **kwargs: Any
    ) -> str | None:
        if kv_cache_dtype in ("bfloat16", "float16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that type, not {dtype}"
        if CACHE_TYPES.get(kv_cache_dtype or "auto") is not None and head_size % 16:
            return f"an 8-bit cache needs a head size that is a multiple of 16, not {head_size}"
        return None
