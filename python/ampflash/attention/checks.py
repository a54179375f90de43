"""Validates an attention call's shapes and dtypes, and reports all its problems at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ampflash.attention.kernels import VECTOR_BYTES
from ampflash.attention.options import Options
from ampflash.errors import Error

HALF_TYPES = (torch.bfloat16, torch.float16)
BYTE_TYPES = (torch.int8, torch.float8_e4m3fn)
HEAD_SIZES = range(8, 513, 8)
PAGE_MULTIPLE = 16

_OPTIONS = tuple(Options.__annotations__)
_SPAN_RULES = ("inside_window", "beyond_window", "only")
# flash-attn keywords that these kernels do not implement. Those in _HARMLESS would change nothing, and are ignored.
# Those in _MISSING are refused unless they are None, False or 0.
_HARMLESS = ("deterministic", "rotary_interleaved")
_MISSING = ("alibi_slopes", "cache_leftpad", "dropout_p", "return_attn_probs", "rotary_cos", "rotary_sin")


class UnsupportedCallError(Error, ValueError):
    """An attention call that the kernels do not support. `reasons` lists everything that is wrong with it."""

    def __init__(self, reasons: Sequence[str]) -> None:
        super().__init__(reasons)
        self.reasons = list(reasons)

    def __str__(self) -> str:
        return "\n- ".join(["ampflash.attention cannot serve this call:", *self.reasons])


class Checks:
    """Collects everything that is wrong with a call.

    Messages are formatted only on failure. Under torch.compile, formatting a tensor's size into a string makes that
    size a constant, so every new size would cause a recompilation.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reasons: list[str] = []
        if device.type not in ("cpu", "cuda"):
            self.fail(f"the tensors are on {device}, not on a CUDA card or the CPU")
        elif device.type == "cuda" and torch.cuda.get_device_properties(device).major < 8:
            self.fail(f"{device} is older than Ampere; compute capability 8.0 is needed")

    def fail(self, reason: str) -> None:
        self.reasons.append(reason)

    def finish(self) -> None:
        if self.reasons:
            raise UnsupportedCallError(self.reasons)

    def tensor(
        self, name: str, tensor: Tensor | None, types: Sequence[torch.dtype], shape: Sequence[int | None]
    ) -> None:
        """Checks one tensor argument. None in `shape` stands for any size."""
        if tensor is None:
            return
        if tensor.device != self.device:
            self.fail(f"{name} is on {tensor.device}, not on {self.device}")
        if tensor.dtype not in types:
            self.fail(f"{name} is {tensor.dtype}, not {' or '.join(map(str, types))}")
        pairs = zip(shape, tensor.shape, strict=False)
        if tensor.dim() != len(shape) or any(wanted is not None and wanted != size for wanted, size in pairs):
            wanted_shape = ", ".join("any" if size is None else str(size) for size in shape)
            self.fail(f"{name} has shape {list(tensor.shape)}, not [{wanted_shape}]")
        if tensor.requires_grad and torch.is_grad_enabled():
            self.fail(f"{name} requires a gradient, but there is no backward pass; use torch.no_grad()")

    def dimensions(self, tensors: Mapping[str, tuple[Tensor | None, int]]) -> None:
        """Raises at once on a wrong number of dimensions, because the other checks index these shapes."""
        wrong = [
            f"{name} has {tensor.dim()} dimensions, not {wanted}"
            for name, (tensor, wanted) in tensors.items()
            if tensor is not None and tensor.dim() != wanted
        ]
        if wrong:
            raise UnsupportedCallError(self.reasons + wrong)

    def cache(self, k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None, compact_keys: bool) -> None:
        head_dim = v.shape[-1]
        if head_dim % 8 or not HEAD_SIZES[0] <= head_dim <= HEAD_SIZES[-1]:
            self.fail(f"the head size is {head_dim}, not a multiple of 8 up to {HEAD_SIZES[-1]}")
        if compact_keys and head_dim != 512:
            self.fail(f"compact keys need a head size of 512, not {head_dim}")
        self.tensor("v", v, HALF_TYPES + BYTE_TYPES, v.shape)
        self.tensor("k", k, [v.dtype], [*v.shape[:-1], 128 if compact_keys else head_dim])
        for name, data, scale in (("k", k, k_scale), ("v", v, v_scale)):
            self._layout(name, data)
            self._scale(name, data, scale)

    def _layout(self, name: str, data: Tensor) -> None:
        steps = zip(data.shape[:-1], data.stride(), strict=False)
        if data.stride(-1) != 1:
            self.fail(f"the last dimension of {name} is not contiguous")
        elif data.is_cuda and any(size > 1 and stride * data.element_size() % VECTOR_BYTES for size, stride in steps):
            self.fail(f"the heads of {name} are not a multiple of {VECTOR_BYTES} bytes apart; pad its last dimension")

    def _scale(self, name: str, data: Tensor, scale: Tensor | None) -> None:
        if (scale is not None) != (data.dtype in BYTE_TYPES):
            self.fail(f"{name} is {data.dtype}, which {'needs' if scale is None else 'takes no'} {name}_scale")
        elif scale is not None:
            self.tensor(f"{name}_scale", scale, [torch.float32], scale.shape)
            pairs = zip(reversed(scale.shape), reversed(data.shape[:-1]), strict=False)
            if scale.dim() >= data.dim() or any(size != 1 and size != wanted for size, wanted in pairs):
                self.fail(
                    f"{name}_scale has shape {list(scale.shape)}, which does not broadcast to {list(data.shape[:-1])}"
                )

    def pages(self, k: Tensor, block_table: Tensor, sequences: int) -> None:
        self.tensor("block_table", block_table, [torch.int32], [sequences, None])
        if k.shape[1] % PAGE_MULTIPLE:
            self.fail(f"a page holds {k.shape[1]} tokens, not a multiple of {PAGE_MULTIPLE}")

    def new_tokens(
        self,
        leading: Sequence[int],
        new: tuple[Tensor, Tensor],
        caches: tuple[Tensor, Tensor],
        scales: tuple[Tensor | None, Tensor | None],
    ) -> None:
        # New keys and values must have the dtype of a 16-bit cache. For an 8-bit cache, they must both be bf16 or both
        # be fp16.
        types = [tensor.dtype for tensor in (caches[0], new[0]) if tensor.dtype in HALF_TYPES][:1] or HALF_TYPES
        for name, rows, data, scale in zip("kv", new, caches, scales, strict=True):
            self.tensor(f"the new {name}", rows, types, [*leading, *data.shape[-2:]])
            if scale is not None and scale.dim() > 1 and scale.shape[-2] > 1 and scale.shape != data.shape[:-1]:
                self.fail(
                    f"{name}_scale differs between tokens, so writing needs it in the shape {list(data.shape[:-1])}"
                )

    def attention(self, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> None:
        self.cache(k, v, options.get("k_scale"), options.get("v_scale"), options.get("compact_keys", False))
        self.tensor("q", q, [v.dtype] if v.dtype in HALF_TYPES else HALF_TYPES, [*q.shape[:-1], v.shape[-1]])
        if v.shape[-2] == 0 or q.shape[-2] % v.shape[-2]:
            self.fail(f"{q.shape[-2]} query heads cannot be shared evenly among {v.shape[-2]} key heads")
        self.tensor("spans", options.get("spans"), [torch.int32], [*q.shape[:-2], 2])
        self.tensor("tree_ancestors", options.get("tree_ancestors"), [torch.int32], q.shape[:-2])
        if options.get("span_rule", _SPAN_RULES[0]) not in _SPAN_RULES:
            self.fail(f"span_rule is {options['span_rule']!r}, not one of {', '.join(_SPAN_RULES)}")
        if options.get("int8_scores") and k.dtype != torch.int8:
            self.fail("int8_scores needs int8 keys")
        for name, value in options.items():
            if name in _MISSING and (isinstance(value, Tensor) or value):
                self.fail(f"{name} is not supported")
            elif name not in _OPTIONS + _MISSING + _HARMLESS:
                self.fail(f"there is no argument {name}")

    def softmax(self, scale: float | None, soft_cap: float, window: tuple[int, int]) -> None:
        if scale is not None and not scale > 0:
            self.fail(f"softmax_scale is {scale}, not positive")
        if not soft_cap >= 0:
            self.fail(f"softcap is {soft_cap}, not positive or 0 for none")
        if min(window) < -1:
            self.fail(f"window_size is {window}; each side must be at least 0, or -1 for no bound")
