"""Tests start-up's handling of stop tokens, vLLM's template files and the CPU, and that `plan` agrees with `serve`."""

import json
import logging
import shlex

import pytest
from ampflash import LLM, SamplingParams, StartupError, _native
from ampflash.cli import plan, serve
from harness import CASES, COMPRESSED, DELETE, TARGET, ZLAB, copy_of
from preparing import prepared
from released import needs_released_files, with_released_tokenizer
from tokenizers import Tokenizer, models

GEMMA_ENDS = (1, 50, 106)  # as in Google's generation_config.json
VLLM_TEMPLATE = "/vllm-workspace/examples/tool_chat_template_gemma4.jinja"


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


@pytest.mark.parametrize("path", [VLLM_TEMPLATE, "examples/tool_chat_template_gemma4.jinja"])
def test_vllm_s_own_gemma_template_need_not_be_there(tmp_path, monkeypatch, caplog, path):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.INFO):
        assert prepared(chat_template=path).prompt("Hello") == prepared().prompt("Hello")
    assert f"--chat-template is left out: {path}" in caplog.text


def test_a_file_of_that_name_is_used_where_it_exists(tmp_path):
    path = tmp_path / "examples" / "tool_chat_template_gemma4.jinja"
    path.parent.mkdir()
    path.write_text("Mine")
    model = prepared(chat_template=str(path))
    assert model.tokenizer.decode(model.prompt("Hello"), skip_special_tokens=True) == "Mine"


def refusal(command, *arguments):
    with pytest.raises(StartupError) as refusal:
        command.main([*map(str, arguments), "--device", "cpu", "--port", "0"])
    return str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--chat-template absent.jinja", "absent.jinja"),
        ("--chat-template /vllm-workspace/examples/other.jinja", "other.jinja"),
        ("--chat-template '{% if %}'", "mistake on line 1"),
        ("--tool-call-parser gemma", "--tool-call-parser gemma"),
        ("--reasoning-parser qwen3", "--reasoning-parser qwen3"),
        ("--override-generation-config.temprature 1", "temprature"),
        ("--generation-config ./absent", "absent"),
        (f"--tokenizer {ZLAB}", "no tokenizer.json"),
        ("--hf-overrides.text_config.intermediate_size 2048", "mlp"),
    ],
)
def test_plan_refuses_the_flags_that_serve_refuses(flags, named):
    message = refusal(serve, TARGET, *shlex.split(flags))
    assert named in message
    assert refusal(plan, TARGET, *shlex.split(flags)).endswith(message)


@pytest.mark.parametrize("file", ["tokenizer.json", "model-00002-of-00002.safetensors"])
def test_plan_refuses_the_checkpoints_that_serve_refuses(tmp_path, file):
    model = copy_of(COMPRESSED, tmp_path)
    (model / file).unlink()
    assert file in refusal(plan, model) == refusal(serve, model)


def test_a_lone_config_is_planned_and_what_it_lacks_is_named(tmp_path, capsys, caplog):
    (tmp_path / "config.json").write_bytes((TARGET / "config.json").read_bytes())
    plan.main([str(tmp_path), "--card-memory", "24GiB"])
    assert "Context: 4,096" in capsys.readouterr().out
    assert "no tokenizer" in caplog.text
    assert "no weights" in caplog.text


def test_only_a_small_model_falls_back_to_the_cpu(monkeypatch, caplog, full_size):
    def broken():
        raise _native.Error("the driver is too old")

    monkeypatch.setattr("ampflash._native.cards", broken)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(StartupError, match=r"driver is too old\. With \d\d\.\d GB of weights.*--device cpu"):
        prepared(full_size.target, device="auto", load_format="dummy")
    with pytest.raises(StartupError, match=r"driver is too old.*--device cpu"):
        prepared(device="auto", tensor_parallel_size=2)
    assert prepared(full_size.target, load_format="dummy", tensor_parallel_size=2).spec.devices == (-1, -1)
    assert "Running on the CPU" not in caplog.text
    assert prepared(device="auto").spec.devices == (-1,)
    assert "Running on the CPU" in caplog.text


def test_a_quoted_switch_in_the_default_template_variables_is_read_as_one():
    def prompt(switch):
        return prepared(TARGET, default_chat_template_kwargs={"enable_thinking": switch}).prompt("Hi")

    assert prompt("false") == prompt(False) != prompt("true")
    with pytest.raises(StartupError, match="`enable_thinking` must be true or false"):
        prompt("maybe")
