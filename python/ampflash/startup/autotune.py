"""The Python side of start-up autotuning: supplies the calibration text, caches the results and logs them."""

import logging
import random
from dataclasses import replace

from ampflash import _native
from ampflash.chat.markup import PromptWriter
from ampflash.chat.tokenizer import Tokenizer
from ampflash.specs import EngineSpec
from ampflash.startup.autotune_cache import keep_measurements, measurements_path, read_measurements
from ampflash.startup.autotune_text import ANSWER, QUESTION
from ampflash.startup.prompting import as_prompt

logger = logging.getLogger(__name__)

_TEXT_TOKENS = 512


def with_autotune_text(spec: EngineSpec, tokenizer: Tokenizer | None, writer: PromptWriter | None) -> EngineSpec:
    """Adds the calibration text on which autotuning checks accuracy, formatted as a chat reply."""
    if "auto" not in (spec.autotune.rounds, spec.autotune.prefill):
        return spec
    if tokenizer is None:
        text = random.Random(0).choices(range(spec.target.vocab_size), k=_TEXT_TOKENS)
    else:
        text = tokenizer.encode(as_prompt(QUESTION, writer) + ANSWER)
    return replace(spec, autotune=replace(spec.autotune, text=tuple(text)))


def start_engine(spec: EngineSpec) -> _native.Engine:
    """Starts the engine, reusing the autotuning results cached for these cards and weights."""
    path = measurements_path(spec)
    known = read_measurements(path)
    engine = _native.Engine(replace(spec, autotune=replace(spec.autotune, known=known)))
    if engine.measurements.keys() != known.keys():
        keep_measurements(path, engine.measurements)
    _log_choices(spec, engine)
    return engine


def _log_choices(spec: EngineSpec, engine: _native.Engine) -> None:
    passes = (
        ("rounds", spec.autotune.rounds, "--decode-arithmetic"),
        ("prefill", spec.autotune.prefill, "--prefill-arithmetic"),
    )
    for (name, asked, flag), shortcuts in zip(passes, engine.shortcuts, strict=True):
        if asked == "auto":
            divergences = {key: value for key, value in engine.measurements.items() if key.startswith(f"{name}: KL")}
            tried = "; ".join(f"{key.partition(': ')[2]}: {value:.4f}" for key, value in divergences.items())
            logger.info("Autotuning for %s found %s.", name, tried or "nothing faster than bf16")
        if shortcuts:
            logger.info("Using %s for %s; %s bf16 turns that off.", shortcuts, name, flag)
    if engine.sums_through_host:
        logger.info("Small all-reduces go through host memory; --disable-custom-all-reduce leaves them to NCCL.")
