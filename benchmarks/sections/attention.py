"""Checks ampflash's attention kernels and their peers against float32, and times them."""

from contextlib import suppress

import torch
from harness import Run
from sections.attention_cases import CASES, VARIANT_CASES, Case, Inputs
from sections.attention_contenders import PEERS, VARIANTS, Contenders, Entry, NotApplicable
from sections.graph_timing import median_microseconds, worst_row_error

ROTATED_BYTES = 400 << 20  # the timed calls cycle through this much KV cache, so that it is never in L2
MOST_COPIES = 32
LARGEST_ERROR = 0.06  # loose enough for int8 queries, and tight enough to catch a wrong mask


def measure(entry: Entry, answer: torch.Tensor) -> dict[str, float]:
    if not (error := worst_row_error(entry.call(entry.k, entry.v), answer)) < LARGEST_ERROR:
        raise ValueError(f"A row is {error:.1%} from float32's.")
    copies = min(max(ROTATED_BYTES // (entry.k.nbytes + entry.v.nbytes), 2), MOST_COPIES)
    caches = [(entry.k.clone(), entry.v.clone()) for _ in range(copies)]
    return {"us": median_microseconds(entry.call, caches), "error": error}


def compare(run: Run, cases: list[Case], contenders: Contenders) -> None:
    torch.cuda.set_device(run.card())
    for case in cases[:1] if run.quick else cases:
        with run.attempt(case.name):
            inputs, row = Inputs(case), {}
            answer = inputs.answer()
            for name, contender in contenders.items():
                with run.attempt(f"{name} on {case.name}"), suppress(NotApplicable):
                    try:
                        row[name] = measure(contender(inputs), answer)
                    except ModuleNotFoundError as error:
                        run.section["skipped"][name] = str(error)
            run.record(case.name, row | {"Goal": case.goal_us})


def beside_peers(run: Run) -> None:
    compare(run, CASES, PEERS)


def variants(run: Run) -> None:
    compare(run, VARIANT_CASES, VARIANTS)
