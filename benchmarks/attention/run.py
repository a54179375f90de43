"""Checks and times ampflash's attention beside its peers, and prints the tables of docs/attention-speed.md.

python benchmarks/attention/run.py --json results.json --chart results.svg
"""

import argparse
import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from cases import CASES, Inputs
from contenders import CONTENDERS, Entry, NotApplicable
from report import Result, Results, chart, tables
from torch import Tensor

ROTATED_BYTES = 400 << 20  # several times any L2 cache
MOST_COPIES = 32
REPLAYS = 9
LARGEST_ERROR = 0.06  # passes rounded queries, and no wrong mask


def worst_row_error(out: Tensor, answer: Tensor) -> float:
    errors = (out.float().reshape(answer.shape) - answer).norm(dim=-1) / answer.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())


def median_microseconds(entry: Entry) -> float:
    copies = min(max(ROTATED_BYTES // (entry.k.nbytes + entry.v.nbytes), 2), MOST_COPIES)
    caches = [(entry.k.clone(), entry.v.clone()) for _ in range(copies)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for k, v in caches:
            entry.call(k, v)
    time.sleep(0.1)  # so that no contender inherits the power limit from the one before
    events = [torch.Event("cuda", enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1000 / copies


def measure(contender: str, inputs: Inputs, answer: Tensor) -> Result:
    try:
        entry = CONTENDERS[contender](inputs)
        error = worst_row_error(entry.call(entry.k, entry.v), answer)
        return {"us": median_microseconds(entry), "error": error} if error < LARGEST_ERROR else {"note": "wrong"}
    except NotApplicable:
        return {"note": ""}
    except ModuleNotFoundError:
        return {"note": "not installed"}
    except Exception as failure:  # one peer's refusal must not end the run
        print(f"{contender} on {inputs.case.name}: {failure!r:.500}", file=sys.stderr)
        return {"note": "fails"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES], metavar="NAME")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, help="write every time and error here")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    options = parser.parse_args()

    results: Results = {}
    for case in CASES:
        if options.cases is None or case.name in options.cases:
            inputs = Inputs(case)
            answer = inputs.answer()
            results[case.name] = {name: measure(name, inputs, answer) for name in options.contenders}
            print(case.name, results[case.name], file=sys.stderr, flush=True)
    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}\n\n{tables(results)}")
    if options.json:
        options.json.write_text(json.dumps({"card": card, "results": results}, indent=1))
    if options.chart:
        options.chart.write_text(chart(results, card))


if __name__ == "__main__":
    main()
