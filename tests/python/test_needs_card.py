"""Tests AMPFLASH_TEST_NEEDS_CARD, which makes GPU tests fail instead of skipping when there is no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("switch", "summary"), [("0", "1 passed, 1 skipped"), ("1", "1 passed, 1 error")])
def test_a_missing_card_fails_a_test_only_on_request(tmp_path, switch, summary):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_it.py").write_text("def test_it(device):\n    assert device == 'cpu'\n")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "AMPFLASH_TEST_NEEDS_CARD": switch, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", str(tmp_path)]
    result = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True, check=False)
    assert summary in result.stdout
