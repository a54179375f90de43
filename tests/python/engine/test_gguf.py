"""GGUF files that llama.cpp's tools wrote give the replies that llama.cpp gives, and their drafters draft alike."""

import shutil
from pathlib import Path

import gguf
import gguf_drafters
import llama_cpp_tools as tools
import numpy as np
import pytest
from ampflash.checkpoints.locate import open_model
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from driver import MINIATURE_STOPS, generate, running, started
from gguf_files import EXPECTED, FOLDER, TARGETS, contents_of, edited, write
from llama_cpp_tools import assert_agrees, needs_llama_cpp
from miniature_cases import LOGPROB_TOLERANCE, acceptance_length

RANDOM_MODEL_TOLERANCE = 0.1  # twice the noise of bf16
QUANTIZATIONS = ["Q4_K_M", "Q5_K_S", "IQ4_XS"]


def assert_replies_like_llama_cpp(path, name, device, **options):
    with started(path, device, **options) as engine:
        for case in EXPECTED[name]["cases"]:
            assert_agrees(engine, case, RANDOM_MODEL_TOLERANCE)


def drafts_of(target, drafter, device):
    with started(target, device, drafter=drafter | {"num_speculative_tokens": 4}) as engine:
        reply = generate(engine, EXPECTED["gemma4"]["cases"][1]["prompt"], 5, top_logprobs=5, trace_drafts=True)
    drafts = [draft.top for event in reply.rounds for draft in event.drafts]
    assert drafts
    return drafts


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", TARGETS)
def test_each_family_replies_as_in_llama_cpp(name, device, ranks):
    assert_replies_like_llama_cpp(TARGETS[name], name, device, ranks=ranks)


@pytest.mark.parametrize(
    ("name", "joined", "parts"),
    [
        ("gemma4", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3_5", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("qwen3_5-experts", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
    ],
)
def test_projections_that_newer_converters_join_are_split(tmp_path, device, name, joined, parts):
    metadata, tensors = contents_of(TARGETS[name])
    arrays, (kind, *others) = zip(*(tensors.pop(f"blk.0.{part}.weight") for part in parts), strict=True)
    assert set(others) == {kind}
    tensors[f"blk.0.{joined}.weight"] = np.concatenate(arrays), kind
    assert_replies_like_llama_cpp(write(tmp_path / "joined.gguf", metadata, tensors), name, device)


def test_experts_gate_and_up_may_differ_in_type(tmp_path, device, caplog):
    source, name = TARGETS["qwen3_5-experts"], "blk.0.ffn_up_exps.weight"
    floats = gguf.dequantize(*contents_of(source)[1][name]), gguf.GGMLQuantizationType.F32
    assert_replies_like_llama_cpp(edited(source, tmp_path / "a.gguf", {}, {name: floats}), "qwen3_5-experts", device)
    assert "In 1 layer(s)" in caplog.text


@pytest.mark.parametrize("name", ["gemma4-experts", "qwen3_5"])
def test_ollamas_blobs(tmp_path, device, name):
    """The edits are those that Ollama undoes for llama.cpp, in llama/compat/llama-ollama-compat.cpp."""
    metadata, tensors = contents_of(TARGETS[name])
    tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "a.pre_encode.out.weight"], tensors["output_norm.weight"])
    old_names = {"ssm_dt.bias": "ssm_dt", "ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}
    for new, old in old_names.items():
        tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    if name == "qwen3_5":
        tensors["mtp.norm.weight"] = tensors["output_norm.weight"]
        metadata |= {"qwen35.attention.head_count_kv": [0, 1], "qwen35.rope.dimension_sections": [3, 3, 2]}
    blob = write(tmp_path / f"sha256-{'0' * 64}", metadata | {"tokenizer.chat_template": None}, tensors)
    assert_replies_like_llama_cpp(blob, name, device)


@pytest.mark.parametrize("name", ["dflash", "dflash2", "assistant"])
def test_a_drafter_drafts_as_its_safetensors_original_does(tmp_path, device, name):
    original = getattr(gguf_drafters, name)(tmp_path / name)
    found = drafts_of(TARGETS["gemma4"], {"model": str(FOLDER / f"{name}.gguf")}, device)
    assert found == drafts_of(TARGETS["gemma4"], {"model": str(original)}, device)


@pytest.mark.parametrize("place", ["beside", "in MTP/", "named", "inside"])
def test_qwens_mtp_layer_drafts_as_its_safetensors_original_does(tmp_path, device, place):
    target, mtp, drafter = TARGETS["qwen3_5"], FOLDER / "mtp-qwen3_5.gguf", {"method": "mtp"}
    wanted = drafts_of(target, drafter | {"model": str(gguf_drafters.mtp(tmp_path / "original"))}, device)
    if place == "inside":
        layer = {name: tensor for name, tensor in contents_of(mtp)[1].items() if name.startswith("blk.")}
        target = edited(target, tmp_path / "a.gguf", {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}, layer)
    elif place == "named":
        target, drafter = shutil.copy(target, tmp_path), drafter | {"model": str(mtp)}
    elif place == "in MTP/":
        (tmp_path / "MTP").mkdir()
        target, _ = shutil.copy(target, tmp_path), shutil.copy(mtp, tmp_path / "MTP")
    assert drafts_of(target, drafter, device) == wanted


@pytest.fixture(scope="module")
def converted_miniature(miniature, tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniature")
    tools.convert((miniature / "target-compressed", folder / "bf16.gguf", None))
    return folder / "bf16.gguf"


@needs_llama_cpp
@pytest.mark.parametrize("kind", QUANTIZATIONS)
def test_the_miniature_replies_as_in_llama_cpp_and_keeps_its_acceptance(
    converted_miniature, miniature, expected, device, kind
):
    file = tools.quantize(converted_miniature, converted_miniature.with_stem(kind), kind)
    prompts = [case["prompt_token_ids"] for case in expected.values() if len(case["prompt_token_ids"]) < 200]
    with started(file, device) as engine:
        for case in tools.greedy_cases(file, prompts, 8, MINIATURE_STOPS):
            assert_agrees(engine, case, LOGPROB_TOLERANCE)
    with started(file, device, drafter=miniature / "drafter-zlab") as engine:
        replies = [
            generate(engine, case["prompt_token_ids"], case["max_tokens"], stop_tokens=MINIATURE_STOPS)
            for case in expected.values()
        ]
    tokens = sum(len(case["targets"]["target-autoround"]["token_ids"]) - 1 for case in expected.values())
    rounds = sum(len(case["drafters"]["drafter-zlab"]["accepted"]) for case in expected.values())
    assert acceptance_length(replies) == pytest.approx(tokens / rounds, rel=0.05)


@pytest.fixture(scope="module")
def converted_smollm(tmp_path_factory):
    (weights,) = {tensor.path for tensor in open_model("HuggingFaceTB/SmolLM2-135M-Instruct").tensors()}
    file = tmp_path_factory.mktemp("smollm") / "bf16.gguf"
    tools.convert((Path(weights).parent, file, None))
    return file


@needs_llama_cpp
@pytest.mark.hub
@pytest.mark.parametrize("kind", QUANTIZATIONS)
def test_pretrained_smollm2_replies_as_in_llama_cpp(converted_smollm, device, kind):
    file = tools.quantize(converted_smollm, converted_smollm.with_stem(kind), kind)
    model = prepare(EngineOptions(model=str(file), device=device, max_model_len=512, max_num_seqs=1))
    prompts = [list(model.prompt(question)) for question in ("What is the capital of France?", "Repeat: wörld 123 😀")]
    assert tools.tokens_of(file, map(model.tokenizer.decode, prompts)) == prompts
    cases = tools.greedy_cases(file, prompts, 8, model.stop_tokens)
    assert "Paris" in model.tokenizer.decode(cases[0]["reply"])
    with running(model.spec) as engine:
        for case in cases:
            assert_agrees(engine, case, LOGPROB_TOLERANCE)
