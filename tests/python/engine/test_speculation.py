"""Speculative decoding with chain drafts gives bit-identical tokens and logprobs to plain decoding."""

import os
from dataclasses import replace

import pytest
from driver import MINIATURE_STOPS, generate, generate_together, one_by_one, request, running, spec_of, started

SAMPLERS = ({}, {"temperature": 1.0, "top_k": 64, "top_p": 0.95, "seed": 11}, {"temperature": 1.8, "seed": 2**63})


def requests_of(expected):
    prompts = (expected[name]["prompt_token_ids"] for name in ("code", "repeat-past-window"))
    return [request(prompt, 48, **sampler) for prompt in prompts for sampler in SAMPLERS]


@pytest.fixture(scope="module")
def plain_answers(miniature, expected, device):
    with started(miniature / "target-autoround", device, enforce_eager=True) as engine:
        return [reply.exact for reply in one_by_one(engine, requests_of(expected))]


@pytest.mark.parametrize(
    "drafter",
    [
        {"model": "drafter-zlab", "embedding_scale": 16, "num_speculative_tokens": 15},
        {"model": "drafter-zlab", "embedding_scale": 16, "num_speculative_tokens": 2},
        {"model": "drafter-speculators", "num_speculative_tokens": 7},
        {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 4, "num_speculative_tokens": 31},
    ],
    ids=lambda drafter: "-".join(map(str, drafter.values())),
)
def test_any_drafter_gives_the_plain_answer_alone_or_in_company(miniature, expected, device, plain_answers, drafter):
    if "model" in drafter:
        drafter = drafter | {"model": str(miniature / drafter["model"])}
    with started(miniature / "target-autoround", device, drafter=drafter) as engine:
        alone = one_by_one(engine, requests_of(expected))
        together = generate_together(engine, requests_of(expected))
    assert [reply.exact for reply in alone] == plain_answers
    assert [reply.exact for reply in together] == plain_answers
    assert all(sum(reply.accepted) > 0 for reply in alone[:2])


@pytest.mark.parametrize("arithmetic", ["fp16", "int8"])
def test_faster_arithmetic_gives_the_same_bits_alone_and_in_a_large_drafted_batch(
    miniature, expected, device, arithmetic
):
    requests = [request(expected["count-short"]["prompt_token_ids"], 6, temperature=1.5, seed=n) for n in range(70)]
    options = {"model": miniature / "target-autoround", "device": device, "decode_arithmetic": arithmetic}
    with started(**options) as engine:
        alone = one_by_one(engine, requests[-4:])
    with started(**options, drafter=miniature / "drafter-speculators", max_num_seqs=128) as engine:
        together = generate_together(engine, requests)
    assert [reply.exact for reply in together[-4:]] == [reply.exact for reply in alone]


@pytest.mark.parametrize("fused_seconds", [0.5, 2.0])
def test_fused_matmuls_change_no_bit(miniature, expected, device, plain_answers, fused_seconds):
    if device == "cpu":
        pytest.skip("the CPU fuses nothing")
    known = {"rounds: seconds for bf16 matmuls fused": fused_seconds, "rounds: seconds for bf16 matmuls apart": 1.0}
    spec = spec_of(miniature / "target-autoround", device, drafter=miniature / "drafter-speculators")
    with running(replace(spec, autotune=replace(spec.autotune, known=known))) as engine:
        assert [key for key in engine.measurements if key.endswith(("fused", "apart"))] == sorted(known)
        requests = requests_of(expected)
        replies = generate_together(engine, requests[:2]) + generate_together(engine, requests[2:])
    assert [reply.exact for reply in replies] == plain_answers


def test_the_samplers_give_different_answers(plain_answers):
    assert len({tuple(token for token, _ in answer) for answer in plain_answers[:3]}) == 3


def test_a_batch_too_large_for_whole_chains_changes_no_answer(miniature, expected, device):
    requests = [
        request(expected["code"]["prompt_token_ids"], 30 + seed, temperature=1.0, seed=seed) for seed in range(20)
    ]
    with started(miniature / "target-autoround", device, drafter=miniature / "drafter-speculators") as engine:
        together = generate_together(engine, requests)
        alone = one_by_one(engine, requests[-3:])
    assert [reply.exact for reply in together[-3:]] == [reply.exact for reply in alone]
    assert len({tuple(reply.ids[:30]) for reply in together}) > 1, "the seed changes nothing"
    drafted = {event.drafted for reply in together for event in reply.rounds}
    assert min(drafted) < max(drafted) == 7


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_drafting_gives_the_sharded_plain_answer(miniature, expected, device, ranks):
    answers = []
    for drafter in (None, miniature / "drafter-speculators"):
        with started(miniature / "target-autoround", device, drafter=drafter, ranks=ranks) as engine:
            answers.append([reply.exact for reply in one_by_one(engine, requests_of(expected)[:3])])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("ranks", [2, 4])
def test_nccl_carries_the_whole_engine(miniature, expected, device, ranks):
    library = os.environ.get("AMPFLASH_TEST_SHARED_CARD_NCCL")
    if device == "cpu" or library is None:
        pytest.skip("needs a card, and an NCCL that lets ranks share it: see docs/contributing/development.md")
    case = expected["count-past-window"]
    spec = spec_of(miniature / "target-autoround", device, drafter=miniature / "drafter-zlab", ranks=ranks)
    answers, long_ones = [], []
    for changes in ({"use_graphs": True}, {"use_graphs": False, "drafter": None}):
        with running(replace(spec, force_nccl=True, nccl_library=library, **changes)) as engine:
            answers.append(generate(engine, case["prompt_token_ids"], 512, stop_tokens=MINIATURE_STOPS))
            # Long enough to be prefilled in two micro-batches.
            long_ones.append(generate(engine, case["prompt_token_ids"] * 20, 1).tokens[0].logprob)
    with running(spec) as engine:
        local = generate(engine, case["prompt_token_ids"] * 20, 1).tokens[0].logprob
    assert long_ones == pytest.approx([local] * 2, abs=0 if ranks == 2 else 0.25)
    assert answers[0].ids == case["targets"]["target-autoround"]["token_ids"]
    assert len(answers[0].rounds) == pytest.approx(len(case["drafters"]["drafter-zlab"]["accepted"]), rel=0.05)
    assert answers[0].exact == answers[1].exact
