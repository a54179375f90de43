"""Command lines like those in vLLM recipes for RTX 3090s: each starts unchanged, or is refused with the way out."""

import json
import shlex

import pytest
from ampflash import StartupError
from ampflash.cli import plan
from harness import copy_of
from vocabularies import QWEN_XML_TEMPLATE, with_qwen_like_tokenizer

DENSE, EXPERTS = "Qwen3.8-27B-int4-AutoRound", "Qwen3.6-35B-A3B-int4-AutoRound"
# Qwen's own list names a router, mlp.gate, even for a dense model. That must not be taken for mlp.gate_proj.
UNQUANTIZED = ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.gate")
FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [f"model.language_model.layers.{i}.{name}" for i in range(64) for name in UNQUANTIZED],
}
SERVER = (
    "--host 0.0.0.0 --port 8000 --served-model-name local --trust-remote-code --enable-prefix-caching "
    "--enable-chunked-prefill --enable-auto-tool-choice --pipeline-parallel-size 1"
)
QWEN = (
    "--reasoning-parser qwen3 --tool-call-parser qwen3_coder --max-num-batched-tokens 8192 "
    """--default-chat-template-kwargs '{"enable_thinking": false, "reasoning_effort": "low"}' """
    """--override-generation-config '{"temperature": 0.7, "top_k": 20, "min_p": 0.0, "presence_penalty": 1.5}'"""
)
GEMMA = "--reasoning-parser gemma4 --tool-call-parser gemma4 --max-num-batched-tokens 4096 --max-num-seqs 256"
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 4, "draft_sample_method": "greedy"}'"""
DFLASH2 = (
    """--speculative-config '{"method": "dflash", "model": "Qwen3.8-27B-DFlash2", "num_speculative_tokens": 15}'"""
)
TWO_CARDS = "--tensor-parallel-size 2 --disable-custom-all-reduce"

RECIPES = {
    "one card, 3-bit cache": (
        DENSE,
        180_000,
        f"{MTP} --kv-cache-dtype turboquant_3bit_nc --dtype float16 --language-model-only --max-num-seqs 1 "
        "--no-scheduler-reserve-full-isl --structured-outputs-config.enable_in_reasoning true",
    ),
    "two cards, MTP": (
        DENSE,
        262_144,
        f"{TWO_CARDS} {MTP} --quantization humming --kv-cache-dtype fp8_e5m2 --gpu-memory-utilization 0.90 "
        "--mamba-cache-mode align --prefix-match-unit 16 --long-prefill-token-threshold 4096 --max-num-seqs 8",
    ),
    "two cards, DFlash2": (
        DENSE,
        244_320,
        f"{TWO_CARDS} {DFLASH2} --kv-cache-memory 9000000000 --gpu-memory-utilization 0.85 --max-num-seqs 1 "
        "--attention-backend FLASH_ATTN --mamba-ssm-cache-dtype float16 --no-async-scheduling",
    ),
    "two cards, FP8": (FP8, 262_144, f"{TWO_CARDS} {MTP} --kv-cache-dtype fp8_e4m3 --max-num-seqs 2"),
    "eight cards, FP8": (FP8, 262_144, f"--tensor-parallel-size 8 {DFLASH2} --quantization fp8 --max-num-seqs 2"),
    "35B": (
        EXPERTS,
        262_144,
        f"""{TWO_CARDS} --kv-cache-dtype fp8 --limit-mm-per-prompt '{{"image": 2, "audio": 0}}'""",
    ),
    "26B": (
        "gemma-4-26B-A4B-it-int4-AutoRound",
        176_000,
        "--kv-cache-dtype int8_per_token_head --chat-template /vllm-workspace/examples/tool_chat_template_gemma4.jinja",
    ),
    "12B": (
        "gemma-4-12B-it-int8-AutoRound",
        262_144,
        """--speculative-config '{"model": "gemma-4-12B-it-assistant", "num_speculative_tokens": 4}'""",
    ),
}


@pytest.fixture
def planned(full_size, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(full_size.folder)

    def run(model, flags):
        """`model` is a folder's name, or else the 27B's quantization config."""
        if isinstance(model, dict):
            model = str(copy_of(full_size.folder / DENSE, tmp_path, quantization_config=model))
        is_gemma = model.startswith("gemma")
        tokenizer = full_size.target if is_gemma else with_qwen_like_tokenizer(tmp_path, QWEN_XML_TEMPLATE)
        words = shlex.split(f"{SERVER} {GEMMA if is_gemma else QWEN} {flags}")
        plan.main(["--model", model, "--tokenizer", str(tokenizer), *words, "--card-memory", "24126MiB", "--json"])
        return json.loads(capsys.readouterr().out)["memory"]

    return run


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_with_its_context(planned, name):
    model, context, flags = RECIPES[name]
    assert planned(model, f"{flags} --max-model-len {context}")["cache_tokens"] >= context


def test_4_bit_floats_are_refused_with_the_way_out(planned):
    with pytest.raises(StartupError, match=r"modelopt, which is not supported. Use .* AutoRound"):
        planned({"quant_method": "modelopt", "quant_algo": "NVFP4"}, f"{TWO_CARDS} --quantization modelopt")
