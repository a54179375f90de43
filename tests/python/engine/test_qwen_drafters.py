"""Drafting for Qwen3.5: its own MTP layer, DFlash and its variants, against references that keep no cache."""

import copy
import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from ampflash import StartupError
from draft_checks import assert_drafts_match, chains_in
from driver import generate, generate_together, one_by_one, request, running, spec_of, started
from mtp_reference import Mtp, SeeingMtp
from quantized_models import quantization_config, save_quantized, stored
from qwen3_5_models import FULL, LINEAR, qwen3_5
from random_drafters import FEW, HIDDEN, MANY, SAMPLED, dspine, plain_dflash, zlab_dflash2
from random_models import random_prompt, save
from safetensors.torch import save_file
from seeing_model import TEXT_ONLY, picture, prompt_with, save_seeing, seeing_qwen

TREES = {"method": "mtp"}
CHAINS = TREES | {"num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    """Makes a model with an MTP layer. Gives the reference target, the reference layer and their folder."""

    @cache
    def make(vocabulary):
        model = qwen3_5(vocab_size=vocabulary, layer_types=[LINEAR, FULL], max_position_embeddings=2**15)
        if vocabulary == FEW:
            model.lm_head.weight.data /= 8
        mtp = Mtp(model.model)
        return model, mtp, mtp.add_to(save(model, tmp_path_factory.mktemp("mtp")))

    return make


def traced(reply):
    return [[draft.top for draft in event.drafts] for event in reply.rounds]


@pytest.mark.parametrize("ranks", [1, 2])
def test_chains_match_after_a_prompt_of_several_chunks(with_mtp, device, ranks):
    model, mtp, folder = with_mtp(MANY)
    prompt = random_prompt(70, MANY)
    with started(folder, device, drafter=CHAINS, ranks=ranks, max_num_batched_tokens=32, max_model_len=256) as engine:
        reply = generate(engine, prompt, 4, trace_drafts=True)
    assert [len(event.drafts) for event in reply.rounds] == [3, 3, 3]
    assert_drafts_match(mtp, model, prompt, reply)


def test_every_node_of_a_tree_attends_to_its_own_path(with_mtp, device):
    model, mtp, folder = with_mtp(FEW)
    rounds = []
    for ranks, lengths, rows in ((1, [30], 16), (2, [1, 9], 8)):  # the two short prompts share a prefill step
        prompts = [random_prompt(length, FEW) for length in lengths]
        requests = [request(each, 10, tree_rows=rows, trace_drafts=True, temperature=0.3, seed=3) for each in prompts]
        with started(
            folder, device, drafter=TREES, ranks=ranks, enable_prefix_caching=True, max_model_len=256
        ) as engine:
            replies = generate_together(engine, requests)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_drafts_match(mtp, model, prompt, reply)
            rounds += reply.rounds[:-1]
    assert all(len(chains_in(event)) >= 2 for event in rounds)
    accepted = (zip(event.tokens[: event.accepted], event.drafts, strict=False) for event in rounds)
    assert any(token.id != draft.id for pairs in accepted for token, draft in pairs), "no other branch was accepted"


def test_prompts_that_part_after_a_shared_prefix_keep_their_own_last_entry(with_mtp, device):
    """The entry at a prefix's last position holds the token after it, which is not shared."""
    model, mtp, folder = with_mtp(MANY)
    with started(folder, device, drafter=CHAINS, enable_prefix_caching=True, max_model_len=512) as engine:
        for fork in (112, 53):  # this model's pages hold 112 tokens
            shared = random_prompt(fork, MANY, seed=fork)
            first, second = shared + [5] * 40, [*shared, 6]
            ask = {"max_tokens": 2, "trace_drafts": True, "resume_points": (fork, len(first))}
            generate(engine, first, **ask)
            before = generate(engine, [*first, 7], **ask)
            other = generate(engine, second, **ask)
            after = generate(engine, [*first, 7], **ask)
            assert other.events[0].cached_tokens == fork
            assert before.events[0].cached_tokens == after.events[0].cached_tokens > fork
            assert traced(after) == traced(before)
            assert_drafts_match(mtp, model, second, other)


def test_later_turns_reuse_earlier_replies_and_get_the_same_answers(with_mtp, device):
    """In vLLM, prefix reuse with MTP restored a wrong recurrent state. The second turn here makes no drafts."""
    model, mtp, folder = with_mtp(FEW)
    answers = []
    for drafter in (None, CHAINS):
        text = random_prompt(40, FEW)
        with started(folder, device, drafter=drafter, enable_prefix_caching=True, max_model_len=256) as engine:
            for max_drafts in (3, 0):
                text += generate(engine, text, 8, max_drafts=max_drafts, **SAMPLED).ids
            reply = generate(engine, text, 3, trace_drafts=True)
        assert reply.events[0].cached_tokens >= len(text) - 2
        answers.append((text, reply.exact))
    assert answers[0] == answers[1]
    assert_drafts_match(mtp, model, text, reply)


def test_a_batch_that_keeps_changing_gives_each_request_its_own_accepted_tokens(with_mtp, device):
    """In vLLM, the accepted counts of concurrent MTP requests indexed out of bounds."""
    model, mtp, folder = with_mtp(FEW)
    prompts = [random_prompt(1 + seed % 3, FEW, seed) for seed in range(40)]
    requests = [
        request(prompt, 2 + seed // 6, tree_rows=3, trace_drafts=True, temperature=2.0, seed=seed)
        for seed, prompt in enumerate(prompts)
    ]
    options = {"max_num_seqs": 36, "max_model_len": 64, "enable_prefix_caching": True}
    with started(folder, device, drafter=TREES, **options) as engine:
        replies = generate_together(engine, requests)
    for index in (35, 39):
        assert any(replies[index].accepted[:-1])
        assert_drafts_match(mtp, model, prompts[index], replies[index])


def test_preemption_changes_no_bit_of_the_drafts(with_mtp, device):
    _, _, folder = with_mtp(FEW)
    long = request([5, 6, 7], 800, trace_drafts=True, **SAMPLED)
    spec = spec_of(folder, device, drafter=CHAINS | {"num_speculative_tokens": 1}, max_model_len=896)
    with running(replace(spec, kv_cache_bytes=6500 << 10)) as engine:
        replies = generate_together(engine, [long] * 2)
        assert engine.stats().preemptions > 0
    assert traced(replies[0]) == traced(replies[1])


@pytest.mark.parametrize("chunk", [2048, 14])
def test_the_layer_reads_an_image_s_features_at_the_image_s_positions(tmp_path, device, chunk):
    model, pictures = seeing_qwen(layer_types=[LINEAR, FULL]), [picture(100, 200)]
    mtp = SeeingMtp(model, pictures)
    folder = mtp.add_to(save_seeing(model, tmp_path))
    spec = spec_of(folder, device, drafter=CHAINS, max_num_batched_tokens=chunk, max_model_len=512)
    prompt, images = prompt_with(spec, 9, *pictures, 2)
    assert images[0].first + images[0].tokens == 28  # so a short chunk ends inside the image, and the next with it
    with running(spec) as engine:
        reply = generate(engine, prompt, 3, images=images, trace_drafts=True, **TEXT_ONLY)
    assert_drafts_match(mtp, model, prompt, reply)


def test_a_partly_quantized_layer_is_found_in_a_file_of_its_own(tmp_path, device):
    model = qwen3_5(vocab_size=MANY, layer_types=[LINEAR, FULL])
    folder, mtp = save(model, tmp_path), Mtp(model.model)
    with pytest.raises(StartupError, match="has no MTP layer: whatever converted it"):
        spec_of(folder, device, drafter=CHAINS)

    tensors, packing = mtp.tensors(), "auto_round:auto_gptq"
    for name, module in mtp.layer.body.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and "k_proj" not in name:
            codes = torch.randint(16, module.weight.shape)
            scales = torch.full((len(codes), codes.shape[1] // 128), -(2.0**-6), dtype=torch.float16)
            module.weight.data = (codes - 8) * scales[0, 0].float()
            del tensors[f"mtp.layers.{name}.weight"]
            parts = stored(packing, codes, scales, torch.full(scales.shape, 8), symmetric=True)
            tensors |= {f"mtp.layers.{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    save_file(tensors, folder / "model_mtp.safetensors")
    (folder / "quantization_config.json").write_text(json.dumps(quantization_config(packing, 128, symmetric=True)))
    prompt = random_prompt(10, MANY)
    with started(folder, device, drafter=CHAINS, max_model_len=256) as engine:
        reply = generate(engine, prompt, 2, trace_drafts=True)
    assert_drafts_match(mtp, model, prompt, reply)


def test_drafts_still_match_far_into_a_long_prompt(with_mtp, device):
    """Another engine's MTP acceptance fell to zero for good after 14,500 tokens."""
    if device == "cpu":
        pytest.skip("so long a prompt takes minutes on a CPU")
    model, _, folder = with_mtp(MANY)
    prompt = random_prompt(16_500, MANY)
    with started(folder, device, drafter=CHAINS | {"num_speculative_tokens": 2}, max_model_len=17_000) as engine:
        reply = generate(engine, prompt, 2, trace_drafts=True)
    on_card = copy.deepcopy(model).cuda()
    assert_drafts_match(Mtp(on_card.model), on_card, prompt, reply)


@pytest.mark.parametrize("cache_type", ["auto", "int4_per_token_head"])
def test_a_rounded_layer_changes_no_answer(with_mtp, device, cache_type):
    _, _, folder = with_mtp(FEW)
    requests = [request(random_prompt(10 + 5 * seed, FEW, seed), 12 + seed, **SAMPLED) for seed in range(2)]
    shared = {"kv_cache_dtype": cache_type, "max_model_len": 256}
    with started(folder, device, **shared) as engine:
        plain = generate_together(engine, requests)
    with started(
        folder, device, drafter=CHAINS, drafter_precision="int4", drafter_head_precision="int4", **shared
    ) as engine:
        drafted = generate_together(engine, requests)
    assert [reply.exact for reply in drafted] == [reply.exact for reply in plain]
    assert all(sum(reply.accepted) > 0 for reply in drafted)


@pytest.mark.parametrize("arithmetic", ["bf16", "int8"])
def test_fused_matmuls_change_no_bit_of_the_answers_or_drafts(tmp_path, device, arithmetic):
    """Autotuning fuses only on some cards. The model is wide enough for its matmuls to leave split-K partial sums."""
    if device == "cpu":
        pytest.skip("the CPU fuses nothing")
    model = qwen3_5(vocab_size=FEW, hidden_size=1024, layer_types=[LINEAR, FULL, LINEAR, FULL])
    model.lm_head.weight.data /= 8
    save_quantized(model, tmp_path, "auto_round:auto_gptq", 128, symmetric=True)
    Mtp(model.model).add_to(tmp_path)
    requests = [request(random_prompt(20, FEW, seed), 30, trace_drafts=True, **SAMPLED) for seed in range(2)]

    def replies(drafter, fused_seconds):
        options = {"decode_arithmetic": arithmetic, "drafter_precision": "int4", "max_model_len": 256}
        spec = spec_of(tmp_path, device, drafter=drafter, **options)
        name = f"rounds: seconds for {arithmetic} matmuls"
        known = {f"{name} fused": fused_seconds, f"{name} apart": 1.0}
        with running(replace(spec, autotune=replace(spec.autotune, known=known))) as engine:
            assert {key for key in engine.measurements if key.endswith(("fused", "apart"))} == known.keys()
            return one_by_one(engine, requests)

    for plain, apart, fused in zip(replies(None, 2.0), replies(CHAINS, 2.0), replies(CHAINS, 0.5), strict=True):
        assert any(fused.accepted)
        assert plain.exact == apart.exact == fused.exact
        assert traced(apart) == traced(fused)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_head_skips_rare_tokens_unless_the_text_has_them(with_mtp, device, ranks):
    model, mtp, folder = with_mtp(1000)
    rare = range(256, 896)
    spec = spec_of(folder, device, drafter=CHAINS, ranks=ranks, max_model_len=256)
    english, foreign = random_prompt(12, rare.start), random_prompt(12, 1000)
    with running(replace(spec, drafter=replace(spec.drafter, rare_tokens=(rare.start, rare.stop)))) as engine:
        without, whole = (generate(engine, prompt, 2, trace_drafts=True) for prompt in (english, foreign))
    assert_drafts_match(mtp, model, foreign, whole)

    class WithoutRareTokens:
        def draft_logits(self, *arguments):
            return mtp.draft_logits(*arguments).index_fill(1, torch.tensor(rare), -1000)

    assert_drafts_match(WithoutRareTokens(), model, english, without)


@pytest.mark.parametrize(("make_drafter", "ranks"), [(plain_dflash, 1), (zlab_dflash2, 2), (dspine, 2)])
def test_dflash_reads_both_kinds_of_layer_after_trees_and_a_reused_prefix(tmp_path, device, make_drafter, ranks):
    model = qwen3_5(vocab_size=FEW, hidden_size=HIDDEN, layer_types=[FULL, LINEAR, LINEAR, FULL])
    model.lm_head.weight.data /= 8
    (tmp_path / "drafter").mkdir()
    reference = make_drafter(tmp_path / "drafter", FEW)
    options = {"drafter": {"model": str(tmp_path / "drafter")}, "ranks": ranks, "enable_prefix_caching": True}
    prompt = random_prompt(36, FEW)
    with started(save(model, tmp_path / "target"), device, max_model_len=256, **options) as engine:
        first = generate(engine, prompt, 7, tree_rows=8, trace_drafts=True, **SAMPLED)
        second = generate(engine, prompt + first.ids, 2, tree_rows=8, trace_drafts=True)
    assert any(first.accepted[:-1])
    assert second.events[0].cached_tokens >= len(prompt)
    for text, reply in ((prompt, first), (prompt + first.ids, second)):
        assert_drafts_match(reference, model, text, reply)
