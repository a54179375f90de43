"""Compares ways of drafting, on snippets of this project's own Python, which no model has been trained on."""

import random
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import ampflash
from ampflash.engine.replies import events_of, tokens_per_round
from ampflash.engine.runner import Runner
from ampflash.options import EngineOptions
from ampflash.specs import AssistantSpec, Request
from ampflash.specs.models import Drafting
from ampflash.startup.prepare import PreparedModel, prepare
from dummy_checkpoints import MINIATURE
from harness import Run, Skip

PROMPTS = 50
PROMPT_LINES = 12
ROWS = 16
WAYS: dict[Drafting, str] = {"chains": "Chain", "trees": "Tree", "trees_with_lookup": "Tree with lookup"}


def code_prompts(model: PreparedModel) -> list[tuple[int, ...]]:
    snippets = []
    for path in sorted(Path(ampflash.__file__).parent.rglob("*.py")):
        lines = path.read_text(encoding="utf-8").splitlines()
        starts = (index for index, line in enumerate(lines[:-PROMPT_LINES]) if line.startswith(("def ", "class ")))
        snippets += ["\n".join(lines[start : start + PROMPT_LINES]) for start in starts]
    questions = (f"Continue this Python code:\n{snippet}" for snippet in random.Random(0).sample(snippets, PROMPTS))
    return [model.prompt(question) for question in questions]


def compare_ways(run: Run, options: EngineOptions, suffix: str = "") -> None:
    """Measures tokens a round for each shape of draft (chain, tree), with the same number of verified tokens."""
    model = prepare(replace(options, max_model_len=2048, max_num_seqs=1, enable_prefix_caching=False))
    if (drafter := model.spec.drafter) is None or not drafter.has_weights:
        raise Skip("Trees need a drafter with weights.")
    rows = max(ROWS, 1 + drafter.depth)
    settings = {"max_tokens": run.scaled(96), "stop_tokens": model.stop_tokens, "tree_rows": rows}
    prompts = code_prompts(model)[: run.scaled(PROMPTS)]
    greedy = [Request(id=0, prompt=prompt, seed=seed, **settings) for seed, prompt in enumerate(prompts)]
    sampled = [replace(request, temperature=0.6, top_k=20, top_p=0.95) for request in greedy]
    for way, label in WAYS.items():
        depth = rows - 1 if way == "chains" and isinstance(drafter, AssistantSpec) else drafter.depth
        with closing(Runner(replace(model.spec, drafter=replace(drafter, drafting=way, depth=depth)))) as runner:
            for column, requests in {"Greedy": greedy, "Temperature 0.6": sampled}.items():
                replies = (list(events_of(runner, each)) for each in requests)
                run.record(label + suffix, {column: tokens_per_round(replies)})


def drafting(run: Run) -> None:
    """Uses the user's model, or the tiny trained test model if the user's has random weights."""
    options = run.miniature() if run.options().load_format == "dummy" else run.options()
    compare_ways(run, options)
    if Path(options.model).resolve().parent == MINIATURE.resolve():
        assistant = {"model": str(MINIATURE / "drafter-assistant")}
        compare_ways(run, replace(options, speculative_config=assistant), ", from the assistant")
