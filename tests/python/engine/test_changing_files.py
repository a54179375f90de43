"""Tests checkpoint files that change while the engine uses them. tests/cpp covers changes in mid-load."""

import shutil

import pytest
from ampflash import _native
from driver import generate, running, spec_of

PROMPT = [2, 105, 204]


@pytest.fixture
def copies(miniature, tmp_path):
    return [shutil.copytree(miniature / name, tmp_path / name) for name in ("target-autoround", "drafter-zlab")]


def test_no_file_is_read_after_start_up(copies, device):
    spec = spec_of(copies[0], device, drafter=copies[1])
    with running(spec) as engine:
        before = generate(engine, PROMPT, 12).exact
    with running(spec) as engine:
        for folder in copies:
            (folder / "model.safetensors").write_bytes(b"")
        assert generate(engine, PROMPT, 12).exact == before


@pytest.mark.parametrize("which", [0, 1], ids=["target", "drafter"])
def test_a_file_cut_short_after_its_header_was_read_is_named(copies, which):
    spec = spec_of(copies[0], "cpu", drafter=copies[1])
    file = copies[which] / "model.safetensors"
    file.write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(_native.Error, match=str(file)):
        _native.Engine(spec)


def test_a_file_replaced_after_its_header_was_read_is_named(copies):
    spec = spec_of(copies[0], "cpu")
    file = copies[0] / "model.safetensors"
    newer = file.with_suffix(".new")
    newer.write_bytes(bytes(64) + file.read_bytes())
    newer.replace(file)
    with pytest.raises(_native.Error, match=f"{file} changed"):
        _native.Engine(spec)
