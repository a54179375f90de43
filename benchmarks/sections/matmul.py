"""Times the four matmuls of a Gemma-4-31B sliding-window layer, with our kernels (linear.cpp) and with Marlin."""

import os
import subprocess

from harness import Run, Skip

SHAPES = ((5376, 16384), (8192, 5376), (5376, 43008), (21504, 5376))  # inputs and outputs, as in linear.cpp
GROUP, COPIES = 128, 8


def table_of(run: Run, program: str, *arguments: str, number_column: int) -> list[list[str]]:
    """Runs linear_benchmark or a program beside it. Returns the rows of its table that have a number in that column."""
    card = run.card()
    path = run.matmul_benchmark if program == "linear_benchmark" else run.matmul_benchmark.with_name(program)
    if not path.is_file():
        raise Skip(f"{program} is not built. Run `scripts/install.sh --tests`, or pass --matmul-benchmark.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible.split(",")[card] if visible else str(card)}
    lines = subprocess.check_output([path, *arguments], text=True, env=environment).splitlines()
    table = [line.strip("| ").split(" | ") for line in lines]
    return [cells for cells in table if len(cells) > number_column and cells[number_column].isdigit()]


def our_times(run: Run, *arguments: str) -> dict[str, dict[str, float]]:
    """Runs linear.cpp's benchmark. Returns microseconds by weight format and precision, then by batch size."""
    times: dict[str, dict[str, float]] = {}
    for weights, arithmetic, rows, reading, *_, total in table_of(run, "linear_benchmark", *arguments, number_column=2):
        row = times.setdefault(f"{weights}, in {arithmetic}", {"Reading them": int(reading)})
        row[f"{int(rows):,}"] = float(total)
    return times


def formats(run: Run) -> None:
    for label, figures in our_times(run).items():
        run.record(label, figures)


def ggml_types(run: Run) -> None:
    for label, figures in our_times(run, "ggml").items():
        run.record(label, figures)
        if label.endswith("bf16"):
            run.record(
                label, {"Share of bandwidth at 16": figures["Reading them"] / figures["16"], "Goal, share": 0.72}
            )


def beside_marlin(run: Run) -> None:
    """Times the original fp16 Marlin kernel (github.com/IST-DASLab/marlin) for comparison."""
    import marlin
    import torch
    from sections.graph_timing import median_microseconds, worst_row_error

    torch.cuda.set_device(run.card())
    torch.set_grad_enabled(False)
    linear, scales = torch.nn.Linear(1024, 1024, bias=False).half(), (1 + torch.rand(1024, 1024 // GROUP)).half() / 64
    linear.weight.copy_(torch.randint(-8, 8, (1024, 1024)) * scales.repeat_interleave(GROUP, 1))
    packed, x = marlin.Layer(1024, 1024, GROUP), torch.randn(16, 1024).half()
    packed.pack(linear, scales)
    if not worst_row_error(packed.cuda()(x.cuda()).cpu(), x.float() @ linear.weight.float().T) < 0.01:
        raise ValueError("Marlin's output differs from float32's.")

    ours, theirs = our_times(run)["int4, group 128, in bf16"], dict.fromkeys((1, 16, 32, 64, 2048), 0.0)
    for inputs, outputs in SHAPES:
        layers = [marlin.Layer(inputs, outputs, GROUP).cuda() for _ in range(COPIES)]
        for layer in layers:
            layer.B.random_(-(2**31), 2**31 - 1)
            layer.s.uniform_(-0.005, 0.005)
        for rows in theirs:
            x = torch.randn(rows, inputs, dtype=torch.half, device="cuda")
            layers[0](x)  # a warm-up, since a kernel cannot be loaded during graph capture
            theirs[rows] += median_microseconds(lambda layer, x: layer(x), [(layer, x) for layer in layers])
    run.record("ampflash, in bf16", {f"{rows:,}": ours[f"{rows:,}"] for rows in theirs})
    run.record("Marlin", {f"{rows:,}": time for rows, time in theirs.items()})
