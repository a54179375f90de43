"""Prompt logprobs, against transformers on small random models."""

import pytest
import torch
from driver import generate, generate_together, request, running, spec_of, started
from random_models import gemma, plain, random_prompt, save, small_gemma, with_weights_in
from seeing_model import picture, prompt_with, reference_inputs, seeing_gemma


def exact(reply):
    return [(token.id, token.logprob, token.rank, token.top) for token in reply.prompt_logprobs]


def assert_matches(model, prompt, reply, top_count, **inputs):
    """Checks the prompt logprobs. The tolerance is twice the error of transformers running in bf16."""
    found = reply.prompt_logprobs
    assert [token.id for token in found] == prompt[1:]
    with torch.no_grad():
        wanted, rough = (
            each(**inputs or {"input_ids": torch.tensor([prompt])}).logits[0, :-1].float().log_softmax(-1)
            for each in (model, with_weights_in(model, torch.bfloat16))
        )
    allowed = 2 * (rough - wanted).abs().max().item()
    assert allowed < 0.25, "the model is too noisy to judge by"
    for token, row in zip(found, wanted, strict=True):
        listed = [(token.id, token.logprob), *token.top]
        assert [value for _, value in listed] == pytest.approx([row[id].item() for id, _ in listed], abs=allowed)
        assert [value for _, value in token.top] == pytest.approx(row.topk(top_count).values.tolist(), abs=allowed)
        assert (row >= token.logprob + allowed).sum() <= token.rank <= (row >= token.logprob - allowed).sum()
        assert token.rank > top_count or token.top[token.rank - 1] == (token.id, token.logprob)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    model = gemma()
    return model, save(model, tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize(
    ("make", "ranks", "chunk"), [(gemma, 1, 2048), (small_gemma, 2, 150), (lambda: plain("qwen3"), 4, 33)]
)
def test_chunks_and_ranks(tmp_path, device, make, ranks, chunk):
    model, prompt = make(), random_prompt(301)
    with started(save(model, tmp_path), device, ranks=ranks, max_num_batched_tokens=chunk) as engine:
        scored = generate(engine, prompt, 4, prompt_logprobs=20, temperature=1.0, seed=1, repetition_penalty=1.5)
        unscored = generate(engine, prompt, 4, temperature=1.0, seed=1, repetition_penalty=1.5)
    assert_matches(model, prompt, scored, 20)
    assert (scored.exact, unscored.prompt_logprobs) == (unscored.exact, [])


def test_packed_prompts_of_which_some_are_scored(tiny, device):
    cases = [(200, None), (2, 1), (1, 5), (90, 0), (140, None), (70, 3), (60, 20)]
    prompts = [random_prompt(length, seed=length) for length, _ in cases]
    requests = [request(prompt, 1, prompt_logprobs=top) for prompt, (_, top) in zip(prompts, cases, strict=True)]
    with started(tiny[1], device, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, requests)
    for prompt, (length, top), reply in zip(prompts, cases, replies, strict=True):
        if top is None or length == 1:
            assert reply.prompt_logprobs == []
        else:
            assert_matches(tiny[0], prompt, reply, top)


def test_a_scored_prompt_reuses_no_prefix_but_leaves_one(tiny, device):
    prompt = random_prompt(100)
    with started(tiny[1], device, enable_prefix_caching=True) as engine:
        first, later, again = (generate(engine, prompt, 1, prompt_logprobs=top) for top in (2, None, 2))
        end = generate(engine, prompt, 1, prompt_logprobs=2, first_scored=90)
    assert [reply.events[-1].cached_tokens for reply in (first, later, again, end)] == [0, 99, 0, 89]
    assert [token.id for token in end.prompt_logprobs] == prompt[90:]
    assert exact(again) == exact(first) != []


def test_no_drafter_changes_a_bit(miniature, expected, device):
    prompt, found = expected["code"]["prompt_token_ids"], []
    for drafter in (None, "drafter-speculators", "drafter-assistant"):
        options = {"drafter": drafter and miniature / drafter, "max_num_batched_tokens": 40}
        with started(miniature / "target-autoround", device, **options) as engine:
            replies = [generate(engine, prompt, 8, prompt_logprobs=top, trace_drafts=True) for top in (3, None)]
        found.append(exact(replies[0]))
        drafts = [[draft.top for event in reply.events for draft in event.drafts] for reply in replies]
        assert drafts[0] == drafts[1]
    assert len(found[0]) == len(prompt) - 1
    assert found[0] == found[1] == found[2]


def test_a_head_in_halves_refines_every_logit_even_with_no_alternatives(tiny, device):
    prompt = random_prompt(40)
    with started(tiny[1], device, embedding_precision="int4x2") as engine:
        bare, listed = (generate(engine, prompt, 1, prompt_logprobs=top).prompt_logprobs for top in (0, 20))
    assert max(token.rank for token in bare) > 500
    assert [(token.logprob, token.rank) for token in bare] == [(token.logprob, token.rank) for token in listed]


def test_an_image_s_positions_score_its_placeholder(tmp_path, device):
    model, pictures = seeing_gemma(), [picture(300, 200)]
    spec = spec_of(save(model, tmp_path), device, max_num_batched_tokens=100)
    prompt, images = prompt_with(spec, 60, pictures[0], 9)
    with running(spec) as engine:
        reply = generate(engine, prompt, 1, images=images, prompt_logprobs=2)
    assert_matches(model, prompt, reply, 2, **reference_inputs(model, prompt, pictures))
