"""Tests benchmarks/random_weights.py."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

from ampflash.checkpoints.safetensors import read_header
from driver import generate, started

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "random_weights.py"


def fill(*folders):
    return subprocess.run([sys.executable, SCRIPT, *folders], capture_output=True, text=True, check=False)


def shapes_in(folder):
    return {tensor.name: tensor.shape for file in folder.glob("*.safetensors") for tensor in read_header(file)}


def test_the_tensors_are_those_that_the_real_tools_wrote_for_the_config(miniature, tmp_path):
    names, no_weights = ("target-autoround", "drafter-zlab"), shutil.ignore_patterns("*.safetensors")
    target, drafter = (shutil.copytree(miniature / name, tmp_path / name, ignore=no_weights) for name in names)
    assert fill(target, drafter).returncode == 0
    for name in names:
        assert shapes_in(tmp_path / name) == shapes_in(miniature / name)
    with started(target, "cpu", drafter=drafter) as engine:
        assert all(math.isfinite(token.logprob) for token in generate(engine, [2, 105, 204], 4).tokens)


def test_weights_that_exist_are_kept(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({}))
    (tmp_path / "model.safetensors").write_text("real")
    assert "may be the real ones" in fill(tmp_path).stderr
    assert (tmp_path / "model.safetensors").read_text() == "real"
