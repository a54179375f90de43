"""Tests `ampflash plan`."""

import json
import logging
import shlex

import pytest
from ampflash import StartupError, _native
from ampflash.cli import plan, serve
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from harness import COMPRESSED, TARGET, ZLAB, copy_of, run

NO_CARDS = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def on_a_3090(monkeypatch, capsys):
    """Plans in this process, on a machine that seems to have no card, and returns the report's memory figures."""
    monkeypatch.setattr(_native, "cards", list)

    def memory(*arguments):
        plan.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)["memory"]

    return memory


def test_the_plan_is_the_one_that_the_engine_makes(device):
    limit = (1500 if device == "cuda" else 300) * 2**20
    flags = ["--device", device, "--gpu-memory-limit", limit, "--json"]
    report = json.loads(run("plan", TARGET, "-sc.model", ZLAB, *flags).stdout)
    options = {"device": device, "gpu_memory_limit": limit, "speculative_config": {"model": str(ZLAB)}}
    engine = _native.Engine(prepare(EngineOptions(model=str(TARGET), **options)).spec)
    made = engine.plan
    engine.close()
    assert report["memory"] == {field: getattr(made, field) for field in report["memory"]}
    assert "free now" in report["device"]


def test_without_cards_it_plans_for_3090s(full_size):
    result = run("plan", full_size.target, "-sc.model", full_size.zlab, "-tp", 2, env=NO_CARDS)
    assert "for 2 idle RTX 3090s of 23.6 GiB, as this machine has no CUDA card" in result.stdout
    assert "Context: 262,144 of the model's 262,144 tokens" in result.stdout


@pytest.mark.parametrize(
    ("cache", "tokens"), [("auto", 66_000), ("int8_per_token_head", 155_000), ("int4_per_token_head", 262_144)]
)
def test_what_one_3090_holds_beside_the_drafter(on_a_3090, full_size, cache, tokens):
    memory = on_a_3090(full_size.target, "-sc.model", full_size.zlab, "--kv-cache-dtype", cache)
    assert memory["max_model_len"] >= tokens
    # The default utilization, less the CUDA context and what the driver may allocate later.
    assert memory["budget_bytes"] == pytest.approx((0.92 * 24126 - 512 - 256) * 2**20, abs=1)


@pytest.mark.parametrize(
    ("flags", "rounded"), [([], True), (["--kv-cache-dtype", "bfloat16"], False), (["--max-model-len", 512], False)]
)
def test_the_cache_gets_8_bits_where_16_would_leave_a_useless_context(on_a_3090, full_size, caplog, flags, rounded):
    caplog.set_level(logging.INFO)
    stored = [f"--{name}-precision=stored" for name in ("embedding", "drafter", "drafter-head")]
    memory = on_a_3090(full_size.target, "-sc.model", full_size.zlab, *stored, *flags)
    assert (memory["max_model_len"] >= 8192) == rounded
    assert ("so it is rounded to 8 bits" in caplog.text) == rounded


@pytest.mark.parametrize(
    ("target", "drafter", "cache"),
    [
        ("gemma-4-26B-A4B-it-int4-AutoRound", "gemma-4-26B-A4B-it-assistant", "auto"),
        ("Qwen3.6-35B-A3B-int4-AutoRound", "Qwen3.6-35B-A3B-DFlash", "int8_per_token_head"),
    ],
)
def test_one_3090_holds_the_whole_context_of_the_models_with_experts(on_a_3090, full_size, target, drafter, cache):
    memory = on_a_3090(full_size.folder / target, "-sc.model", full_size.folder / drafter, "--kv-cache-dtype", cache)
    assert memory["max_model_len"] == 262_144


def test_the_35b_with_8_bit_attention_holds_its_whole_context_in_95_percent_of_a_3090(on_a_3090, full_size, tmp_path):
    config = json.loads((full_size.folder / "Qwen3.6-35B-A3B-int4-AutoRound" / "config.json").read_text())
    config["quantization_config"]["extra_config"] |= {name: {"bits": 8} for name in ("_attn.", "shared_expert.")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["-sc.method", "mtp", "--kv-cache-dtype", "int8_per_token_head", "--gpu-memory-utilization", 0.95]
    assert on_a_3090(tmp_path, *flags)["max_model_len"] == 262_144


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--card-memory", "12GiB"], "On 1 idle card of 12 GiB: too little memory"),
        (["--card-memory", "24GiB", "--device", "cpu"], "does not go with --device cpu"),
        (["-tp", 2, "--devices", "0,0"], "Leave out --devices"),
    ],
)
def test_plans_that_cannot_be_made(full_size, flags, named):
    result = run("plan", full_size.target, *flags, env=NO_CARDS)
    assert (result.returncode, result.stdout) == (1, "")
    assert named in result.stderr.splitlines()[-1]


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
