"""Models from the hub: what is downloaded, and what happens when the hub or the download fails."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import gguf_files
import mock_hub
import pytest
from ampflash import StartupError, _native
from ampflash.options import EngineOptions
from ampflash.startup.configure import configure_here
from ampflash.startup.prepare import prepare
from harness import CASES, COMPRESSED, DELETE, SPECULATORS, TARGET, ZLAB, Server, copy_of, run
from huggingface_hub import constants, hf_hub_download, snapshot_download
from mock_hub import MockHub

pytestmark = pytest.mark.latest

FIRST_SHARD, LAST_SHARD = sorted(file.name for file in COMPRESSED.glob("*.safetensors"))
GGUF_PARTS = sorted(gguf_files.FOLDER.glob("llama-*"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock hub. huggingface_hub reads its settings at import, so they are patched here and also exported."""
    with MockHub({"a/target": TARGET, "a/zlab": ZLAB, "a/sharded": COMPRESSED}) as hub:
        hub.cache = tmp_path / "hub"
        hub.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(hub.cache), "HF_TOKEN": ""}
        hub.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture
def cut_off(hub, monkeypatch):
    """Gives a function that makes the hub unreachable in one of several ways."""

    def cut(how):
        if how == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif how == "silent":
            monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
            hub.silent = True
        elif how == "gated":
            hub.gated = True
        elif how == "private":
            hub.models.clear()
        else:
            hub.status = 503

    return cut


FAILURES = {
    "offline": "HF_HUB_OFFLINE is set",
    "silent": "did not answer within 0.2 s",
    "gated": "is gated",
    "private": "The hub has no model a/",
    "down": "503",
}


def prepared(model, **options):
    return prepare(EngineOptions(model=model, device="cpu", **options), need_tokenizer=True)


def weight_files(model, **options):
    return {Path(tensor.path).name for tensor in prepared(model, **options).spec.target.checkpoint.tensors}


def fill_as_vllm_does(name, download_dir=None):
    """Fills the cache as vLLM does: small files one by one, the weights as a snapshot that records the file list."""
    for file in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(name, file)
    snapshot_download(name, allow_patterns=["*.jinja"])
    snapshot_download(name, allow_patterns=["model*"], cache_dir=download_dir)


def partial_files(hub):
    return list(hub.cache.rglob("*.incomplete"))


def test_a_first_start_downloads_and_chats_and_a_second_needs_no_hub(hub, cut_off):
    case = CASES["count-short"]
    with Server("a/sharded", "-sc.model", "a/zlab", "--device", "cpu", env=hub.env) as server:
        request = {"messages": case["messages"], "temperature": 0}
        reply = server.http.post("/v1/chat/completions", json=request | {"return_token_ids": True}).json()
        assert reply["choices"][0]["token_ids"] == case["targets"][COMPRESSED.name]["token_ids"]
        assert "warning" not in server.log.lower()
    cut_off("offline")
    assert weight_files("a/sharded", speculative_config={"model": "a/zlab"}) == {FIRST_SHARD, LAST_SHARD}


def test_the_cache_moves_to_a_new_commit_only_with_its_weights(hub, monkeypatch):
    def commit_served_offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return Path(prepared("a/target").spec.target.checkpoint.tensors[0].path).parent.name

    prepared("a/target")
    first, second = mock_hub.COMMIT, "1" * 40
    monkeypatch.setattr(mock_hub, "COMMIT", second)
    prepared("a/target", load_format="dummy")
    assert commit_served_offline() == first
    prepared("a/target")
    assert commit_served_offline() == second


@pytest.mark.parametrize("how", FAILURES)
def test_a_cache_that_vllm_filled_is_served_without_the_hub(hub, cut_off, caplog, how):
    fill_as_vllm_does("a/target")
    assert not list(hub.cache.rglob("quantization_config.json"))
    cut_off(how)
    assert weight_files("a/target") == {"model.safetensors"}
    assert (FAILURES[how] in caplog.text) == (how != "offline")


def test_vllm_s_download_dir_holds_only_the_weights(hub, cut_off, tmp_path):
    fill_as_vllm_does("a/sharded", tmp_path / "weights")
    cut_off("offline")
    assert weight_files("a/sharded", download_dir=str(tmp_path / "weights")) == {FIRST_SHARD, LAST_SHARD}


def test_our_own_download_dir_holds_everything(hub, cut_off, tmp_path):
    online = weight_files("a/sharded", download_dir=str(tmp_path / "models"))
    cut_off("offline")
    assert weight_files("a/sharded", download_dir=str(tmp_path / "models")) == online
    assert not hub.cache.exists()


@pytest.mark.parametrize("how", FAILURES)
def test_without_a_cached_copy_the_message_names_the_cause(hub, cut_off, how):
    cut_off(how)
    with pytest.raises(StartupError, match=f"the cache has no copy of a/target.*{FAILURES[how]}"):
        prepared("a/target")


@pytest.mark.parametrize(
    "file", ["generation_config.json", "tokenizer.json", "model.safetensors.index.json", LAST_SHARD]
)
def test_defaults_never_stand_in_for_a_file_that_was_not_downloaded(hub, cut_off, file):
    snapshot_download("a/sharded", ignore_patterns=[file])
    cut_off("offline")
    with pytest.raises(StartupError, match=f"cached copy of a/sharded lacks {file}. HF_HUB_OFFLINE"):
        prepared("a/sharded")


def test_a_revision_that_does_not_exist(hub):
    with pytest.raises(StartupError, match="has no revision v2"):
        prepared("a/target", revision="v2")


def test_a_failed_download_keeps_its_finished_files(hub):
    hub.break_in = LAST_SHARD
    with pytest.raises(StartupError, match=r"Downloading a/sharded failed.*403.*Finished files are kept"):
        prepared("a/sharded")
    assert partial_files(hub) == []
    hub.break_in = None
    prepared("a/sharded")
    assert hub.weights == [FIRST_SHARD, LAST_SHARD]


def test_a_silent_hub_does_not_keep_a_command_from_ending(hub):
    fill_as_vllm_does("a/target")
    hub.silent = True
    result = run("plan", "a/target", "--device", "cpu", env=hub.env | {"HF_HUB_ETAG_TIMEOUT": "1"})
    assert result.returncode == 0
    assert "did not answer within 1 s" in result.stderr


@contextmanager
def stalled_download(hub):
    hub.stall_in = LAST_SHARD
    command = [sys.executable, "-m", "ampflash", "serve", "a/sharded", "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, env=os.environ | hub.env) as process:
        try:
            assert hub.stalled.wait(60)
            assert len(partial_files(hub)) == 1
            yield process
        finally:
            process.kill()
    hub.stall_in = None


def test_a_start_removes_what_a_killed_download_left_but_not_what_is_under_way(hub):
    with stalled_download(hub):
        prepared("a/sharded", load_format="dummy")
        assert len(partial_files(hub)) == 1
    prepared("a/sharded")
    assert partial_files(hub) == []
    assert hub.weights == [FIRST_SHARD, LAST_SHARD]


@pytest.mark.parametrize(("stop", "xet"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_an_interrupted_download_leaves_no_partial_file(hub, stop, xet):
    hub.xet = xet
    with stalled_download(hub) as process:
        process.send_signal(stop)
        assert process.wait(30) == 128 + stop
    assert partial_files(hub) == []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tensor_parallel_size": 3}, "--tensor-parallel-size"),
        ({"gpu_memory_limit": 2**22}, "too little memory"),
        ({"kv_cache_memory_bytes": 12 * 2**20, "max_model_len": 4096}, "--max-model-len"),
    ],
)
def test_what_cannot_run_is_not_downloaded(hub, options, named):
    with pytest.raises(StartupError, match=named):
        prepare(EngineOptions(model="a/target", device="cpu", speculative_config={"model": "a/zlab"}, **options))
    assert hub.weights == []


def test_what_fits_only_by_sharing_its_tables_is_downloaded(hub, tmp_path):
    hub.models["a/untied"] = copy_of(TARGET, tmp_path, tie_word_embeddings=False)
    fixed = {"device": "cpu", "kv_cache_memory_bytes": 2**25, "max_num_batched_tokens": 1024}
    tied = _native.plan(prepare(EngineOptions(model=str(TARGET), **fixed)).spec)
    limit = tied.weight_bytes + tied.activation_bytes + 2**25
    spec = prepare(EngineOptions(model="a/untied", gpu_memory_limit=limit, load_format="dummy", **fixed)).spec
    with pytest.raises(_native.Error, match="too little memory"):
        _native.plan(spec)
    prepare(EngineOptions(model="a/untied", gpu_memory_limit=limit, **fixed))
    assert hub.weights == ["model.safetensors"]


def test_a_drafter_whose_target_is_too_large_names_the_int4_one(hub, full_size, tmp_path):
    hub.models["google/gemma-4-31B-it"] = copy_of(full_size.target, tmp_path, quantization_config=DELETE)
    with pytest.raises(StartupError, match=r"too little memory.*int4-AutoRound.*--speculative-config"):
        prepare(EngineOptions(model=str(full_size.redhat), device="cpu", gpu_memory_limit=22 * 2**30))


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_whole_file_wins_over_a_stale_index(hub, tmp_path, on_hub):
    hub.models["a/stale"] = copy_of(TARGET, tmp_path)
    shutil.copy(COMPRESSED / "model.safetensors.index.json", hub.models["a/stale"])
    spec = prepare(EngineOptions(model="a/stale" if on_hub else str(hub.models["a/stale"]), device="cpu")).spec
    assert all(tensor.path.endswith("/model.safetensors") for tensor in spec.target.checkpoint.tensors)


def test_shards_are_downloaded_once(hub):
    hub.models["a/drafter"] = SPECULATORS
    for _ in range(2):
        prepare(EngineOptions(model="a/sharded", device="cpu", speculative_config={"model": "a/drafter"}))
    assert len(hub.weights) == 3


@pytest.fixture
def gguf_repository(hub, tmp_path):
    """A repository with a Q4_0 file, a Q4_K_M in parts in a subfolder, and a stray config.json, as Unsloth's have."""
    folder = hub.models["a/gguf"] = tmp_path / "repository"
    (folder / "Q4_K_M").mkdir(parents=True)
    for part in GGUF_PARTS:
        shutil.copy(part, folder / "Q4_K_M")
    shutil.copy(gguf_files.TARGETS["gemma4"], folder)
    shutil.copy(TARGET / "config.json", folder)
    return folder


def test_one_quantization_is_downloaded_and_then_needs_no_hub(hub, gguf_repository, cut_off):
    parts = [part.name for part in GGUF_PARTS]
    assert weight_files("a/gguf:Q4_K_M") == set(parts)
    assert hub.downloads == parts
    cut_off("offline")
    assert weight_files("a/gguf:Q4_K_M") == weight_files("a/gguf") == set(parts)
    with pytest.raises(StartupError, match=r"The cached copy of a/gguf has no Q4_0 file.*HF_HUB_OFFLINE is set"):
        prepared("a/gguf:Q4_0")


def test_only_the_mmproj_file_that_fits_is_downloaded(hub, gguf_repository):
    # It imports transformers, which refuses the newer libraries of test-latest.sh.
    gguf_towers = pytest.importorskip("gguf_towers", exc_type=ImportError)
    gguf_towers.text_model("gemma4", gguf_repository / "seeing-Q8_0.gguf")
    for name, tower in (("mmproj-BF16.gguf", "qwen3_5"), ("mmproj-F16.gguf", "gemma4"), ("mmproj-F32.gguf", "gemma4")):
        shutil.copy(gguf_towers.tower_file(tower), gguf_repository / name)
    assert prepared("a/gguf:Q8_0", language_model_only=True).spec.vision is None
    assert hub.downloads == ["seeing-Q8_0.gguf"]
    assert prepared("a/gguf:Q8_0", mm_processor_kwargs={"max_soft_tokens": 70}).spec.vision is not None
    assert hub.downloads == ["seeing-Q8_0.gguf", "mmproj-F16.gguf"]


def test_a_gguf_file_is_planned_and_refused_from_its_header(hub, gguf_repository, monkeypatch):
    monkeypatch.setattr("ampflash.checkpoints.gguf.header._CHUNK_BYTES", 4096)
    local = gguf_files.TARGETS["gemma4"]
    planned = [configure_here(EngineOptions(model=name, device="cpu")) for name in ("a/gguf:Q4_0", str(local))]
    assert planned[0].plan().weight_bytes == planned[1].plan().weight_bytes
    assert planned[0].config == planned[1].config
    assert 0 < hub.range_bytes < local.stat().st_size / 5
    with pytest.raises(StartupError, match="memory"):
        prepared("a/gguf:Q4_0", gpu_memory_limit=2**16)
    gguf_files.edited(local, gguf_repository / "other-Q8_0.gguf", {"general.architecture": "mamba"})
    with pytest.raises(StartupError, match="the architecture 'mamba'"):
        prepared("a/gguf:Q8_0")
    with pytest.raises(StartupError, match="a/gguf has no Q5_K_M file, only Q4_0, Q4_K_M, Q8_0"):
        prepared("a/gguf:Q5_K_M")
    hub.gated = True
    with pytest.raises(StartupError, match="a/gguf is gated"):
        prepared("a/gguf:Q4_0")
    assert not hub.downloads
