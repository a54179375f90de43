"""Tests the CUDA kernels by comparing a small model's logprobs on a card with those from the separate CPU kernels."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from ampflash.doctor.comparison import TOP_LOGPROBS, TREE_ROWS, Choice, choices_in, distance, led_along
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.doctor.tiny_gemma import VOCABULARY, WINDOW, tiny_gemma
from ampflash.doctor.tiny_qwen import tiny_qwen
from ampflash.engine.replies import events_of
from ampflash.engine.runner import Runner
from ampflash.specs import AutotuneSpec, EngineSpec, Request
from ampflash.startup.devices import CPU, prepare_cuda

Model = Callable[[tuple[int, ...]], EngineSpec]  # builds a test model for these devices


class Variant(NamedTuple):
    name: str
    changes: dict[str, Any]
    limit: float  # the largest allowed RMS difference from the CPU's bf16 logprobs
    model: Model = tiny_gemma


# Each limit lies between rounding noise and a real bug. Rounding alone gives differences of about 0.005 in bf16, 0.02
# with the int8 cache, and 0.04 with fp8 or int4. A bug as small as a sliding window that is one key short gives 0.08.
PLAIN = Variant("bf16", {}, 0.02)
DELTA_NET = Variant("Qwen3.5's layers", {}, PLAIN.limit, tiny_qwen)
VARIANTS = (
    PLAIN,
    Variant("fp16 matmuls", {"autotune": AutotuneSpec(rounds="fp16", prefill="fp16")}, 0.025),
    Variant(
        "int8 matmuls and cache",
        {"autotune": AutotuneSpec(rounds="int8", prefill="int8"), "cache_precision": "int8"},
        0.05,
    ),
    Variant("per-token int8 prefill", {"autotune": AutotuneSpec(prefill="int8_per_token")}, 0.05),
    Variant("fp8 cache", {"cache_precision": "fp8"}, 0.07),
    Variant("int4 cache", {"cache_precision": "int4"}, 0.07),
    DELTA_NET,
)

_PROMPT = tuple(random.Random(0).choices(range(VOCABULARY), k=2 * WINDOW + 13))
_REPEATED = 7
# Sampled, to get varied tokens. The random numbers depend only on the seed and the position, so every device draws the
# same ones.
_DECODED = Request(id=0, prompt=_PROMPT, max_tokens=12, temperature=1.0, max_drafts=0, top_logprobs=TOP_LOGPROBS)
# Tests the logprobs at accepted draft tokens. A drafter with random weights never gets a token accepted, so the
# prompt's end and the reply repeat one token, which prompt lookup then drafts correctly.
_VERIFIED = Request(
    id=0,
    prompt=(*_PROMPT[: WINDOW + 5], *[_REPEATED] * 24),
    max_tokens=20,
    allowed_tokens=(_REPEATED,),
    tree_rows=TREE_ROWS,
    trace_drafts=True,
    top_logprobs=TOP_LOGPROBS,
)
# Tests the attention mask among the drafter's draft positions. With so short a prompt, they get most of the attention.
_DRAFTED = replace(_VERIFIED, prompt=_PROMPT[:4], max_tokens=2)


class Outputs(NamedTuple):
    decoded: list[Choice]
    verified: list[Choice]
    drafted: list[Choice]  # the drafter's top logits (not logprobs) in each request's first round
    through_host: bool


def reference_outputs() -> Check[dict[Model, Outputs]]:
    outputs = {model: _run(model((CPU,)), None) for model in (PLAIN.model, DELTA_NET.model)}
    text = "The CPU ran the references: two layers each of Gemma-4 and Qwen3.5, with a drafter"
    yield Finding(Status.OK, "kernels", text)
    return outputs


def check_kernels(
    devices: tuple[int, ...], reference: Outputs, variant: Variant, try_host_all_reduce: bool
) -> Check[None]:
    prepare_cuda(devices)
    spec = replace(variant.model(devices), try_host_all_reduce=try_host_all_reduce, **variant.changes)
    outputs = _run(spec, reference)
    distances = {
        "decoding": _worst(reference.decoded, outputs.decoded),
        "verifying": _worst(reference.verified, outputs.verified),
        "drafting": _worst(reference.drafted, outputs.drafted),
    }
    passed = max(distances.values()) <= variant.limit
    figures = ", ".join(f"{name} {value:.4f}" for name, value in distances.items())
    yield Finding(
        Status.OK if passed else Status.FAILED,
        "kernels",
        f"{_place(spec, outputs)}, {variant.name}: {'' if passed else 'wrong results; '}off by {figures}; "
        f"limit {variant.limit:g}",
    )


def _run(spec: EngineSpec, reference: Outputs | None) -> Outputs:
    with closing(Runner(spec)) as runner:
        if reference is None:
            decoded = choices_in(list(events_of(runner, _DECODED)))
        else:
            decoded = led_along(runner, _DECODED, reference.decoded)
        events = list(events_of(runner, _VERIFIED))
        drafts = [*events[1].drafts, *list(events_of(runner, _DRAFTED))[1].drafts]
        drafted = [Choice(draft.id, dict(draft.top)) for draft in drafts]
        return Outputs(decoded, choices_in(events), drafted, runner.sums_through_host)


def _worst(reference: Sequence[Choice], found: Sequence[Choice]) -> float:
    distances = [distance(wanted.top, other.top) for wanted, other in zip(reference, found, strict=True)]
    return max(distances) if all(map(math.isfinite, distances)) else math.inf


def _place(spec: EngineSpec, outputs: Outputs) -> str:
    cards = sorted(set(spec.devices))
    if len(cards) > 1:
        return f"cards {cards} over NCCL{' and host memory' if outputs.through_host else ''}"
    place = "CPU" if cards == [CPU] else f"card {cards[0]}"
    return place if len(spec.devices) == 1 else f"{place} in {len(spec.devices)} ranks"
