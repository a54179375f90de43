"""Tokens that a model's generation config forbids."""

import json

import pytest
from ampflash import LLM, SamplingParams
from ampflash.checkpoints.generation import read_defaults
from ampflash.checkpoints.locate import open_model
from harness import TARGET, copy_of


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
