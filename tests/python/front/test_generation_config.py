"""What generation_config.json and its overrides set: end tokens, sampling defaults and suppressed tokens."""

import json

import pytest
from ampflash import LLM, SamplingParams, StartupError
from ampflash.checkpoints.generation import read_defaults
from ampflash.checkpoints.locate import open_model
from harness import CASES, DELETE, TARGET, ZLAB, copy_of
from preparing import prepared
from released import needs_released_files, with_released_tokenizer
from tokenizers import Tokenizer, models

GEMMA_ENDS = (1, 50, 106)  # as in Google's generation_config.json


@pytest.mark.parametrize("content", [None, {}, {"eos_token_id": 1}])
def test_a_reply_ends_with_its_turn_whatever_the_configs_say(tmp_path, content):
    model = copy_of(TARGET, tmp_path, eos_token_id=DELETE)
    (model / "generation_config.json").unlink()
    if content is not None:
        (model / "generation_config.json").write_text(json.dumps(content))
    assert prepared(model).stop_tokens == GEMMA_ENDS
    case = next(iter(CASES.values()))
    with LLM(str(model), device="cpu", kv_cache_memory_bytes=2**26) as llm:
        (reply,) = llm.chat(case["messages"], SamplingParams(temperature=0, max_tokens=400))[0].outputs
    assert (reply.text, reply.finish_reason) == (case["targets"]["target-autoround"]["content"], "stop")


@needs_released_files
def test_the_released_tokenizer_has_the_end_tokens(tmp_path):
    model = with_released_tokenizer(tmp_path)
    (model / "generation_config.json").write_text('{"eos_token_id": 1}')
    assert prepared(model, load_format="dummy").stop_tokens == GEMMA_ENDS


@pytest.mark.parametrize(
    ("family", "ends"),
    [
        ("qwen3", ["<|endoftext|>", "<|im_end|>"]),
        ("llama", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]),
        ("llama", ["<|endoftext|>", "<|im_end|>"]),
    ],
)
def test_the_end_tokens_of_other_families(tmp_path, family, ends):
    config = json.loads((ZLAB / "config.json").read_bytes()) | {"model_type": family, "architectures": []}
    del config["dflash_config"], config["eos_token_id"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_special_tokens(["<|im_start|>", *ends, "<|start_header_id|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert prepared(tmp_path, load_format="dummy").stop_tokens == tuple(range(1, len(ends) + 1))


def test_more_end_tokens_can_be_named(tmp_path):
    assert prepared(override_generation_config={"eos_token_id": [1, 300]}).stop_tokens == (*GEMMA_ENDS, 300)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 301}')
    assert prepared(generation_config=str(tmp_path)).stop_tokens == (*GEMMA_ENDS, 301)
    with pytest.raises(StartupError, match="`eos_token_id` has 4096"):
        prepared(override_generation_config={"eos_token_id": 4096})


def test_a_whole_generation_config_serves_as_an_override():
    whole = json.loads((TARGET / "generation_config.json").read_bytes()) | {"presence_penalty": 0.0}
    assert prepared(generation_config="vllm", override_generation_config=whole).defaults == prepared().defaults
    with pytest.raises(StartupError, match="do_sample"):
        prepared(override_generation_config={"do_sample": False})


def test_generation_defaults_can_be_overridden_or_dropped():
    defaults = prepared(TARGET, override_generation_config={"temperature": 0.6, "top_k": -1}).defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, -1, 0.95)
    neutral = prepared(TARGET, generation_config="vllm")
    assert (neutral.defaults.top_k, neutral.defaults.top_p, neutral.stop_tokens) == (0, 1.0, GEMMA_ENDS)
    with pytest.raises(StartupError, match="temprature"):
        prepared(TARGET, override_generation_config={"temprature": 0.6})


def test_a_suppressed_token_is_sampled_only_if_a_bias_names_it(tmp_path):
    model = copy_of(TARGET, tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [300, 10**6]}))
    with LLM(str(model), device="cpu", kv_cache_memory_bytes=2**26, generation_config="vllm") as llm:

        def first_token(**settings):
            params = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=[300, 301], **settings)
            return llm.generate("Hello", params)[0].outputs[0].token_ids[0]

        assert first_token(logit_bias={301: -60}) == 301
        assert first_token(logit_bias={301: -60, 300: 0}) == 300


@pytest.mark.parametrize(
    ("model_type", "overrides", "tokens"),
    [("gemma4", {}, []), ("gemma4_unified", {}, [258882, 258883]), ("gemma4_unified", {"suppress_tokens": []}, [])],
)
def test_the_12b_s_stray_tokens_are_suppressed_even_if_its_copy_omits_them(tmp_path, model_type, overrides, tokens):
    source = open_model(str(copy_of(TARGET, tmp_path, model_type=model_type)), download_dir=None)
    assert read_defaults(source, "auto", overrides).suppress_tokens == tokens
