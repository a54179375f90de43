"""The Python side of start-up autotuning: supplies the calibration prompts, caches the results and logs them."""

import logging
import math
import random
from contextlib import closing
from dataclasses import replace

from ampflash import _native
from ampflash.chat.markup import PromptWriter
from ampflash.chat.tokenizer import Tokenizer
from ampflash.errors import StartupError
from ampflash.specs import EngineSpec
from ampflash.startup.autotune_cache import keep_measurements, measurements_path, read_measurements
from ampflash.startup.autotune_text import QUESTIONS, long_question
from ampflash.startup.disk_cache import with_identity
from ampflash.startup.prompting import as_prompt

logger = logging.getLogger(__name__)

_LONG_CONTEXT = 8192
AUTOTUNE_REPLY_TOKENS = 128  # the longest reply that an accuracy check generates
_LONG_PROMPT_TOKENS = _LONG_CONTEXT - AUTOTUNE_REPLY_TOKENS
_QUESTION_TOKENS = 64  # trimming the long prompt keeps this many tokens at its end, which hold the question
_TABLES_KL = "tables: excess KL"


def with_autotune_prompts(
    spec: EngineSpec, tokenizer: Tokenizer | None, writer: PromptWriter | None, stop_tokens: tuple[int, ...]
) -> EngineSpec:
    """Adds the calibration prompts. Autotuning checks accuracy on the model's replies to them."""
    autotune = spec.autotune
    if autotune.skips_checks or not (autotune.checks_tables or "auto" in (autotune.rounds, autotune.prefill)):
        return spec
    if tokenizer is None:
        lengths, draw = (*(32 for _ in QUESTIONS), _LONG_PROMPT_TOKENS), random.Random(0)
        *short, long = (tuple(draw.choices(range(spec.target.vocab_size), k=length)) for length in lengths)
    else:
        *short, long = (tuple(tokenizer.encode(as_prompt(each, writer))) for each in (*QUESTIONS, long_question()))
        long = long[:-_QUESTION_TOKENS][: _LONG_PROMPT_TOKENS - _QUESTION_TOKENS] + long[-_QUESTION_TOKENS:]
    autotune = replace(autotune, prompts=tuple(short), long_prompts=(long,), stop_tokens=stop_tokens)
    return replace(spec, autotune=autotune)


def start_engine(spec: EngineSpec) -> tuple[EngineSpec, _native.Engine]:
    """Starts the engine, reusing the autotuning results cached for these cards and weights.

    Also returns the spec in use. That differs from `spec` if quantizing the embedding and LM head proved too lossy.
    """
    path = measurements_path(spec)
    known = read_measurements(path)
    checks_tables = spec.autotune.checks_tables and not spec.autotune.skips_checks
    if _needs_separate_checks(spec, known):
        known |= _check_separately(spec)
        keep_measurements(path, known)
    if checks_tables and _TABLES_KL in known and not _tables_pass(spec, known):
        return _start_with_stored_tables(spec, known)
    engine = _native.Engine(with_identity(replace(spec, autotune=replace(spec.autotune, known=known))))
    found = engine.measurements
    if found != known:
        keep_measurements(path, found)
    if checks_tables:
        if not _tables_pass(spec, found):
            engine.close()
            return _start_with_stored_tables(spec, found)
        logger.info("Autotuning found that rounding the embedding and the head adds a KL of %.4f.", found[_TABLES_KL])
    _log_choices(spec, engine)
    return spec, engine


def _short_context(spec: EngineSpec) -> int:
    return min(spec.target.max_positions, max(map(len, spec.autotune.prompts)) + AUTOTUNE_REPLY_TOKENS)


def _needs_separate_checks(spec: EngineSpec, known: dict[str, float]) -> bool:
    """Whether the accuracy checks have yet to run, and need an engine of their own (see `_check_separately`).

    They need one in two cases: a quantized KV cache amplifies rounding noise until it hides the error being measured,
    or the context is too short for the checks' prompts and replies.
    """
    if spec.autotune.skips_checks or not spec.autotune.prompts:
        return False
    if spec.cache_precision == "bf16" and not 0 < spec.max_model_len < _short_context(spec):
        return False
    if spec.autotune.checks_tables and not _tables_pass(spec, known):
        # The check of the rounded embedding and LM head ("tables") has either not run or failed. If it failed,
        # `start_engine` starts over without rounding them, so checking this spec further would be wasted.
        return _TABLES_KL not in known
    return not any(name.startswith("rounds: KL with") for name in known)


def _check_separately(spec: EngineSpec) -> dict[str, float]:
    """Runs the accuracy checks on the short prompts in a temporary engine: the target alone, with a bf16 KV cache."""
    logger.info("Checking precisions with a 16-bit KV cache first. Later starts skip this.")
    alone = replace(spec, drafter=None, vision=None, disk_cache=None, autotune=replace(spec.autotune, only_checks=True))
    plain = replace(alone, cache_precision="bf16", unquantized_cache_layers=(), kv_cache_bytes=0, host_cache_bytes=0)
    small = replace(plain, max_model_len=_short_context(spec), max_num_seqs=len(spec.autotune.prompts))
    with closing(_native.Engine(small)) as engine:
        return engine.measurements


def _tables_pass(spec: EngineSpec, measurements: dict[str, float]) -> bool:
    return measurements.get(_TABLES_KL, math.inf) <= spec.autotune.max_divergence


def _start_with_stored_tables(spec: EngineSpec, measurements: dict[str, float]) -> tuple[EngineSpec, _native.Engine]:
    """Starts the engine with an unquantized embedding and LM head, which leaves less memory for the KV cache."""
    finding = (
        f"adds a KL of {measurements[_TABLES_KL]:.4f}, and {spec.autotune.max_divergence:g} is the limit"
        if _TABLES_KL in measurements
        else "cannot be checked in so short a context"
    )
    verdict = f"Rounding the embedding and the head {finding}, so they stay as stored"
    override = f"--embedding-precision {'int4x2' if spec.target.head_in_halves else 'int8'} rounds them anyway."
    logger.warning("%s, which takes more memory. %s", verdict, override)
    target = replace(spec.target, table_precision="stored", head_in_halves=False)
    try:
        return start_engine(replace(spec, target=target, autotune=replace(spec.autotune, checks_tables=False)))
    except _native.OutOfMemory as error:
        raise StartupError(f"{verdict}. Then {error}. Or {override}") from None


def _log_choices(spec: EngineSpec, engine: _native.Engine) -> None:
    passes = (
        ("rounds", spec.autotune.rounds, "--decode-arithmetic"),
        ("prefill", spec.autotune.prefill, "--prefill-arithmetic"),
    )
    for (name, asked, flag), shortcuts in zip(passes, engine.shortcuts, strict=True):
        if asked == "auto" and spec.autotune.skips_checks:
            logger.info("Random weights get no accuracy checks for %s; %s int8 times int8 matmuls.", name, flag)
        elif asked == "auto":
            divergences = {key: value for key, value in engine.measurements.items() if key.startswith(f"{name}: KL")}
            tried = "; ".join(f"{key.partition(': ')[2]}: {value:.4f}" for key, value in divergences.items())
            logger.info("Autotuning for %s found %s.", name, tried or "nothing faster than bf16 that it could check")
        if shortcuts:
            logger.info("Using %s for %s; %s bf16 turns that off.", shortcuts, name, flag)
    chooses = "auto" in (spec.autotune.rounds, spec.autotune.prefill) and not spec.autotune.skips_checks
    if chooses and engine.plan.max_model_len < _LONG_CONTEXT:
        logger.info("A shortcut in attention is used only once a start with a context of 8K or more has checked it.")
    if engine.sums_through_host:
        logger.info("Small all-reduces go through host memory; --disable-custom-all-reduce leaves them to NCCL.")
