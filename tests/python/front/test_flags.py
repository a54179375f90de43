"""Flags as vLLM's users type them."""

import logging
import os
import re
import shlex
from dataclasses import fields
from importlib import import_module

import pytest
from ampflash import StartupError
from ampflash.cli import serve
from ampflash.cli.engine_flags import take_engine_options
from ampflash.cli.serve import build_parser
from ampflash.options import EngineOptions
from harness import run


def read(line):
    return build_parser().read(shlex.split(line))


@pytest.mark.parametrize(
    "line",
    [
        """--model m --tensor-parallel-size 2 --max-model-len 32768 --speculative-config '{"prompt_lookup_max": 3}'""",
        """m -tp 2 --max_model_len=32K --speculative_config='{"prompt_lookup_max":3}'""",
        """-tp=2 m --max-model-len 32.768k --speculative-config.prompt_lookup_max 3""",
    ],
)
def test_spellings(line):
    wanted = {"tensor_parallel_size": 2, "max_model_len": 32768, "speculative_config": {"prompt_lookup_max": 3}}
    assert take_engine_options(read(line)) == EngineOptions(model="m", **wanted)


@pytest.mark.parametrize(
    ("text", "size"),
    [("22.5GiB", 45 * 2**29), ("'22.5 gib'", 45 * 2**29), ("24GB", 24 * 10**9), ("2G", 2**31), ("4000000", 4_000_000)],
)
def test_sizes(text, size):
    assert read(f"--gpu-memory-limit {text}") == {"gpu_memory_limit": size}


def test_flags_without_work_here_are_named_in_one_line(caplog):
    flags = (
        "--trust-remote-code --enable-auto-tool-choice --enable-chunked-prefill "
        "--no-enable-log-requests --async-scheduling --skip-mm-profiling "
        "--long-prefill-token-threshold 4096 --compilation-config '{}' --structured-outputs-config '{}'"
    )
    given = read(f"m {flags} -O3 --pipeline-parallel-size 1 --kv-cache-dtype auto --max-model-len auto")
    with caplog.at_level(logging.INFO):
        assert take_engine_options(given) == EngineOptions(model="m")
    assert given == {}
    (line,) = caplog.messages
    assert all(word in line for word in flags.split() if word.startswith("--"))


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--no-enable-lora --runner generate -dp 1 --cpu-offload-gb 0.0 --tool-server ''", {}),
        ("--cudagraph-capture-sizes 1 2 4 -ep --mamba-cache-mode align --no-scheduler-reserve-full-isl", {}),
        ("--revision a --tokenizer-revision a", {"revision": "a"}),
        ("--device-ids 1 --device-memory-utilization 0.5", {"devices": (1,), "gpu_memory_utilization": 0.5}),
        ("--max-num-active-seqs 2 --max-num-seqs 8 --kv-offloading-size 16", {"max_num_seqs": 2, "swap_space": 16}),
        ("--spec-method mtp -sc.revision a", {"speculative_config": {"method": "mtp", "revision": "a"}}),
        ("--kv-cache-dtype fp8_e5m2 --load-format hf", {"kv_cache_dtype": "fp8", "load_format": "safetensors"}),
        ("--kv-cache-dtype turboquant_3bit_nc", {"kv_cache_dtype": "int4_per_token_head"}),
    ],
)
def test_vllm_s_other_ways_to_say_the_same(line, options):
    given = read(f"m {line}")
    assert (take_engine_options(given), given) == (EngineOptions(model="m", **options), {})


def test_the_hub_s_token_is_used_and_not_logged(monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", "")
    with caplog.at_level(logging.INFO), pytest.raises(StartupError, match="--port"):
        serve.main(["m", "--hf-token", "hf_secret", "--port", "-1"])
    assert (os.environ["HF_TOKEN"], "hf_token" in caplog.text, "hf_secret" in caplog.text) == ("hf_secret", True, False)


@pytest.mark.parametrize("seconds", ["-1", "nan"])
def test_a_shutdown_timeout_must_be_a_duration(seconds):
    with pytest.raises(StartupError, match="--shutdown-timeout must be"):
        serve.main(["m", "--shutdown-timeout", seconds])


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("m --pipeline-parallel-size 2", "--pipeline-parallel-size 2 .* --tensor-parallel-size"),
        ("m --cpu-offload-gb 4", "--cpu-offload-gb 4"),
        ("m --enable-lora --max-loras 2", "--enable-lora is not supported. Merge"),
        ("m -n 2", "--nnodes 2 .* router"),
        ("m --runner pooling", "--runner pooling"),
        ("m --kv-transfer-config.kv_role kv_both", "--swap-space"),
        ("m --revision a --tokenizer-revision b", "--tokenizer-revision"),
        ("m --gpu-memory-utilization 95", "such as 0.92, not 95"),
        ("m --max-num-seqs 0", "--max-num-seqs must be"),
        ("--port 1", "No model was named"),
    ],
)
def test_flags_that_cannot_be_honoured(line, named):
    with pytest.raises(StartupError, match=named):
        take_engine_options(read(line))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("m --max-model-length 1", "Did you mean --max-model-len?"),
        ("m --speculative-config {method:dflash}", "is not valid JSON"),
        ("m --gpu-memory-limit 22.5", "add a unit, as in 22.5GiB"),
        ("m --model n", "two models were named"),
    ],
)
def test_mistyped_flags(capsys, line, named):
    with pytest.raises(SystemExit):
        read(line)
    (message,) = capsys.readouterr().err.splitlines()
    assert named in message


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_the_version(command):
    result = run(*command, "--version")
    assert result.returncode == 0
    assert re.fullmatch(r"ampflash( \d+\.\d+\S*|, run from its source.*)\n", result.stdout)


@pytest.mark.parametrize("text", ["image=0,audio=0", """'{"image": 0, "audio": 0}'"""])
def test_image_limits_in_both_of_vllm_s_spellings(text):
    assert read(f"--limit-mm-per-prompt {text}") == {"limit_mm_per_prompt": {"image": 0, "audio": 0}}


def help_of(capsys, command, flag):
    with pytest.raises(SystemExit, match="0"):
        import_module(f"ampflash.cli.{command}").main([flag])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["serve", "chat", "doctor", "plan", "bench"])
def test_help_is_short_and_the_rest_is_one_word_away(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    short = help_of(capsys, command, "--help")
    assert len(short.splitlines()) <= 40
    assert "--speculative-config" in short
    assert "--help=all" in short
    assert "--swap-space" not in short
    everything = help_of(capsys, command, "--help=all")
    unlisted = {field.name for field in fields(EngineOptions) if f"--{field.name.replace('_', '-')}" not in everything}
    assert unlisted == {"dtype", "quantization", "attention_backend"}  # hidden, as they have no effect
    assert re.findall(r"^  (--[\w-]+)", help_of(capsys, command, "--help=swap_space"), re.MULTILINE) == ["--swap-space"]
