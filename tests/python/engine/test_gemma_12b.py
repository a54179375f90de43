"""Gemma-4-12B, with its patch embedder and its assistant, against transformers on small random weights."""

import pytest
import transformers
from draft_checks import assert_drafts_match, chains_in
from driver import generate, running, spec_of, started
from random_drafters import FULL, HIDDEN, SLIDING, Assistant
from random_models import assert_as_close_as_bf16, random_prompt, randomised, save
from seeing_model import (
    TEXT_ONLY,
    assert_sees_as_well_as_bf16,
    gemma_12b_config,
    picture,
    prompt_with,
    seeing_gemma_12b,
)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    model = seeing_gemma_12b()
    return model, save(model, tmp_path_factory.mktemp("12b"))


@pytest.mark.parametrize(("ranks", "chunk"), [(1, 2048), (2, 80)])
def test_logprobs_after_images_match_transformers(seeing, device, ranks, chunk):
    model, folder = seeing
    spec = spec_of(folder, device, ranks=ranks, max_num_batched_tokens=chunk)
    pictures = [picture(300, 200), picture(90, 700, seed=1)]
    prompt, images = prompt_with(spec, 20, pictures[0], 3, pictures[1], 5)
    with running(spec) as engine:
        reply = generate(engine, prompt, 4, images=images, **TEXT_ONLY)
    assert_sees_as_well_as_bf16(model, prompt, pictures, reply)


@pytest.mark.parametrize("ranks", [1, 2])
def test_its_assistant_drafts_trees_over_the_one_global_kv_head(tmp_path, device, ranks):
    model = randomised(transformers.Gemma4UnifiedForCausalLM(gemma_12b_config(vocab_size=200, sliding_window=24)))
    model.model.embed_tokens.embed_scale = model.model.embed_tokens.embed_scale.bfloat16().float()
    text = gemma_12b_config(
        vocab_size=200, sliding_window=24, hidden_size=128, layer_types=[SLIDING, FULL], num_kv_shared_layers=2
    )
    config = transformers.Gemma4UnifiedAssistantConfig(text_config=text, backbone_hidden_size=HIDDEN)
    assistant = randomised(transformers.Gemma4UnifiedAssistantForCausalLM(config), seed=2)
    drafter = {"model": str(save(assistant, tmp_path / "drafter"))}
    prompt = random_prompt(45, 200)
    with started(save(model, tmp_path / "target"), device, ranks=ranks, drafter=drafter) as engine:
        reply = generate(engine, prompt, 3, tree_rows=6, trace_drafts=True, top_logprobs=20)
    assert len(chains_in(reply.rounds[0])) > 1
    assert_as_close_as_bf16(model, prompt, reply)
    assert_drafts_match(Assistant(assistant), model, prompt, reply)
