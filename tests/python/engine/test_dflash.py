"""Every round's draft logits, for each kind of DFlash checkpoint, against a reference that keeps no cache."""

import json

import pytest
import torch
from ampflash import _native
from dflash_reference import BLOCK, HEAD_DIM, HEADS, KV_HEADS, MASK, THETA, WIDTH, WINDOW, Reference, random_weights
from driver import Reply, generate, generate_together, request, started
from random_models import gemma, random_prompt, save, with_weights_in
from safetensors.torch import save_file

HIDDEN, VOCABULARY, TAPS = 192, 1000, (0, 2)
SLIDING, FULL = "sliding_attention", "full_attention"
GEOMETRY = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
}
WINDOWED = {"sliding_window": WINDOW, "use_sliding_window": True}


def zlab(**changes):
    own = {"mask_token_id": MASK, "target_layer_ids": TAPS}
    layers = {"model_type": "qwen3", "layer_types": [SLIDING, FULL], "num_target_layers": 4}
    return GEOMETRY | WINDOWED | layers | {"block_size": BLOCK, "dflash_config": own} | changes


def speculators(layers, **changes):
    return {
        "speculators_model_type": "dflash",
        "transformer_layer_config": GEOMETRY | {"model_type": "llama"} | layers,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in TAPS],
        "block_size": BLOCK,
        "mask_token_id": MASK,
        "draft_vocab_size": VOCABULARY,
    } | changes


def own_tables():
    ids = torch.randperm(VOCABULARY)[:300].sort().values
    return {
        "embed_tokens.weight": torch.randn(VOCABULARY, HIDDEN).bfloat16(),
        "lm_head.weight": (torch.randn(300, HIDDEN) * HIDDEN**-0.5).bfloat16(),
        "d2t": ids - torch.arange(300),
        "t2d": torch.isin(torch.arange(VOCABULARY), ids),
    }


TWO_SLIDING = WINDOWED | {"layer_types": [SLIDING, SLIDING]}
# For each kind of drafter checkpoint: its config, and the reference's settings that should match it.
VARIANTS = {
    "z-lab": (
        zlab(final_logit_softcapping=3.0),
        {"layers": ((True, True), (False, False)), "embedding_scale": 13.875, "logit_cap": 3.0},
    ),
    "z-lab, all causal": (zlab(is_causal=True), {"layers": ((True, True), (False, True)), "embedding_scale": 13.875}),
    "RedHatAI's first": (speculators({}, draft_vocab_size=300), {"layers": ((False, False),) * 2}),
    "RedHatAI's later": (speculators(TWO_SLIDING, sliding_window_non_causal=False), {"layers": ((True, True),) * 2}),
    "bidirectional windows, from the anchor": (
        speculators(TWO_SLIDING, sliding_window_non_causal=True, sample_from_anchor=True),
        {"layers": ((True, False),) * 2, "first_row": 0},
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = gemma(layer_types=[SLIDING, SLIDING, SLIDING, FULL])
    return model, save(model, tmp_path_factory.mktemp("target"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def save_drafter(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def assert_drafts_match(reference, model, prompt, reply):
    assert_rounds_match(reference, model, prompt + reply.ids[:1], reply.rounds)


def assert_rounds_match(reference, model, tokens, rounds):
    """Checks each round's draft logits. The tolerance is twice the reference's own error in bf16."""
    rough_model = with_weights_in(model, torch.bfloat16)
    error = allowed = 0
    for event in rounds:
        with torch.no_grad():
            exact, rough = (
                reference.draft_logits(each, tokens, [draft.id for draft in event.drafts])
                for each in (model, rough_model)
            )
        ids = torch.tensor([[token for token, _ in draft.top] for draft in event.drafts])
        found = torch.tensor([[logit for _, logit in draft.top] for draft in event.drafts])
        assert not found.isnan().any()  # max() below would ignore a NaN
        assert len(found) == reference.block - reference.first_row
        error = max(error, (found - exact.gather(1, ids)).abs().max(), (found - exact.topk(5).values).abs().max())
        allowed = max(allowed, 2 * (rough - exact).gather(1, ids).abs().max())
        tokens += [token.id for token in event.tokens]
    assert 0 < allowed < 0.25
    assert error <= allowed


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
        assert_drafts_match(Reference(weights, TAPS, **meaning), model, prompt, reply)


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
        tokens = prompt + Reply(reply.events[:index]).ids
        assert_rounds_match(shortened, model, tokens, reply.events[index : index + 1])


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
    assert_drafts_match(Reference(weights, TAPS, ((False, False),) * 2), model, prompt, best)


def test_activations_past_the_range_of_fp16_stay_finite(tmp_path, device, target):
    model, folder = target
    config, meaning = VARIANTS["RedHatAI's later"]
    weights = random_weights(HIDDEN, len(TAPS), 2)
    for name in ("fc.weight", "layers.0.mlp.up_proj.weight"):
        weights[name] *= 2**20
    prompt = random_prompt(20)
    with started(folder, device, drafter=save_drafter(tmp_path, config, weights)) as engine:
        reply = generate(engine, prompt, 3, trace_drafts=True)
    assert_drafts_match(Reference(weights, TAPS, **meaning), model, prompt, reply)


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
