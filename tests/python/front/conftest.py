import json

import pytest
from harness import TARGET, ZLAB, Server, device_flags


@pytest.fixture(scope="session")
def server(device):
    """The miniature with a drafter, so that stops and limits fall inside accepted blocks."""
    drafter = json.dumps({"model": str(ZLAB)})
    names = ["--served-model-name", "mini", "alias"]
    with Server(TARGET, *names, "--speculative-config", drafter, *device_flags(device)) as running:
        yield running
