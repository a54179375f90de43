"""Checks that the engine's outputs are right, before anything is timed."""

import json
from contextlib import closing
from dataclasses import replace

from ampflash.doctor.findings import Status
from ampflash.doctor.speculation import check_model
from ampflash.engine.replies import events_of, tokens_in, tokens_per_round
from ampflash.engine.runner import Runner
from ampflash.specs import Request
from ampflash.startup.prepare import prepare
from dummy_checkpoints import MINIATURE
from harness import Run

LOGPROB_TOLERANCE = 0.25  # bf16 rounding alone moves the reference's logprobs this much


def check_miniature(run: Run, label: str, runner: Runner, request: Request) -> None:
    cases = json.loads((MINIATURE / "expected.json").read_bytes())["cases"]
    replies, errors = [], []
    for case in cases[:1] if run.quick else cases:
        wanted, prompt = case["targets"]["target-autoround"], tuple(case["prompt_token_ids"])
        replies.append(list(events_of(runner, replace(request, prompt=prompt, max_tokens=case["max_tokens"]))))
        tokens = tokens_in(replies[-1])
        if [token.id for token in tokens] != wanted["token_ids"]:
            raise ValueError(f"The reply to {case['name']} differs from expected.json.")
        errors += (
            abs(it.logprob - top["logprobs"][0]) for it, top in zip(tokens, wanted["top_logprobs"], strict=False)
        )
    if not all(error <= LOGPROB_TOLERANCE for error in errors):
        raise ValueError(f"A logprob is {max(errors):.3f} from that in expected.json.")
    figures = {"Replies": len(replies), "Largest logprob error": max(errors)}
    run.record(label, figures | {"Tokens a round": tokens_per_round(replies)})


def outputs(run: Run) -> None:
    model = prepare(run.miniature())
    request = Request(id=0, prompt=(), max_tokens=0, stop_tokens=model.stop_tokens, top_logprobs=1)
    with closing(Runner(model.spec)) as runner:
        for label, drafting in {"Miniature, plain": {"max_drafts": 0}, "Miniature, trees": {"tree_rows": 16}}.items():
            with run.attempt(label):
                check_miniature(run, label, runner, replace(request, **drafting))
    # Drafting chains must give exactly the tokens of plain decoding. Trees may differ where two logits nearly tie.
    with run.attempt(label := "The model, chains against plain"):
        run.need_drafter()
        for finding in check_model(run.options("-sc.num_speculative_tokens 7"), run.scaled(24)):
            if finding.status == Status.FAILED:
                raise ValueError(finding.text)
            if finding.subject == "speculation":
                run.record(label, {"Result": finding.text})
