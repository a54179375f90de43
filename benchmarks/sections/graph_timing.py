"""Checks and times kernels that PyTorch launches."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

REPLAYS = 9


def worst_row_error(out: Tensor, answer: Tensor) -> float:
    errors = (out.float().reshape(answer.shape) - answer).norm(dim=-1) / answer.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())


def median_microseconds(call: Callable[..., Tensor], copies: Sequence[tuple]) -> float:
    """The median time of one call inside a CUDA graph. Calls cycle through `copies`, so their inputs are not in L2."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in copies:
            call(*arguments)
    time.sleep(0.1)  # lets the clock recover from the power that the previous kernel drew
    events = [torch.Event("cuda", enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1000 / len(copies)
