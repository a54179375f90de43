"""Every round's draft logits, for each kind of DFlash checkpoint, against a reference that keeps no cache."""

import pytest
import torch
from ampflash import _native
from dflash_reference import Reference, random_weights
from draft_checks import assert_drafts_match, assert_rounds_match
from driver import Reply, generate, generate_together, request, started
from random_drafters import FULL, HIDDEN, SLIDING, TAPS, VARIANTS, VOCABULARY, save_drafter, speculators
from random_models import gemma, random_prompt, save


def own_tables():
    ids = torch.randperm(VOCABULARY)[:300].sort().values
    return {
        "embed_tokens.weight": torch.randn(VOCABULARY, HIDDEN).bfloat16(),
        "lm_head.weight": (torch.randn(300, HIDDEN) * HIDDEN**-0.5).bfloat16(),
        "d2t": ids - torch.arange(300),
        "t2d": torch.isin(torch.arange(VOCABULARY), ids),
    }


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = gemma(layer_types=[SLIDING, SLIDING, SLIDING, FULL])
    return model, save(model, tmp_path_factory.mktemp("target"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def assert_whole_blocks_match(reference, model, prompt, reply):
    assert {len(event.drafts) for event in reply.rounds} == {reference.block - reference.first_row}
    assert_drafts_match(reference, model, prompt, reply)


@pytest.mark.parametrize("name", VARIANTS)
def test_drafts_match_the_reference_in_every_round(tmp_path, device, target, name):
    model, folder = target
    config, meaning = VARIANTS[name]
    weights = random_weights(HIDDEN, len(TAPS), 2) | (own_tables() if config.get("draft_vocab_size") == 300 else {})
    save_drafter(tmp_path, config, weights)
    prompt = random_prompt(45)
    for ranks in (1, 2):
        with started(folder, device, drafter=tmp_path, ranks=ranks, max_num_batched_tokens=32) as engine:
            reply = generate(engine, prompt, 6, trace_drafts=True)
        assert_whole_blocks_match(Reference(weights, TAPS, **meaning), model, prompt, reply)


def test_many_sequences_draft_from_shorter_blocks(tmp_path, device, target):
    """A large batch shortens DFlash's block. Attention in the block is bidirectional, so that changes the logits."""
    model, folder = target
    config, meaning = VARIANTS["RedHatAI's first"]
    weights = random_weights(HIDDEN, len(TAPS), 2) | own_tables()
    prompts = [random_prompt(6, seed=seed) for seed in range(24)]
    drafter = {"model": str(save_drafter(tmp_path, config, weights))}
    with started(folder, device, drafter=drafter, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, [request(each, 5, trace_drafts=True, tree_rows=2) for each in prompts])
    shortened = Reference(weights, TAPS, **meaning, block=128 // len(prompts))
    for prompt, reply in list(zip(prompts, replies, strict=True))[::8]:
        # The first round in which all sequences ran.
        index = [len(event.drafts) for event in reply.events].index(shortened.block - 1)
        assert_rounds_match(shortened, model, prompt + Reply(reply.events[:index]).ids, [reply.events[index]])


def test_accepted_rows_reach_the_drafter_s_context(tmp_path, device, target):
    """The drafter can draft only five tokens and the target is forced to one of them, so some drafts are accepted."""
    model, folder = target
    weights = random_weights(HIDDEN, len(TAPS), 2) | own_tables()
    weights |= {"lm_head.weight": weights["lm_head.weight"][:5], "d2t": torch.full((5,), 10)}
    save_drafter(tmp_path, speculators({}, draft_vocab_size=5), weights)
    prompt = random_prompt(20)
    with started(folder, device, drafter=tmp_path) as engine:
        replies = [generate(engine, prompt, 20, trace_drafts=True, allowed_tokens=(token,)) for token in range(10, 15)]
    best = max(replies, key=lambda reply: sum(reply.accepted))
    assert sum(best.accepted[:-1]) > 0
    assert 0 in best.accepted
    assert_whole_blocks_match(Reference(weights, TAPS, ((False, False),) * 2), model, prompt, best)


def test_activations_past_the_range_of_fp16_stay_finite(tmp_path, device, target):
    model, folder = target
    config, meaning = VARIANTS["RedHatAI's later"]
    weights = random_weights(HIDDEN, len(TAPS), 2)
    for name in ("fc.weight", "layers.0.mlp.up_proj.weight"):
        weights[name] *= 2**20
    prompt = random_prompt(20)
    with started(folder, device, drafter=save_drafter(tmp_path, config, weights)) as engine:
        reply = generate(engine, prompt, 3, trace_drafts=True)
    assert_whole_blocks_match(Reference(weights, TAPS, **meaning), model, prompt, reply)


def test_a_copy_of_the_target_s_embedding_is_loaded_once(tmp_path, target):
    model, folder = target
    weights = random_weights(HIDDEN, len(TAPS), 2)
    table = model.get_input_embeddings().weight.detach().bfloat16()

    def weight_bytes(embedding):
        save_drafter(tmp_path, speculators({}), weights | {"embed_tokens.weight": embedding})
        with started(folder, "cpu", drafter=tmp_path) as engine:
            return engine.plan.weight_bytes

    assert weight_bytes(-table) - weight_bytes(table) == 1024 * HIDDEN * 2


def test_a_token_map_that_leaves_the_vocabulary_is_refused(tmp_path, target):
    weights = random_weights(HIDDEN, len(TAPS), 2) | own_tables()
    weights["d2t"][-1] = VOCABULARY
    save_drafter(tmp_path, speculators({}, draft_vocab_size=300), weights)
    with pytest.raises(_native.Error, match="d2t maps token 299"), started(target[1], "cpu", drafter=tmp_path):
        pass
