"""vLLM generates the miniature's reference replies through the back end."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from vllm.platforms import current_platform

CASES = ["count-short", "repeat-past-window", "recall-500", "tool-calls-parallel"]

pytestmark = pytest.mark.skipif(
    not current_platform.device_type and os.environ.get("AMPFLASH_TEST_NEEDS_CARD") != "1",
    reason="this build of vLLM cannot run a model without a card",
)


@pytest.fixture(scope="module")
def cases(miniature):
    return [case for case in json.loads((miniature / "expected.json").read_bytes())["cases"] if case["name"] in CASES]


@pytest.fixture
def generate(target, cases, tmp_path):
    def run(**options):
        wanted = [case["targets"]["target-autoround"]["token_ids"] for case in cases]
        request = {
            "prompts": [case["prompt_token_ids"] for case in cases],
            "max_tokens": [len(tokens) for tokens in wanted],
            "options": {
                "model": str(target),
                "max_model_len": 1024,
                "max_num_seqs": 4,
                "max_num_batched_tokens": 256,  # so that prefills are cut up, and share steps with decoding
                "block_size": 16,
                "kv_cache_memory_bytes": 1 << 28,
                "gpu_memory_utilization": 0.1,
                "enforce_eager": current_platform.is_cpu(),
                **options,
            },
        }
        (tmp_path / "request.json").write_text(json.dumps(request))
        script = Path(__file__).with_name("generate.py")
        subprocess.run([sys.executable, script, tmp_path / "request.json", tmp_path / "result.json"], check=True)
        result = json.loads((tmp_path / "result.json").read_text())
        assert result["tokens"] == wanted
        assert {"256 causal", "512 causal"} <= result["calls"].keys()
        return result

    return run


@pytest.mark.parametrize("cache_type", ["auto", "fp8", "int8_per_token_head"])
def test_gemma_gives_the_expected_tokens(generate, cache_type):
    generate(kv_cache_dtype=cache_type)


def test_a_dflash_drafter_is_accepted_through_the_non_causal_path(generate, miniature):
    drafter = str(miniature / "drafter-speculators")
    result = generate(
        speculative_config={
            "method": "dflash",
            "model": drafter,
            "num_speculative_tokens": 7,
            "attention_backend": "CUSTOM",
        }
    )
    assert result["calls"]["256 non-causal"] > 0
    metrics = result["metrics"]
    assert metrics["vllm:spec_decode_num_accepted_tokens"] > 2 * metrics["vllm:spec_decode_num_drafts"]
