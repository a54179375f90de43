"""Checks that the row budget keeps speculation from slowing a model with experts, whose rows each cost bytes."""

from contextlib import closing
from dataclasses import replace

from ampflash.engine.runner import Runner
from ampflash.specs import EngineSpec, Request
from ampflash.startup.prepare import prepare
from ampflash.timing import run_rounds
from harness import CONTEXT, SAMPLERS, Run
from sections.experts import MTP, family_of

REPLIES, REPLY_TOKENS = 4, 500
ACCEPTANCE = 3  # tokens a round, about what owners report for prose


def record_replies(run: Run, runner: Runner, label: str, replies: int, tree_rows: int = 0) -> None:
    """Times whole replies, with the budget's first trials. Only `tree_rows` of 0 leaves the size to the budget."""
    before, rounds = runner.stats(), []
    for seed in range(replies):
        prompt = tuple((seed + 1) * index % 1000 for index in range(run.scaled(CONTEXT)))
        tokens = run.scaled(REPLY_TOKENS)
        request = Request(id=0, prompt=prompt, max_tokens=tokens, seed=seed, tree_rows=tree_rows, **SAMPLERS)  # type: ignore[arg-type]
        rounds += run_rounds(runner, request, tokens)[0][1:]
    after = runner.stats()
    figures = {
        "Tokens/s": sum(len(event.tokens) for event in rounds) / (after.round_seconds - before.round_seconds),
        "Rows": sum(1 + event.drafted for event in rounds) / len(rounds),
        "Distinct experts": (after.distinct_experts - before.distinct_experts) / (after.rounds - before.rounds),
    }
    run.record(label, figures)


def compare(run: Run, spec: EngineSpec) -> None:
    with closing(Runner(replace(spec, drafter=None))) as runner:
        record_replies(run, runner, "No drafter", 1)
    with closing(Runner(spec)) as runner:
        record_replies(run, runner, "Drafts as they come, budget", REPLIES)
    with closing(Runner(replace(spec, forced_acceptance=ACCEPTANCE))) as runner:
        record_replies(run, runner, f"Up to {ACCEPTANCE} tokens a round, budget", REPLIES)
        for rows in (2, 4, 8, 16):
            record_replies(run, runner, f"Up to {ACCEPTANCE} tokens a round, {rows} rows", 1, rows)


def budget(run: Run) -> None:
    """With random weights, drafts as they come are all wrong."""
    options = run.options()
    if family_of(run) == "qwen3_5" and options.load_format == "dummy":
        options = replace(options, speculative_config=MTP)
        run.section["model"] = run.section["model"].partition(" with ")[0] + " with its MTP layer, random weights"
    compare(run, prepare(options).spec)
