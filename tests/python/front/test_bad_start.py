"""A start-up that cannot succeed ends with one message, which names the file or number at fault and what to do."""

import errno
import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest
from ampflash import StartupError
from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from harness import COMPRESSED, TARGET, ZLAB, Server, copy_of, run


def message_of(*arguments, device="cpu"):
    result = run("serve", "--port", 0, "--device", device, *arguments)
    messages = [line for line in result.stderr.splitlines() if not line.startswith("INFO ")]
    assert (result.returncode, len(messages)) == (1, 1), result.stderr
    assert messages[0].startswith("ampflash: error: ")
    return messages[0]


def test_a_missing_shard(tmp_path):
    model = copy_of(COMPRESSED, tmp_path)
    (model / "model-00002-of-00002.safetensors").unlink()
    assert re.search(r"lacks model-00002-of-00002\.safetensors.* Finish the download", message_of(model))


@pytest.mark.parametrize(
    ("file", "damage", "named"),
    [
        ("model.safetensors", lambda content: content[:-1], r"is truncated: it has [\d,]+ of [\d,]+ bytes. Delete"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("config.json", lambda content: content[:-9], "is not valid JSON"),
        ("tokenizer.json", lambda content: content[:999], "is not a tokenizer"),
    ],
)
def test_a_damaged_file(tmp_path, file, damage, named):
    path = copy_of(TARGET, tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    assert re.search(f"{re.escape(str(path))} .*{named}", message_of(path.parent))


def test_weights_that_contradict_their_config(tmp_path):
    assert re.search(r"layers\.0\.mlp", message_of(copy_of(TARGET, tmp_path, text_config__intermediate_size=2048)))


def test_a_drafter_for_another_model(tmp_path):
    drafter = json.dumps({"model": str(copy_of(ZLAB, tmp_path, hidden_size=5376))})
    assert re.search("does not fit .* 5376.* 256.* Use a drafter", message_of(TARGET, "--speculative-config", drafter))


def test_an_unsupported_quantization(tmp_path):
    model = copy_of(TARGET, tmp_path, quantization_config={"quant_method": "bitsandbytes"})
    assert re.search("the method bitsandbytes, which is not supported. Use .* int4", message_of(model))


def test_too_little_memory_for_the_weights(device):
    assert re.search(r"\d.*--gpu-memory-limit", message_of(TARGET, "--gpu-memory-limit", "4MiB", device=device))


def test_too_little_memory_for_the_context(device):
    message = message_of(TARGET, "--kv-cache-memory-bytes", "12MiB", "--max-model-len", 4096, device=device)
    assert re.search("4,?096", message)
    assert "--max-model-len" in message


def test_ranks_that_do_not_divide_the_heads():
    assert "--tensor-parallel-size" in message_of(TARGET, "-tp", 3)


def test_a_model_that_is_nowhere(tmp_path):
    assert f"There is no folder {tmp_path / 'absent'}" in message_of(tmp_path / "absent")
    assert "HF_HUB_OFFLINE" in message_of("models/absent")


@pytest.mark.parametrize("path", ["~nouser/x", "x" * 300, "a\0b", "loop/x"], ids=["user", "long", "null", "loop"])
@pytest.mark.parametrize("option", ["model", "tokenizer", "chat_template", "generation_config", "speculative_config"])
def test_a_path_that_cannot_be_followed(tmp_path, monkeypatch, option, path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    options = {"model": str(TARGET), option: {"model": path} if option == "speculative_config" else path}
    with pytest.raises(StartupError, match=re.escape(repr(path)[1:-1])):
        prepare(EngineOptions(device="cpu", **options))


def test_a_folder_that_may_not_be_read(tmp_path, monkeypatch):
    """File permissions do not apply to root, so the PermissionError is simulated."""
    stat = os.stat

    def refusing(path, **settings):
        if tmp_path in Path(path).parents:
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **settings)

    monkeypatch.setattr(os, "stat", refusing)
    monkeypatch.setattr(Path, "stat", refusing)
    for model in (tmp_path, tmp_path / "inside"):
        with pytest.raises(StartupError, match=f"{model}.*Permission denied"):
            prepare(EngineOptions(model=str(model), device="cpu"))


def test_a_busy_port_is_found_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} is in use" in message_of("./absent", "--port", port)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_load_that_is_stuck(tmp_path, stop):
    os.mkfifo(tmp_path / "config.json")
    loading = Server(tmp_path, "--device", "cpu")
    with (tmp_path / "config.json").open("w"):  # config.json is a FIFO, so this waits for the reader
        loading.process.send_signal(stop)
        assert loading.process.wait(10) == 128 + stop
    assert "Traceback" not in loading.log
