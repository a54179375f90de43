"""Times one layer's routed experts with our kernels and with the indexed matmul of vLLM's Humming, in bf16.

Our time includes routing and the activation. Humming's is that of its two matmuls alone, on rows routed beforehand.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from itertools import product

import torch
from harness import Run
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from sections.expert_matmul import our_times
from sections.graph_timing import median_microseconds, worst_row_error
from sections.humming_matmul import use_ampere_kernels
from sections.matmul import GROUP

# As in experts.cpp. Both engines pad the inputs of the 26B's second matmul from 704 to 768.
MODELS = {"26B": (128, ((2816, 1408), (768, 2816))), "35B": (256, ((2048, 1024), (512, 2048)))}
CHOSEN, LAYERS, CALLS = 8, 3, 12
ROWS = (1, 16, 2048)
TOLERANCE = 0.01


class GroupedMatmul:
    """One of Humming's matmuls over random int4 experts. `pairs_in_row` consecutive pairs read the same input row."""

    def __init__(self, experts: int, inputs: int, outputs: int, pairs_in_row: int) -> None:
        self.experts, self.inputs, self.pairs_in_row = experts, inputs, pairs_in_row
        self.packed = torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        self.scales = ((1 + torch.rand(experts, outputs, inputs // GROUP, device="cuda")) / 256).bfloat16()
        layer = HummingLayer(
            shape_n=outputs,
            shape_k=inputs,
            weight_config={"dtype": "uint4", "group_size": GROUP},
            num_experts=experts,
            torch_dtype=torch.bfloat16,
        ).cuda()
        layer.load_from_tensors({"weight": self.packed.view(torch.int32), "weight_scale": self.scales})
        layer.transform()
        self.layers = [deepcopy(layer) for _ in range(LAYERS)]

    def checked_calls(self, routings: list[torch.Tensor]) -> tuple[Callable[..., torch.Tensor], list[tuple]]:
        """The matmul as a function, and its arguments for each routing. The first call compiles the kernel."""
        pairs = routings[0].numel()
        choices = get_heuristics_config(self.layers[0].humming_config, gemm_type="indexed")
        kernel = next(choice for above, up_to, choice in choices if above < pairs <= up_to)
        x = torch.randn(pairs // self.pairs_in_row, self.inputs, dtype=torch.bfloat16, device="cuda")

        def call(
            layer: HummingLayer, sorted_ids: torch.Tensor, expert_ids: torch.Tensor, padded: torch.Tensor
        ) -> torch.Tensor:
            routing = {"sorted_ids": sorted_ids, "expert_ids": expert_ids, "num_tokens_padded": padded}
            out: torch.Tensor = layer(
                x, **routing, top_k=self.pairs_in_row, compute_config={"gemm_type": "indexed"}, tuning_config=kernel
            )
            return out

        calls = [
            (
                self.layers[index % LAYERS],
                *generate_moe_tensors(chosen, self.experts, "indexed", kernel["block_shape"][0])[2:],
            )
            for index, chosen in enumerate(routings)
        ]
        self._check(call(*calls[0])[-1], x[-1], int(routings[0][-1, -1]))
        return call, calls

    def _check(self, out: torch.Tensor, x: torch.Tensor, expert: int) -> None:
        codes = torch.stack((self.packed[expert] & 15, self.packed[expert] >> 4), dim=-1).flatten(1)
        weights = (codes.float() - 8) * self.scales[expert].float().repeat_interleave(GROUP, 1)
        if not (error := worst_row_error(out, weights @ x.float())) < TOLERANCE:
            raise ValueError(f"Humming's output differs from float32's by {error:.2%}.")


def random_routing(rows: int, experts: int) -> torch.Tensor:
    return torch.rand(rows, experts, device="cuda").topk(CHOSEN).indices.int()


def compiled_matmuls(run: Run) -> dict[str, list[GroupedMatmul]]:
    card = run.card()
    torch.cuda.set_device(card)
    use_ampere_kernels()
    models = {
        model: [GroupedMatmul(experts, *gate_up, CHOSEN), GroupedMatmul(experts, *down, 1)]
        for model, (experts, (gate_up, down)) in MODELS.items()
    }

    def compile_kernel(matmul: GroupedMatmul, rows: int) -> None:
        with torch.cuda.device(card), suppress(Exception):  # the check before timing reports any failure
            matmul.checked_calls([random_routing(rows, matmul.experts)])

    with ThreadPoolExecutor(run.section["cores"]) as pool:
        for matmuls in models.values():
            for matmul, rows in product(matmuls, ROWS):
                pool.submit(compile_kernel, matmul, rows)
    return models


def beside_humming(run: Run) -> None:
    ours = our_times(run)
    for model, matmuls in compiled_matmuls(run).items():
        for rows in ROWS:
            with run.attempt(label := f"{model}, {rows:,}"):
                routings = [random_routing(rows, matmuls[0].experts) for _ in range(CALLS)]
                theirs = sum(median_microseconds(*matmul.checked_calls(routings)) for matmul in matmuls)
                distinct = sum(len(chosen.unique()) for chosen in routings) / CALLS
                figures = ours[model, GROUP, "bf16", rows]
                run.record(label, {"ampflash": figures["Routed experts"], "Its experts": figures["Distinct experts"]})
                run.record(label, {"Humming": theirs, "Humming's experts": distinct})
