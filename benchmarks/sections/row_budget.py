"""Checks that the row budget keeps speculation from slowing a model with experts, whose rows each cost bytes."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from ampflash.engine.runner import Runner
from ampflash.specs import Request
from ampflash.startup.prepare import prepare
from ampflash.timing import run_rounds
from harness import CONTEXT, SAMPLERS, Run
from sections.experts import family_of

REPLY_TOKENS = 300
ACCEPTANCE = 3  # tokens a round, if the tree's first branch is that long


def record_replies(run: Run, runner: Runner, label: str, replies: int = 1, **settings: Any) -> None:
    """Times whole replies, so that the rounds in which the budget finds its size count too."""
    tokens, settings = run.scaled(REPLY_TOKENS), SAMPLERS | settings
    before, rounds = runner.stats(), []
    for seed in range(replies):
        prompt = tuple((seed + 1) * index % 1021 for index in range(run.scaled(CONTEXT)))
        request = Request(id=0, prompt=prompt, max_tokens=tokens, seed=seed, **settings)
        rounds += run_rounds(runner, request, tokens)[0][1:]
    after = runner.stats()
    written = sum(len(event.tokens) for event in rounds)
    figures = {
        "Tokens/s": written / (after.round_seconds - before.round_seconds),
        "Tokens a round": written / len(rounds),
        "Rows": sum(1 + event.drafted for event in rounds) / len(rounds),
        "Distinct experts": (after.distinct_experts - before.distinct_experts) / (after.rounds - before.rounds),
    }
    run.record(label, figures)


def record_graphs(run: Run, runner: Runner) -> None:
    """Runs each size of round once, so that recording its graphs is not timed."""
    for rows in (1, 2, 4, 8, 16, 24, 32):
        run_rounds(runner, Request(id=0, prompt=(0,), max_tokens=run.scaled(REPLY_TOKENS), tree_rows=rows), 1)


def budget(run: Run) -> None:
    options = run.options("--no-enable-prefix-caching")
    if family_of(run) == "qwen3_5" and options.load_format == "dummy":
        options = replace(options, speculative_config={"method": "mtp"})
        run.section["model"] = run.section["model"].partition(" with ")[0] + " with its MTP layer, random weights"
    spec = prepare(options).spec
    with closing(Runner(spec)) as runner:
        record_graphs(run, runner)
        record_replies(run, runner, "No drafts", max_drafts=0)
        record_replies(run, runner, "The drafter's own acceptance, budget", replies=4)
    with closing(Runner(replace(spec, forced_acceptance=ACCEPTANCE))) as runner:
        record_graphs(run, runner)
        record_replies(run, runner, "Forced acceptance, budget", replies=2)
        for rows in (2, 4, 8, 16):
            record_replies(run, runner, f"Forced acceptance, {rows} rows", tree_rows=rows)
