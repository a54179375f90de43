import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import CHECKOUT, TARGET, ZLAB, Server, device_flags


@pytest.fixture(scope="session")
def server(device):
    """A server of the tiny test model. It has a drafter, so that replies also end in the middle of accepted drafts."""
    drafter = json.dumps({"model": str(ZLAB), "num_speculative_tokens": 15})
    names = ["--served-model-name", "mini", "alias"]
    with Server(TARGET, *names, "--speculative-config", drafter, *device_flags(device)) as running:
        yield running


@pytest.fixture(scope="session", params=["dense", "recurrent", "experts"])
def each_kind(request, tmp_path_factory):
    """Runs a test on each kind of model. Gives the arguments that serve it on the CPU, with its drafter."""
    from model_kinds import serve_arguments  # imported late, as it needs transformers

    return serve_arguments(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(scope="session")
def full_size(tmp_path_factory):
    """A folder with the configs of Gemma-4-31B and its drafters."""
    folder = tmp_path_factory.mktemp("full_size")
    subprocess.run([sys.executable, CHECKOUT / "benchmarks" / "dummy_checkpoints.py", folder], check=True)
    return SimpleNamespace(
        folder=folder,
        target=folder / "gemma-4-31B-it-int4-AutoRound",
        zlab=folder / "gemma-4-31B-it-DFlash",
        redhat=folder / "gemma-4-31B-it-speculator-dflash",
    )
