"""Tests the drafters in which each draft token depends on the previous one: Gemma's MTP and DFlash's variants."""

from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import dflash_reference as dflash
import pytest
import torch
import transformers
from ampflash import StartupError, _native
from driver import generate, generate_together, request, spec_of, started
from random_models import gemma, gemma_config, random_prompt, randomised, save, small_gemma, with_weights_in
from test_dflash import FULL, HIDDEN, SLIDING, TAPS, TWO_SLIDING, save_drafter, speculators, zlab

# Vocabulary sizes. With FEW tokens and a high temperature, even a random drafter is often accepted, because the drafter
# and the target share the sampling noise.
FEW, MANY = 24, 200
SAMPLED = {"temperature": 2.0, "seed": 3}


class Assistant:
    def __init__(self, model):
        self.model = model
        # Cached, because the branches of a draft tree share their first steps.
        self.in_type, self.read, self.step = (
            cache(partial(with_weights_in, model)),
            cache(self._read),
            cache(self._step),
        )

    def draft_logits(self, target, tokens, drafts):
        paths = (tuple(drafts[:depth]) for depth in range(len(drafts)))
        return torch.stack([self.step(target, tuple(tokens), path).logits[0, 0].float() for path in paths])

    def _read(self, target, tokens):
        return target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)

    def _step(self, target, tokens, path):
        outputs = self.read(target, tokens)
        shared = dict(outputs.shared_kv_states)
        shared[SLIDING] = tuple(each[:, :, 1 - target.config.sliding_window :] for each in shared[SLIDING])
        state = (self.step(target, tokens, path[:-1]) if path else outputs).last_hidden_state[:, -1:]
        embedded = target.get_input_embeddings()(torch.tensor([(tokens + path)[-1:]]))
        return self.in_type(target.dtype)(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=shared,
        )


def assistant(folder, vocabulary, text=None, **settings):
    shape = {"hidden_size": 128, "layer_types": [SLIDING, FULL], "vocab_size_per_layer_input": 0} | (text or {})
    config = transformers.Gemma4AssistantConfig(
        text_config=gemma_config(vocab_size=vocabulary, **shape), **{"backbone_hidden_size": HIDDEN} | settings
    )
    model = randomised(transformers.Gemma4AssistantForCausalLM(config), seed=2)
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering.copy_(torch.randperm(vocabulary))
    save(model, folder)
    return Assistant(model)


def clustered_assistant(folder, vocabulary):
    text = {"num_key_value_heads": 1, "attention_k_eq_v": False}
    reference = assistant(
        folder, vocabulary, text, use_ordered_embeddings=True, num_centroids=8, centroid_intermediate_top_k=4
    )
    # Make all centroids multiples of one vector, so that rounding cannot change the clusters' ranking.
    centroids = reference.model.masked_embedding.centroids.weight.data
    centroids[:] = torch.tensor([1, -2, 4, -8, -1, 2, -4, 8])[:, None] * centroids[0].clone()
    save(reference.model, folder)
    return reference


def successor(folder, vocabulary, config, weights, **meaning):
    weights |= dflash.random_weights(HIDDEN, len(TAPS), 2)
    save_drafter(folder, config | {"vocab_size": vocabulary}, weights)
    return dflash.Reference(weights, TAPS, **meaning)


def nested(vocabulary, **changes):
    return speculators(TWO_SLIDING | {"vocab_size": vocabulary}, **{"draft_vocab_size": vocabulary} | changes)


def dflash2(folder, vocabulary):
    config = nested(vocabulary, speculators_model_type="dflash2", selector_rank=dflash.RANK)
    weights = dflash.dflash2_weights(HIDDEN, vocabulary, 2)
    return successor(folder, vocabulary, config, weights, layers=((True, False),) * 2)


def zlab_dflash2(folder, vocabulary):
    config = zlab(is_causal=False, input_embedding_scale=2.0)
    config["dflash_config"] |= {"selector_rank": dflash.RANK, "conv_kernel_size": 2, "conv_group_size": dflash.GROUP}
    weights = dflash.dflash2_weights(HIDDEN, vocabulary, 2)
    return successor(folder, vocabulary, config, weights, layers=((True, False), (False, False)), embedding_scale=2)


def dspine(folder, vocabulary):
    config = zlab(input_embedding_scale=1.0)
    config["dflash_config"] |= {
        "draft_block_causal": True,
        "selected_prefix_code_bridge": {"code_size": dflash.CODE, "rank": dflash.RANK, "eps": 1e-6},
        "selected_prefix_feature_layers": [1, 2],
        "selected_prefix_feature_write_mode": "independent",
        "selected_prefix_feature_writes": True,
        "selected_prefix_last_write_refine": {"head_topk": dflash.CANDIDATES, "kind": "exact_sender"},
        "selected_prefix_terminal": False,
    }
    weights = dflash.dspine_weights(HIDDEN, vocabulary, 2)
    return successor(folder, vocabulary, config, weights, layers=((True, True), (False, True)))


def dspark(folder, vocabulary):
    config = nested(vocabulary, speculators_model_type="dspark", markov_rank=dflash.RANK)
    weights = dflash.dspark_weights(HIDDEN, vocabulary, vocabulary)
    return successor(folder, vocabulary, config, weights, layers=((True, True),) * 2, first_row=0)


def redhat_dspark(folder, vocabulary):
    size = vocabulary * 3 // 4
    changes = {"speculators_model_type": "dspark", "markov_rank": dflash.RANK, "sample_from_anchor": False}
    weights = dflash.dspark_weights(HIDDEN, vocabulary, size) | dflash.random_modules({"lm_head": (size, HIDDEN)})
    weights["d2t"] = torch.randperm(vocabulary)[:size].sort().values - torch.arange(size)
    config = nested(vocabulary, draft_vocab_size=size, **changes)
    return successor(folder, vocabulary, config, weights, layers=((True, True),) * 2)


def set_up(folder, make_drafter, vocabulary, *, trees=False):
    """Returns the reference target, the reference drafter, and the arguments that start the engine with both."""
    if make_drafter is clustered_assistant:
        model = small_gemma(vocab_size=vocabulary, vocab_size_per_layer_input=vocabulary)
    else:
        model = gemma(vocab_size=vocabulary, layer_types=[SLIDING, SLIDING, SLIDING, FULL])
    if vocabulary == FEW:
        model.model.norm.weight.data /= 8
    (folder / "drafter").mkdir()
    reference = make_drafter(folder / "drafter", vocabulary)
    drafter = {"model": str(folder / "drafter")}
    if not trees:
        drafter["num_speculative_tokens"] = 4 if isinstance(reference, Assistant) else dflash.BLOCK
    return model, reference, {"model": save(model, folder / "target"), "drafter": drafter}


def chains_in(event):
    """Splits a round's traced drafts into chains. Every chain starts with the same top tokens."""
    starts = [index for index, draft in enumerate(event.drafts) if draft.top == event.drafts[0].top]
    return [event.drafts[start:end] for start, end in pairwise([*starts, None])]


@torch.no_grad()
def assert_drafts_match(reference, model, prompt, reply):
    """Checks the drafter's logits at every tree node. The tolerance is twice the reference's own error in bf16."""
    rough_model = with_weights_in(model, torch.bfloat16)
    tokens = prompt + reply.ids[:1]
    error = allowed = 0
    for event in reply.rounds:
        sure = sure_candidates(reference, model, tokens)
        for chain in chains_in(event):
            drafts = [draft.id for draft in chain]
            exact, rough = (reference.draft_logits(each, tokens, drafts) for each in (model, rough_model))
            ids = torch.tensor([[token for token, _ in draft.top] for draft in chain])
            found = torch.tensor([[logit for _, logit in draft.top] for draft in chain])
            assert not found.isnan().any()  # max() below would ignore a NaN
            error = max(error, (found - exact.gather(1, ids)).abs().max())
            allowed = max(allowed, 2 * (rough - exact).gather(1, ids).abs().max())
            # The engine's top tokens must not omit any token that clearly ranks higher in the reference.
            rivals = exact.masked_fill(~sure[: len(chain)], -torch.inf)
            error = max(error, (rivals.topk(5).values - found).max())
        tokens += [token.id for token in event.tokens]
    assert 0 < allowed < 0.25
    assert error <= allowed


def sure_candidates(reference, model, tokens):
    if not any(name.endswith("codebook") for name in getattr(reference, "weights", {})):
        return torch.tensor([[True]])
    logits = reference.block_outputs(model, tokens)[2]
    return logits > logits.topk(dflash.CANDIDATES + 1).values[:, -1:] + 0.1


@pytest.mark.parametrize(
    "drafter", [assistant, clustered_assistant, dflash2, zlab_dflash2, dspark, redhat_dspark, dspine]
)
def test_drafts_match_the_reference_in_every_round(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, MANY)
    prompt = random_prompt(45, MANY)
    for ranks in (1, 2):
        with started(**pair, device=device, ranks=ranks, max_num_batched_tokens=32) as engine:
            reply = generate(engine, prompt, 4, trace_drafts=True)
        assert_drafts_match(reference, model, prompt, reply)


@pytest.mark.parametrize("drafter", [clustered_assistant, zlab_dflash2, dspark])
def test_two_ranks_expand_the_same_drafts_from_their_halves_of_the_head(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, MANY, trees=True)
    prompt = random_prompt(45, MANY)
    with started(**pair, device=device, ranks=2) as engine:
        reply = generate(engine, prompt, 2, tree_rows=8, trace_drafts=True)
    assert len(chains_in(reply.rounds[0])) >= 3
    assert_drafts_match(reference, model, prompt, reply)


@pytest.mark.parametrize(("drafter", "length"), [(assistant, 10), (dflash2, 2), (redhat_dspark, 2), (dspine, 2)])
def test_every_node_of_a_tree_has_the_proposals_of_its_own_path(tmp_path, device, drafter, length):
    model, reference, pair = set_up(tmp_path, drafter, FEW, trees=True)
    prompts = [random_prompt(30, FEW), random_prompt(2, FEW)]  # longer than the window, and shorter than the beam
    requests = [request(prompt, length, tree_rows=12, trace_drafts=True, **SAMPLED) for prompt in prompts]
    with started(**pair, device=device, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, requests)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert all(len(chains_in(event)) >= 4 for event in reply.rounds)
        assert_drafts_match(reference, model, prompt, reply)
    # For the MTP drafter, make sure that the test covered accepting a branch other than the first chain.
    assert drafter is not assistant or any(
        token.id != draft.id
        for reply in replies
        for event in reply.rounds[:-1]
        for token, draft in zip(event.tokens[: event.accepted], event.drafts, strict=False)
    )


@pytest.mark.parametrize("drafter", [assistant, dflash2, dspark])
def test_64_sequences_draft_trees_at_once(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, FEW, trees=True)
    prompts = [random_prompt(3, FEW, seed) for seed in range(64)]
    requests = [
        request(prompt, 5, tree_rows=2, trace_drafts=True, temperature=2.0, seed=seed)
        for seed, prompt in enumerate(prompts)
    ]
    with started(**pair, device=device, max_num_seqs=64, max_model_len=64, enable_prefix_caching=True) as engine:
        replies = generate_together(engine, requests)
    assert any(len(event.drafts) <= 2 and event.accepted for reply in replies for event in reply.rounds)
    if drafter is assistant:  # DFlash's block size changes with the batch size, so its reference differs
        assert_drafts_match(reference, model, prompts[-1], replies[-1])


def test_a_beam_s_rows_read_a_rounded_cache_as_a_chain_does(tmp_path, device):
    _, _, pair = set_up(tmp_path, assistant, MANY, trees=True)
    with started(**pair, device=device, kv_cache_dtype="int8_per_token_head") as engine:
        replies = [generate(engine, random_prompt(30, MANY), 2, tree_rows=rows, trace_drafts=True) for rows in (3, 24)]
    (chain,), beam = (chains_in(reply.rounds[0]) for reply in replies)
    assert len(beam) >= 8
    same_path = next(each for each in beam if each[0].id == chain[0].id)
    assert [logit for _, logit in same_path[1].top] == pytest.approx([logit for _, logit in chain[1].top], abs=0.05)


@pytest.mark.parametrize("drafter", [assistant, dflash2, redhat_dspark])
def test_sampled_chains_are_the_same_in_any_company_and_change_no_answer(tmp_path, device, drafter):
    model, reference, pair = set_up(tmp_path, drafter, FEW)
    requests = [request(random_prompt(20 + 5 * seed, FEW, seed), 14 + seed, **SAMPLED) for seed in range(3)]
    with started(pair["model"], device) as engine:
        plain = generate_together(engine, requests)
    with started(**pair, device=device) as engine:
        together = generate_together(engine, requests)
        # Neither running alone nor tracing the drafts may change which drafts are accepted.
        alone = [generate_together(engine, [replace(each, trace_drafts=True)])[0] for each in requests]
    assert [reply.exact for reply in together] == [reply.exact for reply in plain]
    assert [reply.accepted for reply in together] == [reply.accepted for reply in alone]
    best = max(range(3), key=lambda index: sum(alone[index].accepted[:-1]))
    assert max(alone[best].accepted[:-1]) > 1
    assert_drafts_match(reference, model, list(requests[best].prompt), alone[best])


def test_the_assistant_drafts_from_a_reused_reply_and_a_long_chunk(tmp_path, device):
    model, reference, pair = set_up(tmp_path, assistant, MANY)
    prompt = random_prompt(150, MANY)
    with started(**pair, device=device, enable_prefix_caching=True) as engine:
        first = generate(engine, prompt, 3, trace_drafts=True)
        second = generate(engine, prompt + first.ids, 3, trace_drafts=True)
    assert second.events[0].cached_tokens >= len(prompt)
    assert_drafts_match(reference, model, prompt, first)
    assert_drafts_match(reference, model, prompt + first.ids, second)


def test_preemption_changes_no_bit_of_the_assistant_s_drafts(tmp_path, device):
    _, _, pair = set_up(tmp_path, assistant, FEW)
    pair["drafter"]["num_speculative_tokens"] = 1
    long = request([5, 6, 7], 1200, trace_drafts=True, **SAMPLED)
    with started(**pair, device=device, max_model_len=1280, kv_cache_memory_bytes=3500 << 10) as engine:
        replies = generate_together(engine, [long] * 2)
        assert engine.stats().preemptions > 0
    first, second = ([event.drafts[0].top for event in reply.rounds] for reply in replies)
    assert first == second


@pytest.mark.parametrize("drafter", [clustered_assistant, dflash2, redhat_dspark, dspine])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_rounded_drafters_change_no_answer_with_a_rounded_cache(tmp_path, device, drafter, load_format):
    _, _, pair = set_up(tmp_path, drafter, FEW)
    shared = {"device": device, "load_format": load_format, "kv_cache_dtype": "fp8", "embedding_precision": "int8"}
    with started(pair["model"], **shared) as engine:
        plain = generate(engine, [5, 6, 7], 12, **SAMPLED)
    with started(**pair, **shared, drafter_precision="int4", drafter_head_precision="int4") as engine:
        drafted = generate(engine, [5, 6, 7], 12, **SAMPLED)
    assert drafted.exact == plain.exact
    assert sum(drafted.accepted) > 0


def test_an_assistant_of_another_target_is_refused(tmp_path):
    _, _, pair = set_up(tmp_path, assistant, FEW)
    assistant(tmp_path / "drafter", FEW, backbone_hidden_size=256)
    with pytest.raises(StartupError, match="hidden size of 256, and the target's is 192"):
        spec_of(**pair, device="cpu")
    assistant(tmp_path / "drafter", FEW, {"num_key_value_heads": 4})
    with pytest.raises(_native.Error, match="layer 0 reads the keys of the target's layer 2"):
        _native.plan(spec_of(**pair, device="cpu"))
