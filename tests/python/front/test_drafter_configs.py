"""Reading drafters' configs, and parsing --speculative-config."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
from ampflash import StartupError
from ampflash.options import EngineOptions
from ampflash.specs import PromptLookupSpec
from ampflash.startup.configure import configure
from ampflash.startup.prepare import prepare
from harness import DELETE, SPECULATORS, TARGET, ZLAB, copy_of
from released import QWEN_FILES

BODY = "transformer_layer_config__"


def drafter_of(model=None, *, target=TARGET, load_format="auto", **settings):
    settings |= {"model": str(model)} if model else {}
    options = EngineOptions(model=str(target), device="cpu", load_format=load_format, speculative_config=settings)
    return prepare(options).spec.drafter


def masks(drafter):
    return [(layer.window, layer.causal) for layer in drafter.decoder.layers]


def rename_tensors(folder, renamed):
    """Renames tensors in the file's header; a name of None drops one."""
    content = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = {renamed.get(name, name): entry for name, entry in json.loads(content[8:start]).items()}
    header = json.dumps({name: entry for name, entry in entries.items() if name}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + content[start:])


def test_zlab_format():
    drafter = drafter_of(ZLAB)
    assert (drafter.taps, drafter.block_size, drafter.depth, drafter.mask_token) == ((1, 2, 4), 16, 15, 4)
    assert (drafter.own_embedding, drafter.own_head_size, drafter.logit_cap) == (False, 0, 30)
    assert masks(drafter) == [(64, True), (0, False)]
    assert drafter.decoder.layers[0].rope_frequencies[1] == pytest.approx(1e6 ** (-2 / 128))
    assert drafter.embedding_scales == (16, 1)
    assert drafter.probe_prompts
    assert all(prompt[:2] == (2, 105) for prompt in drafter.probe_prompts)  # <bos><|turn>


def test_speculators_format_names_layer_inputs_and_is_clamped(caplog):
    with caplog.at_level(logging.INFO):
        drafter = drafter_of(SPECULATORS)
    assert (drafter.taps, drafter.block_size, drafter.first_draft_row, drafter.depth) == ((0, 3, 4), 8, 1, 7)
    assert (drafter.own_embedding, drafter.own_head_size, drafter.embedding_scales) == (True, 1536, (1,))
    assert (masks(drafter), drafter.logit_cap, drafter.decoder.family) == ([(0, False)] * 2, 0, "qwen3")
    assert "clamped from 8 to 7" in caplog.text


def test_redhats_later_release_is_told_apart_by_its_tensors(tmp_path):
    sliding = {f"{BODY}layer_types": ["sliding_attention"] * 2, f"{BODY}sliding_window": 32}
    later = copy_of(SPECULATORS, tmp_path, draft_vocab_size=4096, **sliding)
    rename_tensors(later, dict.fromkeys(["embed_tokens.weight", "lm_head.weight", "d2t", "t2d"]))
    drafter = drafter_of(later)
    assert (drafter.own_embedding, drafter.own_head_size, masks(drafter)) == (False, 0, [(32, True)] * 2)


@pytest.mark.parametrize("non_causal", [False, True])
def test_speculators_full_layers_stay_bidirectional(tmp_path, non_causal):
    mixed = {f"{BODY}layer_types": ["sliding_attention", "full_attention"], f"{BODY}sliding_window": 32}
    drafter = drafter_of(copy_of(SPECULATORS, tmp_path, sliding_window_non_causal=non_causal, **mixed))
    assert masks(drafter) == [(32, not non_causal), (0, False)]


@pytest.mark.parametrize("key", ["is_causal", "dflash_config__causal"])
@pytest.mark.parametrize("causal", [False, True])
def test_an_explicit_causality_rules_every_zlab_layer(tmp_path, key, causal):
    assert masks(drafter_of(copy_of(ZLAB, tmp_path, **{key: causal}))) == [(64, causal), (0, causal)]


def test_newer_zlab_spellings(tmp_path):
    moved = {"block_size": DELETE, "dflash_config__block_size": 8, "rope_theta": DELETE}
    optional = {"dflash_config__input_embedding_scale": 4.0, "dflash_config__output_multiplier": 0.5}
    drafter = drafter_of(copy_of(ZLAB, tmp_path, rope_parameters={"rope_theta": 100.0}, **moved, **optional))
    assert (drafter.depth, drafter.embedding_scales, drafter.logit_scale, drafter.probe_prompts) == (7, (4,), 0.5, ())
    assert drafter.decoder.layers[0].rope_frequencies[32] == pytest.approx(0.1)


def test_depth(tmp_path):
    assert drafter_of(ZLAB, num_speculative_tokens=4, parallel_drafting=True).depth == 4
    assert drafter_of(ZLAB, num_speculative_tokens=99).depth == 15
    from_anchor = drafter_of(copy_of(SPECULATORS, tmp_path, sample_from_anchor=True))
    assert (from_anchor.first_draft_row, from_anchor.depth) == (0, 8)
    shallow = copy_of(SPECULATORS, tmp_path, speculators_config__proposal_methods=[{"speculative_tokens": 3}])
    assert (drafter_of(shallow).depth, drafter_of(shallow, num_speculative_tokens=7).depth) == (3, 7)


def test_the_embedding_scale_is_probed_only_with_a_tokenizer_and_weights_and_if_not_given(tmp_path):
    bare = copy_of(TARGET, tmp_path)
    (bare / "tokenizer.json").unlink()
    for drafter in (drafter_of(ZLAB, target=bare), drafter_of(ZLAB, load_format="dummy")):
        assert (drafter.embedding_scales, drafter.probe_prompts) == ((16,), ())
    chosen = drafter_of(ZLAB, embedding_scale=1)
    assert (chosen.embedding_scales, chosen.probe_prompts) == ((1,), ())


@pytest.mark.parametrize("verifier", ["gemma-4-miniature", "google/gemma-4-miniature"])
def test_a_speculators_drafter_given_as_the_model_finds_its_target(tmp_path, verifier):
    drafter = copy_of(SPECULATORS, tmp_path, speculators_config__verifier__name_or_path=verifier)
    target = shutil.copytree(TARGET, drafter.parent / "gemma-4-miniature")
    spec = prepare(EngineOptions(model=str(drafter), device="cpu")).spec
    assert (spec.target.checkpoint.source, spec.drafter.checkpoint.source) == (str(target), str(drafter))
    assert drafter_of(target=drafter, num_speculative_tokens=2).depth == 2


def test_a_zlab_drafter_given_as_the_model_is_explained():
    with pytest.raises(StartupError, match="is a drafter, and its config names no target"):
        prepare(EngineOptions(model=str(ZLAB), device="cpu"))


@pytest.mark.parametrize(
    ("source", "changes", "named"),
    [
        (ZLAB, {"hidden_size": 512}, "hidden size of 512, and the target's is 256"),
        (ZLAB, {"vocab_size": 151936}, "vocabulary size of 151936"),
        (ZLAB, {"num_target_layers": 60}, "layer count of 60, and the target's is 6"),
        (ZLAB, {"dflash_config__target_layer_ids": [1, 2, 6]}, "layer 6, and the target's layers are 0 to 5"),
        (ZLAB, {"dflash_config__mask_token_id": 4096}, "mask token 4096"),
        (ZLAB, {"dflash_config__mask_token_id": DELETE}, "`mask_token_id` is missing"),
        (SPECULATORS, {"aux_hidden_state_layer_ids": [1, 4, 7]}, "layer 6"),
        (SPECULATORS, {"target_hidden_size": 5376}, "hidden size of 5376"),
        (ZLAB, {"dflash_config__markov_rank": 256}, "a DSpark drafter that is not in speculators' format"),
        (SPECULATORS, {"speculators_model_type": "dspark", "markov_head_type": "rnn"}, "markov_head_type.*rnn"),
        (SPECULATORS, {"speculators_model_type": "eagle3"}, "eagle3"),
        (TARGET, {"model_type": "gemma4_assistant"}, "it needs a hidden size of 1536"),
        (TARGET, {}, "no DFlash settings"),
        (ZLAB, {"dflash_config__selected_prefix_code_bridge": {"code_size": 64, "rank": 32}}, "DSpine"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, source, changes, named):
    with pytest.raises(StartupError, match=named):
        drafter_of(copy_of(source, tmp_path, **changes))


@pytest.mark.parametrize("name", ["markov_head.markov_w1.weight", "layers.0.mlp_conv.base_kernel"])
def test_a_successors_tensors_are_refused_whatever_the_config_says(tmp_path, name):
    disguised = copy_of(SPECULATORS, tmp_path)
    rename_tensors(disguised, {"t2d": name})
    with pytest.raises(StartupError, match=name):
        drafter_of(disguised)


@pytest.mark.parametrize(
    ("source", "changes", "method"),
    [
        (ZLAB, {"architectures": ["DFlash2DraftModel"]}, "DFlash2"),
        (SPECULATORS, {"speculators_model_type": "dflash2"}, "DFlash2"),
        (SPECULATORS, {"speculators_model_type": "dspark"}, "DSpark"),
    ],
)
def test_the_checkpoint_tells_a_successor_and_it_drafts_trees(tmp_path, source, changes, method):
    drafter = drafter_of(copy_of(source, tmp_path, **changes), method="dflash", load_format="dummy")
    assert (drafter.method, drafter.drafting) == (method, "trees_with_lookup")


@pytest.mark.parametrize("settings", [{}, {"method": "mtp"}, {"method": "gemma4_mtp", "num_speculative_tokens": 6}])
def test_an_assistant_reads_the_last_layer_of_each_kind(tmp_path, settings):
    assistant = copy_of(TARGET, tmp_path, model_type="gemma4_assistant", backbone_hidden_size=256)
    drafter = drafter_of(assistant, load_format="dummy", **settings)
    assert [layer.keys_from for layer in drafter.decoder.layers] == [4, 4, 5, 4, 4, 5]
    assert drafter.depth == settings.get("num_speculative_tokens", 8)
    assert drafter.drafting == ("chains" if "num_speculative_tokens" in settings else "trees_with_lookup")


def config_alone(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def small_qwen(folder, **changes):
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 64}
    layers = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "num_attention_heads": 4}
    return config_alone(folder, sizes | layers | changes)


def test_mtp_is_the_target_s_own_layer_or_that_of_another_checkpoint(tmp_path):
    target, other = small_qwen(tmp_path / "target"), small_qwen(tmp_path / "other")
    for method, model in (("mtp", None), ("qwen3_next_mtp", None), ("qwen3_5_mtp", target), ("mtp", other)):
        drafter = drafter_of(model, target=target, load_format="dummy", method=method)
        assert drafter.checkpoint.source == str(model or target)
        assert [layer.gated_output for layer in drafter.decoder.layers] == [True]
        assert (drafter.decoder.prefix, drafter.drafting) == ("mtp.", "trees_with_lookup")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mtp_num_hidden_layers": 0}, "has no MTP layer"),
        ({"mtp_num_hidden_layers": 2}, "has 2 MTP layers"),
        ({"hidden_size": 256}, "needs a hidden size of 256"),
    ],
)
def test_an_mtp_layer_that_cannot_serve_is_refused(tmp_path, changes, named):
    with pytest.raises(StartupError, match=named):
        drafter_of(small_qwen(tmp_path / "other", **changes), target=small_qwen(tmp_path / "target"), method="mtp")


@pytest.mark.skipif(not QWEN_FILES.is_dir(), reason="AMPFLASH_TEST_QWEN_FILES names no folder")
@pytest.mark.parametrize(
    ("target", "drafter", "method", "weights"),
    [
        ("Qwen-Qwen3.6-27B", None, "the model's MTP layer", 0.85e9),
        ("Qwen-Qwen3.6-27B", "z-lab-Qwen3.8-27B-DFlash2", "DFlash2", 3.85e9),
        ("Qwen-Qwen3.6-27B", "tencent-Qwen3.8-27B-DSpine-b16", "DSpine", 4.05e9),
        ("gemma-4-26B-A4B-it", "google-gemma-4-26B-A4B-it-assistant", "Gemma's assistant (MTP)", 0.84e9),
    ],
)
def test_released_drafters_have_the_size_of_their_files(tmp_path, target, drafter, method, weights):
    def released(name):
        return str(config_alone(tmp_path / name, json.loads((QWEN_FILES / f"{name}.config.json").read_bytes())))

    settings = {"model": released(drafter)} if drafter else {"method": "mtp"}
    options = EngineOptions(model=released(target), speculative_config=settings, language_model_only=True)
    drafted = configure(options, (0,))
    plain = replace(drafted, spec=replace(drafted.spec, drafter=None))
    assert drafted.spec.drafter.method == method
    assert drafted.plan(2**37).weight_bytes - plain.plan(2**37).weight_bytes == pytest.approx(weights, rel=0.01)


def test_prompt_lookup():
    assert drafter_of(method="ngram") == PromptLookupSpec(depth=7, min_match=5, max_match=5)
    assert drafter_of("[ngram]", prompt_lookup_max=3) == PromptLookupSpec(depth=7, min_match=3, max_match=3)
    bounded = drafter_of(method="ngram", num_speculative_tokens=4, prompt_lookup_min=2, prompt_lookup_max=6)
    assert bounded == PromptLookupSpec(depth=4, min_match=2, max_match=6)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"method": "eagle3"}, '"eagle3" is not supported'),
        ({"method": "dflash"}, 'needs a "model"'),
        ({"method": "mtp"}, "has no MTP layer"),
        ({"method": "ngram", "num_speculative_token": 3}, "`num_speculative_token` is not a known field"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 10**12}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "exceeds"),
        ({"model": ZLAB, "attention_backend": "FLASH_INFER"}, "FLASH_INFER is not an attention back end"),
    ],
)
def test_bad_speculative_configs(settings, named):
    with pytest.raises(StartupError, match=named):
        drafter_of(**settings)
