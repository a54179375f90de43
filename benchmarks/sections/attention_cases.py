"""The attention benchmark's cases, with their inputs and float32 reference results."""

from dataclasses import dataclass, replace

import torch
from ampflash.attention import write_kv_cache
from torch import Tensor

PAGE_TOKENS = 16


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    keys: int
    kv_heads: int
    head_dim: int
    heads: int = 32
    causal: bool = True
    window: int | None = None  # keys that a row sees, its own included
    batch: int = 1
    cache_type: torch.dtype = torch.bfloat16
    goal_us: float | None = None  # on an H100

    @property
    def scale(self) -> float:
        """The softmax scale that gives random scores a standard deviation of 2."""
        return float(2 / self.head_dim**0.5)

    @property
    def window_left(self) -> int:
        return -1 if self.window is None else self.window - 1

    def sees(self, row: Tensor, key: Tensor) -> Tensor:
        distance = row + (self.keys - self.rows) - key
        return (distance >= (0 if self.causal else -self.keys)) & (distance < (self.window or self.keys))


_DRAFT = Case("Draft 9 x 4K", 9, 4096, 16, 256, causal=False)
_WINDOW = Case("Verify window", 16, 1040, 16, 256, window=1024)
_GLOBAL = Case("Verify global 32K", 16, 32768, 4, 512)
_ZLAB = Case("z-lab draft 16 x 4K", 16, 4096, 8, 128, heads=64, causal=False)

CASES = [
    replace(_DRAFT, goal_us=31),
    replace(_DRAFT, name="Draft 9 x 32K", keys=32768, goal_us=200),
    replace(_WINDOW, goal_us=13),
    replace(_GLOBAL, name="Verify global 4K", keys=4096, goal_us=35),
    replace(_GLOBAL, goal_us=150),
    replace(_GLOBAL, name="Decode global 32K", rows=1, goal_us=105),
    replace(_WINDOW, name="Prefill window", rows=4096, keys=4096, goal_us=400),
    replace(_GLOBAL, name="Prefill global", rows=2048, keys=16384, goal_us=6500),
    replace(_DRAFT, name="Draft 9 x 4K, batch 8", batch=8),
    replace(_WINDOW, name="Verify window, batch 8", batch=8),
    replace(_GLOBAL, name="Verify global 4K, batch 8", keys=4096, batch=8),
    replace(_GLOBAL, name="Verify global 128K", keys=131072),
    replace(_GLOBAL, name="Two rows global 32K", rows=2),
    _ZLAB,
    replace(_ZLAB, name="z-lab draft 16 x 32K", keys=32768),
    replace(_WINDOW, name="Verify window, int8", cache_type=torch.int8),
    replace(_WINDOW, name="Verify window, fp8", cache_type=torch.float8_e4m3fn),
    replace(_GLOBAL, name="Verify global 32K, int8", cache_type=torch.int8),
    replace(_GLOBAL, name="Verify global 32K, fp8", cache_type=torch.float8_e4m3fn),
]
VARIANT_CASES = [
    _WINDOW,
    replace(_WINDOW, name="Verify window, batch 8", batch=8),
    replace(_GLOBAL, name="Verify global 4K, batch 8", keys=4096, batch=8),
    *(
        replace(case, name=case.name + suffix, cache_type=cache_type)
        for suffix, cache_type in (("", torch.bfloat16), (", int8", torch.int8))
        for case in (
            replace(_GLOBAL, name="Verify global 128K", keys=131072),
            replace(_GLOBAL, name="Decode global 32K", rows=1),
            replace(_GLOBAL, name="Prefill global", rows=2048, keys=16384),
        )
    ),
]


class Inputs:
    """Random inputs in shuffled pages. An int8 cache has a scale for each token and head; fp8's scale is 1."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case = case
        with torch.device(device):
            torch.manual_seed(0)
            self.q = torch.randn(case.batch * case.rows, case.heads, case.head_dim, dtype=torch.bfloat16)
            k, v = torch.randn(2, case.batch * case.keys, case.kv_heads, case.head_dim, dtype=torch.bfloat16)
            if case.head_dim == 512:  # as in Gemma-4, make keys equal values outside the RoPE dimensions
                k[..., 64:256], k[..., 320:] = v[..., 64:256], v[..., 320:]
            pages = case.batch * case.keys // PAGE_TOKENS
            self.table = torch.randperm(pages, dtype=torch.int32).view(case.batch, -1)
            self.row_starts = torch.arange(case.batch + 1, dtype=torch.int32) * case.rows
            self.lengths = torch.full((case.batch,), case.keys, dtype=torch.int32)
            self.k, self.v = (torch.empty(pages, PAGE_TOKENS, *k.shape[1:], dtype=case.cache_type) for _ in "kv")
            self.k_scale, self.v_scale = self._scale(), self._scale()
            slots = (self.table.view(-1, 1) * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()
        write_kv_cache(k, v, self.k, self.v, slots, k_scale=self.k_scale, v_scale=self.v_scale)
        if case.head_dim == 512 and case.cache_type == torch.int8:
            # One scale for both keeps keys equal to values outside the RoPE dimensions after rounding.
            self.k[..., 64:256], self.k[..., 320:] = self.v[..., 64:256], self.v[..., 320:]
            self.k_scale.copy_(self.v_scale)

    def _scale(self) -> Tensor | None:
        if self.case.cache_type == torch.bfloat16:
            return None
        return torch.ones(self.k.shape[:-1] if self.case.cache_type == torch.int8 else ())

    def unpaged(self, pages: Tensor) -> Tensor:
        """Gathers paged keys or values into a dense [batch, keys, KV heads, dim] tensor."""
        return pages[self.table].flatten(1, 2)

    def answer(self) -> Tensor:
        """The reference result, computed in float32 from the cache's (possibly quantized) values."""
        case = self.case
        k, v = (
            self.unpaged(data.float() if scale is None else data.float() * scale[..., None])
            for data, scale in ((self.k, self.k_scale), (self.v, self.v_scale))
        )
        q = self.q.float().view(case.batch, case.rows, case.heads, case.head_dim)
        seen = case.sees(torch.arange(case.rows, device=q.device)[:, None], torch.arange(case.keys, device=q.device))
        out = torch.empty_like(q)
        for head in range(case.heads):
            kv_head = head * case.kv_heads // case.heads
            scores = q[:, :, head] @ k[:, :, kv_head].mT * case.scale
            out[:, :, head] = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v[:, :, kv_head]
        return out.view(self.q.shape)
