"""`ampflash plan`, and the same plan's refusals before a download."""

import json
import shutil
from fnmatch import fnmatch

import pytest
from ampflash import StartupError, _native
from ampflash.engine.options import EngineOptions
from ampflash.engine.resolve import resolve
from harness import DELETE, MINIATURE, SPECULATORS, TARGET, ZLAB, copy_of, run

NO_CARDS = {"CUDA_VISIBLE_DEVICES": ""}


def test_the_plan_is_the_one_that_the_engine_makes(device):
    limit = (1500 if device == "cuda" else 300) * 2**20
    flags = ["--device", device, "--gpu-memory-limit", limit, "--json"]
    report = json.loads(run("plan", TARGET, "-sc.model", ZLAB, *flags).stdout)
    options = {"device": device, "gpu_memory_limit": limit, "speculative_config": {"model": str(ZLAB)}}
    engine = _native.Engine(resolve(EngineOptions(model=str(TARGET), **options)).spec)
    plan = engine.plan
    engine.close()
    assert report["memory"] == {field: getattr(plan, field) for field in report["memory"]}
    assert "free now" in report["device"]


def test_without_cards_it_plans_for_3090s(full_size):
    result = run("plan", full_size.target, "-sc.model", full_size.zlab, "-tp", 2, env=NO_CARDS)
    assert "for 2 idle RTX 3090s of 24 GiB, as this machine has no CUDA card" in result.stdout
    assert "Context: 262,144 of the model's 262,144 tokens" in result.stdout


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


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the folders put in it under their names, and notes the weight files that are taken."""

    class Hub(dict):
        def download(self, name, *, allow_patterns, **_):
            snapshot = tmp_path / "cache" / name
            snapshot.mkdir(parents=True, exist_ok=True)
            for file in self[name].iterdir():
                if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                    shutil.copyfile(file, snapshot / file.name)
                    self.weights += [file.name] * (file.suffix == ".safetensors")
            return snapshot

    hub = Hub({"a/target": TARGET, "a/zlab": ZLAB})
    hub.weights = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub.download)
    return hub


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
        resolve(EngineOptions(model="a/target", device="cpu", speculative_config={"model": "a/zlab"}, **options))
    assert hub.weights == []


def test_what_fits_only_by_sharing_its_tables_is_downloaded(hub, tmp_path):
    hub["a/untied"] = copy_of(TARGET, tmp_path, tie_word_embeddings=False)
    fixed = {"device": "cpu", "kv_cache_memory_bytes": 2**25, "max_num_batched_tokens": 1024}
    tied = _native.plan(resolve(EngineOptions(model=str(TARGET), **fixed)).spec)
    limit = tied.weight_bytes + tied.activation_bytes + 2**25
    spec = resolve(EngineOptions(model="a/untied", gpu_memory_limit=limit, load_format="dummy", **fixed)).spec
    with pytest.raises(_native.Error, match="too little memory"):
        _native.plan(spec)
    resolve(EngineOptions(model="a/untied", gpu_memory_limit=limit, **fixed))
    assert hub.weights == ["model.safetensors"]


def test_a_drafter_whose_target_is_too_large_names_the_int4_one(hub, full_size, tmp_path):
    hub["google/gemma-4-31B-it"] = copy_of(full_size.target, tmp_path, quantization_config=DELETE)
    with pytest.raises(StartupError, match=r"too little memory.*int4-AutoRound.*--speculative-config"):
        resolve(EngineOptions(model=str(full_size.redhat), device="cpu", gpu_memory_limit=22 * 2**30))


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_whole_file_wins_over_a_stale_index(hub, tmp_path, on_hub):
    hub["a/stale"] = copy_of(TARGET, tmp_path)
    shutil.copy(MINIATURE / "target-compressed" / "model.safetensors.index.json", hub["a/stale"])
    spec = resolve(EngineOptions(model="a/stale" if on_hub else str(hub["a/stale"]), device="cpu")).spec
    assert all(tensor.path.endswith("/model.safetensors") for tensor in spec.target.checkpoint.tensors)


def test_shards_are_downloaded_once(hub):
    hub |= {"a/sharded": MINIATURE / "target-compressed", "a/drafter": SPECULATORS}
    for _ in range(2):
        resolve(EngineOptions(model="a/sharded", device="cpu", speculative_config={"model": "a/drafter"}))
    assert len(hub.weights) == 3
