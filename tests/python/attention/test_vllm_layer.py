"""The vLLM back end's forward pass, which needs no vLLM. tests/vllm runs it inside the real one."""

import pytest
import torch
from ampflash.vllm_plugin.layer import Batch, PagedLayer, content_bytes
from ampflash.vllm_plugin.releases import warn_if_unchecked
from attention_reference import assert_rows_match, dequantized, reference, window_mask

BLOCKS, BLOCK_TOKENS, KV_HEADS, HEADS = 12, 32, 2, 4
# Physical orders of [layer, block, head, token, content].
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
# Head size, window, causal.
SLIDING, GLOBAL, DRAFTER = (256, 48, True), (512, None, True), (256, None, False)


class Rig:
    """One attention layer as vLLM sets it up, with a padded batch and a cache that starts full of NaN."""

    def __init__(self, device, kind, cache_type="auto", layout="LBNHC"):
        torch.manual_seed(0)
        size, self.window, causal = kind
        self.layer = PagedLayer(size, 2 / size**0.5, self.window, 0.0, cache_type)
        self.module = torch.nn.Module()
        self.module.register_buffer("_k_scale", torch.tensor(0.5, device=device))
        self.module.register_buffer("_v_scale", torch.tensor(0.03, device=device))
        content = {"auto": 4 * size, "fp8": 2 * size}.get(cache_type, content_bytes(size))
        extents = dict(zip("LBHNC", (2, BLOCKS, KV_HEADS, BLOCK_TOKENS, content), strict=True))
        memory = torch.full([extents[axis] for axis in layout], 255, dtype=torch.uint8, device=device)
        memory = memory.view(torch.bfloat16) if cache_type == "auto" else memory
        self.cache = memory.permute([layout.index(axis) for axis in "LBHNC"])[1]
        self.history = torch.randn(2, 2, 128, KV_HEADS, size).to(device, torch.bfloat16)  # [K or V, request, position]
        self.qkv = torch.zeros(32, HEADS + 2 * KV_HEADS, size, dtype=torch.bfloat16, device=device)
        self.output = torch.zeros(32, HEADS, size, dtype=torch.bfloat16, device=device)
        zeros = torch.zeros(4, dtype=torch.int32, device=device)
        table = torch.tensor([[3, 9, 1, 7], [11, 2, 6, 4], [0, 0, 0, 0]], dtype=torch.int32, device=device)
        slots = torch.full((27,), -1, device=device)
        self.batch = Batch(27, 9, zeros, zeros[:3].clone(), table, slots, causal)
        self.slots = (table[:2, :, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS, device=device)).flatten(1)

    def prepare(self, lengths):
        """Fills the batch with two requests of 9 rows each, and one empty request as padding."""
        self.batch.query_start_loc.copy_(torch.tensor([0, 9, 18, 18]))
        self.batch.seq_lens.copy_(torch.tensor([*lengths, 0]))
        self.qkv.normal_()
        for request, length in enumerate(lengths):
            k, v = self.history[:, request, :length]
            self.layer.write(self.module, k[:-9], v[:-9], self.cache, self.slots[request, : length - 9])
            self.qkv[9 * request : 9 * request + 9, HEADS:] = torch.cat([k[-9:], v[-9:]], 1)
            self.batch.slot_mapping[9 * request : 9 * request + 9] = self.slots[request, length - 9 : length]

    def forward(self):
        q, k, v = self.qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.layer.write(self.module, k, v, self.cache, self.batch.slot_mapping)
        self.layer.attend(self.module, q, self.cache, self.batch, self.output)

    def check(self, lengths, image=None):
        views = self.layer.views(self.module, self.cache)
        stored = torch.stack([dequantized(views.k, views.k_scale), dequantized(views.v, views.v_scale)]).flatten(1, 2)
        for request, length in enumerate(lengths):
            held = stored[:, self.slots[request, :length]]
            torch.testing.assert_close(held, self.history[:, request, :length].double(), atol=0.02, rtol=2**-4)
            reach = -1 if self.window is None else self.window - 1
            seen = window_mask(9, length, reach, 0 if self.batch.causal else reach)
            if image is not None and request == 0:
                seen[:, image] |= window_mask(9, length, reach)[:, image]
            rows = slice(9 * request, 9 * request + 9)
            assert_rows_match(self.output[rows], reference(self.qkv[rows, :HEADS], *held, seen, self.layer.scale)[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cache_type", ["auto", "fp8", "int8_per_token_head", "fp8_per_token_head"])
def test_every_layout_and_cache_type(device, layout, cache_type):
    for kind in (SLIDING, GLOBAL, DRAFTER):
        rig = Rig(device, kind, cache_type, layout)
        rig.prepare([100, 9])
        rig.forward()
        rig.check([100, 9])


@pytest.mark.parametrize("kind", [SLIDING, GLOBAL])
def test_gemma_sees_an_image_both_ways_only_inside_the_window_of_a_sliding_layer(device, kind):
    rig = Rig(device, kind)
    rig.module.use_mm_prefix = rig.module.mm_prefix_clamp_sliding_window = kind == SLIDING
    spans = torch.full((27, 2), -1, dtype=torch.int32)
    spans[:9] = torch.tensor([10, 120])  # the image continues in the next prefill chunk
    rig.batch.mm_prefix_query_range_tensor = spans.to(device)
    rig.prepare([100, 60])
    rig.forward()
    rig.check([100, 60], image=slice(10, 100) if kind == SLIDING else None)


@pytest.mark.parametrize("kind", [SLIDING, GLOBAL, DRAFTER])
@pytest.mark.parametrize("cache_type", ["auto", "int8_per_token_head"])
def test_a_replayed_graph_follows_the_lengths(device, kind, cache_type):
    if device == "cpu":
        pytest.skip("the CPU has no graphs")
    rig = Rig(device, kind, cache_type)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rig.forward()
    for lengths in ([20, 70], [128, 9]):
        rig.prepare(lengths)
        graph.replay()
        rig.check(lengths)


@pytest.mark.parametrize(
    ("version", "checked"),
    [("0.35.0", True), ("0.36.1+cu130", True), ("0.34.0", False), ("0.37.0", False), ("0.36.1.dev7+g1a2b", False)],
)
def test_a_release_that_was_not_checked_gets_a_warning(caplog, version, checked):
    warn_if_unchecked(version)
    assert (version in caplog.text) != checked


def test_scales_keep_gemmas_page_sizes_in_a_whole_ratio():
    assert 16 * content_bytes(256) == 2 * 4 * content_bytes(512)
