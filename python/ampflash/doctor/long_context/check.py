"""Measures perplexity, KL and recall at the full context length, for each lower-precision option.

Each configuration of the engine (a run) reads the same long text, as far as its context allows. That limit varies,
since a quantized KV cache holds more tokens than a 16-bit one. So the text is cut into stages, with a cut at each run's
limit. In each stage, the reference for the other runs is the most precise run that gets that far.
"""

import math
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from ampflash import _native
from ampflash.doctor.findings import Check, Finding, Status
from ampflash.doctor.isolation import isolated
from ampflash.doctor.long_context.document import QUESTION_TOKENS, Document, Stage, build_document, text_tokens
from ampflash.doctor.long_context.progress import Workload
from ampflash.doctor.long_context.reading import Reader, Reading
from ampflash.doctor.long_context.runs import CONTROL, SERVED, SHORTEST_STAGE, Run, list_runs, safe_context, stage_ends
from ampflash.doctor.lossy_options import NOTABLE_DIVERGENCE
from ampflash.engine.runner import Runner
from ampflash.errors import StartupError
from ampflash.options import EngineOptions
from ampflash.specs import EngineSpec
from ampflash.startup.prepare import prepare

_SUBJECT = "long context"
_HEADER = "     tokens      perplexity  text KL   same  reply KL  recall"
_NOTABLE_PERPLEXITY = 1.02  # warn above this multiple of the reference's perplexity
# A run may recall this many fewer secret numbers than the reference without a warning, since bf16's rounding alone can
# flip an answer that the model is unsure of.
_CHANCE_MISSES = 1
_TIMING_SECONDS = 10  # how long to measure the speed before estimating the total time


class _Plan(NamedTuple):
    runs: list[Run]
    document: Document
    workload: Workload
    reply_tokens: int


def check_long_context(
    options: EngineOptions, served: EngineSpec, reply_tokens: int, own_text: str | None
) -> Check[None]:
    plan = yield from isolated(_SUBJECT, _plan(options, served, reply_tokens, own_text))
    if plan is None:
        return
    references: dict[Stage, Reading] = {}
    controls: dict[Stage, Reading] = {}
    for index, run in enumerate(plan.runs):
        readings = yield from isolated(_SUBJECT, _read(plan, index, references, controls))
        if not (readings or references):
            return  # the full-precision run failed, so there is no reference
        if readings and run.name == CONTROL:
            controls = readings
        references = (readings or {}) | references


def _plan(options: EngineOptions, served: EngineSpec, reply_tokens: int, own_text: str | None) -> Check[_Plan]:
    runs, room = list_runs(options, served), QUESTION_TOKENS + max(reply_tokens, QUESTION_TOKENS)
    model = prepare(runs[0].options, need_tokenizer=True)
    assert model.tokenizer is not None
    limit = options.max_model_len or model.spec.target.max_positions
    common = min(limit, safe_context(model.spec))
    if common < SHORTEST_STAGE + room:
        raise StartupError(f"This check needs a context of {SHORTEST_STAGE + room:,} tokens, and has {common:,}.")

    def context(run: Run) -> int:
        if run.name == SERVED:
            return _native.plan(served).max_model_len
        return min(limit, safe_context(prepare(run.options).spec)) if run.reads_on else common

    runs = [run._replace(context=context(run)) for run in runs]
    runs = [run for run in runs if run.context >= SHORTEST_STAGE + room]
    lengths = [run.context - room for run in runs]
    opening = text_tokens(model.tokenizer, own_text, max(lengths)) if own_text else []
    if own_text and len(opening) < SHORTEST_STAGE:
        raise StartupError(f"--text has only {len(opening)} tokens. Give at least {SHORTEST_STAGE}.")
    ends = stage_ends([*lengths, len(opening)])
    lengths = [max(end for end in ends if end <= length) for length in lengths]
    runs = [run._replace(context=length + room) for run, length in zip(runs, lengths, strict=True)]

    source = "a generated text"
    if own_text:
        rest = ", then a generated text" if len(opening) < ends[-1] else ""
        source = f"{len(opening):,} tokens of your text{rest}"
    yield Finding(
        Status.INFO,
        _SUBJECT,
        f"{len(runs)} engines in turn read {source}, each up to its context: {sum(lengths):,} tokens in all. "
        "--max-model-len shortens that, and Ctrl-C stops it. KL is in nats a token.",
    )
    document = build_document(model.tokenizer, model.writer, opening, ends)
    return _Plan(runs, document, Workload(model.spec.target, lengths), reply_tokens)


def _read(
    plan: _Plan, index: int, references: Mapping[Stage, Reading], controls: Mapping[Stage, Reading]
) -> Check[dict[Stage, Reading]]:
    run, started = plan.runs[index], time.monotonic()
    label = f"engine {index + 1} of {len(plan.runs)}"
    yield Finding(Status.PROGRESS, _SUBJECT, f"Loading {label}")
    model = prepare(replace(run.options, max_model_len=run.context), need_tokenizer=True)
    readings: dict[Stage, Reading] = {}
    spec = replace(model.spec, autotune=replace(model.spec.autotune, **run.shortcut))
    with closing(Runner(spec)) as runner:
        reader = Reader(runner, model, plan.document, plan.reply_tokens)
        loaded, announces = time.monotonic(), index == 0
        for stage in (stage for stage in plan.document.stages if stage.end < run.context):
            reading = readings[stage] = Reading()
            for position in reader.read(stage, references.get(stage), reading):
                seconds = time.monotonic() - loaded
                progress = plan.workload.progress(index, position, loaded - started, seconds)
                if announces and (seconds > _TIMING_SECONDS or position == stage.end):
                    announces = False
                    yield Finding(Status.INFO, _SUBJECT, f"At this speed, the check takes {progress.time_left}.")
                    yield Finding(Status.INFO, _SUBJECT, _HEADER)
                yield Finding(Status.PROGRESS, _SUBJECT, f"{progress}: {label}, token {position:,}")
            yield judge(run.name, stage, reading, references.get(stage), controls)
    return readings


def judge(
    name: str, stage: Stage, reading: Reading, reference: Reading | None, controls: Mapping[Stage, Reading]
) -> Finding:
    """Compares one run's results for `stage` with the reference's.

    `controls` holds each stage's results from the control run, which differs from the full-precision run only in
    rounding. KL and recall cause a warning only if they are also worse than the control's. In a stage that the control
    did not reach, KL is compared with the control's KL in its last stage.
    """
    figures = f"to {stage.end:>8,}  {reading.perplexity:>7.5g}"
    recall = f"{reading.recalled}/{len(stage.questions)}"
    if reference is None:
        return Finding(Status.INFO, _SUBJECT, f"{figures}  (the reference){recall:>24}  {name}")
    ratio = reading.perplexity / reference.perplexity
    control = controls.get(stage) or (controls[max(controls)] if controls else Reading())
    excess = max(reading.text_divergence - control.text_divergence, reading.reply_divergence - control.reply_divergence)
    fewest = min(reference.recalled - _CHANCE_MISSES, controls.get(stage, reference).recalled)
    holds = excess <= NOTABLE_DIVERGENCE and ratio <= _NOTABLE_PERPLEXITY and reading.recalled >= fewest
    status = Status.OK if holds else Status.WARNING if math.isfinite(excess) else Status.FAILED
    if name == CONTROL:
        status = Status.INFO
    divergences = f"{reading.text_divergence:7.4f} {reading.same_tokens:6.1%}  {reading.reply_divergence:8.4f}"
    return Finding(status, _SUBJECT, f"{figures} {ratio - 1:+6.1%}  {divergences}{recall:>8}  {name}")
