"""Drafting for the models with experts.

Where drafts are compared with a reference, every token takes all experts, so that rounding cannot swap any.
"""

import pytest
from draft_checks import assert_drafts_match
from driver import generate, generate_together, one_by_one, request, started
from expert_models import EXPERTS, gemma_with_experts, qwen_with_experts
from mtp_reference import Mtp
from random_drafters import FEW, FULL, HIDDEN, MANY, SAMPLED, SLIDING, assistant, gemma_dflash, plain_dflash
from random_models import random_prompt, save


def qwen_with_mtp(folder, vocabulary, **changes):
    model = qwen_with_experts(vocab_size=vocabulary, **changes)
    if vocabulary == FEW:
        model.lm_head.weight.data /= 8
    mtp = Mtp(model.model)
    return model, mtp, mtp.add_to(save(model, folder))


def test_the_mtp_layer_has_experts_of_its_own(tmp_path, device):
    model, mtp, folder = qwen_with_mtp(tmp_path, MANY, num_experts_per_tok=EXPERTS)
    prompt = random_prompt(20, MANY)
    with started(folder, device, drafter={"method": "qwen3_next_mtp"}, ranks=2, max_model_len=256) as engine:
        reply = generate(engine, prompt, 3, tree_rows=8, trace_drafts=True)
    assert_drafts_match(mtp, model, prompt, reply)


def test_chains_change_no_answer_and_rounds_count_their_experts(tmp_path, device):
    _, _, folder = qwen_with_mtp(tmp_path, FEW, num_experts_per_tok=2)
    requests = [request(random_prompt(10, FEW, seed), 12, **SAMPLED) for seed in range(2)]
    with started(folder, device, max_model_len=256) as engine:
        plain = one_by_one(engine, requests)
        assert engine.stats().distinct_experts == 2 * engine.stats().rounds
    chains = {"method": "mtp", "num_speculative_tokens": 3}
    with started(folder, device, drafter=chains, drafter_precision="int4", max_model_len=256) as engine:
        drafted = generate_together(engine, requests)
        assert 2 < engine.stats().distinct_experts / engine.stats().rounds <= EXPERTS
    assert [reply.exact for reply in drafted] == [reply.exact for reply in plain]


@pytest.mark.parametrize("make_drafter", [assistant, gemma_dflash, plain_dflash])
def test_other_drafters_read_the_states_that_experts_leave(tmp_path, device, make_drafter):
    if make_drafter is plain_dflash:
        layers = ["linear_attention", FULL] * 2
        model = qwen_with_experts(vocab_size=MANY, hidden_size=HIDDEN, layer_types=layers, num_experts_per_tok=EXPERTS)
    else:
        model = gemma_with_experts(vocab_size=MANY, layer_types=[SLIDING] * 3 + [FULL], top_k_experts=EXPERTS)
    (tmp_path / "drafter").mkdir()
    reference = make_drafter(tmp_path / "drafter", MANY)
    prompt = random_prompt(12, MANY)
    drafter = {"model": str(tmp_path / "drafter")}
    with started(save(model, tmp_path / "target"), device, drafter=drafter, max_model_len=256) as engine:
        reply = generate(engine, prompt, 3, tree_rows=4, trace_drafts=True)
    assert_drafts_match(reference, model, prompt, reply)
