"""Times the four matmuls of a Gemma-4-31B layer with our kernels and with vLLM's Humming, at equal precision.

Humming compiles a kernel for each shape at its first use, and keeps them in ~/.humming.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import product

import torch
from harness import Json, Run
from humming.device import DeviceInfo
from humming.jit.runtime import KernelRuntime
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from sections.graph_timing import median_microseconds, worst_row_error
from sections.matmul import COPIES, GROUP, SHAPES, our_times

ROUND_ROWS, PREFILL_ROWS = (1, 16, 32, 64, 128), (512, 2048)
CHECKED_OUTPUTS = 1024
GOAL = 1.15


@dataclass(frozen=True)
class Mode:
    arithmetic: str  # the name of our matching mode in linear.cpp
    activations: Json
    tolerance: float  # the largest allowed relative error of an output row
    rows: tuple[int, ...] = (*ROUND_ROWS, *PREFILL_ROWS)
    weights: Json = field(default_factory=dict)


MODES = {
    "bf16": Mode("bf16", {}, 0.01),
    "int8": Mode("int8", {"dtype": "int8", "group_size": GROUP}, 0.02),
    "int8_per_token": Mode("int8_per_token", {"dtype": "int8"}, 0.02, PREFILL_ROWS),
    "int8_per_token, integer scales": Mode(
        "int8_per_token", {"dtype": "int8"}, 0.02, PREFILL_ROWS, {"scale_type": "group", "group_size_n": 1}
    ),
}


def use_ampere_kernels() -> None:
    """On a newer card, Humming chooses the kernels that it would on a 3090, and compiles them for the real card."""
    real = DeviceInfo().sm_version
    if real < 90:
        return

    def init_sm_version(runtime: KernelRuntime) -> None:
        runtime.sm_version, runtime.sm_version_str = 86, f"{real}a"

    DeviceInfo.sm_version, DeviceInfo.sm_major, DeviceInfo.sm_minor = 86, 8, 6
    KernelRuntime.init_sm_version = init_sm_version


class Matmul:
    """One Humming matmul with random int4 weights. A few output channels are kept in float32 as a reference."""

    def __init__(self, mode: Mode, inputs: int, outputs: int) -> None:
        self.mode = mode
        packed = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        scales = ((1 + torch.rand(outputs, inputs // GROUP, device="cuda")) / 256).bfloat16()
        self.checked = torch.randperm(outputs, device="cuda")[:CHECKED_OUTPUTS]
        codes = torch.stack((packed[self.checked] & 15, packed[self.checked] >> 4), dim=-1).flatten(1)
        self.weights = (codes.float() - 8) * scales[self.checked].float().repeat_interleave(GROUP, 1)
        self.layer = HummingLayer(
            shape_n=outputs,
            shape_k=inputs,
            weight_config={"dtype": "uint4", "group_size": GROUP} | mode.weights,
            input_config=dict(mode.activations),
            torch_dtype=torch.bfloat16,
        ).cuda()
        self.layer.load_from_tensors({"weight": packed.view(torch.int32), "weight_scale": scales})
        self.layer.transform()

    def call(self, rows: int) -> tuple[torch.Tensor, Json]:
        """Returns random activations, and Humming's kernel config for `rows`, so that only that kernel is compiled."""
        choices = get_heuristics_config(self.layer.humming_config)
        x = torch.randn(rows, self.weights.shape[1], dtype=torch.bfloat16, device="cuda")
        return x, next(choice for above, up_to, choice in choices if above < rows <= up_to)

    def check(self, rows: int) -> None:
        x, kernel = self.call(rows)
        out = self.layer(x, tuning_config=kernel)
        error = worst_row_error(out[:, self.checked], x.float() @ self.weights.T)
        if not error < self.mode.tolerance:
            raise ValueError(f"Humming's output differs from float32's by {error:.2%}.")

    def microseconds(self, rows: int) -> float:
        self.check(rows)
        x, kernel = self.call(rows)
        copies = [(deepcopy(self.layer),) for _ in range(COPIES if rows in ROUND_ROWS else 1)]  # as in linear.cpp
        return median_microseconds(lambda layer: layer(x, tuning_config=kernel), copies)


def compiled_layers(run: Run) -> dict[str, list[Matmul]]:
    """The four matmuls of each mode that Humming accepts, with their kernels compiled on all cores."""
    card, layers = run.card(), {}
    torch.cuda.set_device(card)
    use_ampere_kernels()
    for name, mode in MODES.items():
        with run.attempt(f"Humming, in {name}"):
            layers[name] = [Matmul(mode, *shape) for shape in SHAPES]

    def compile_kernel(matmul: Matmul, rows: int) -> None:
        with torch.cuda.device(card), suppress(Exception):  # the check before timing reports any failure
            matmul.check(rows)

    with ThreadPoolExecutor(run.section["cores"]) as pool:
        for name, matmuls in layers.items():
            for matmul, rows in product(matmuls, MODES[name].rows):
                pool.submit(compile_kernel, matmul, rows)
    return layers


def beside_humming(run: Run) -> None:
    times = our_times(run)
    for name, matmuls in compiled_layers(run).items():
        mode, theirs = MODES[name], {}
        ours = times[f"int4, group {GROUP}, in {mode.arithmetic}"]
        for rows in mode.rows:
            with run.attempt(f"Humming, in {name}, at {rows:,} rows"):
                theirs[f"{rows:,}"] = sum(matmul.microseconds(rows) for matmul in matmuls)
        run.record(f"ampflash, in {mode.arithmetic}", {rows: ours[rows] for rows in theirs})
        run.record(f"Humming, in {name}", theirs)
        ratios = {rows: time / ours[rows] for rows, time in theirs.items()}
        run.record(f"Humming over ampflash, in {name}", ratios | {"Goal, at least": GOAL})
