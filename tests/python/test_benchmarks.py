"""Tests benchmarks/measure.py on the tiny test model, and the manual's tables that are generated from its output."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
MEASUREMENTS = CHECKOUT / "docs" / "measurements.json"


def script(name, *arguments, root=CHECKOUT):
    command = [sys.executable, root / "benchmarks" / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_quick_run_replaces_only_the_sections_that_it_measured(tmp_path, miniature, device):
    output = Path(shutil.copy(MEASUREMENTS, tmp_path))
    before = json.loads(output.read_bytes())
    chosen = ["checks", "rounds", "answers", "streams", "tool-calls", "serving", "http", "drafting"]
    chosen += ["lookup", "lookup-time", "masks", "sleep"]
    drafter = {"model": str(miniature / "drafter-zlab"), "embedding_scale": 16}
    model = [miniature / "target-autoround", "-sc", json.dumps(drafter)]
    result = script(
        *("measure.py", *model, "--device", device, "--kv-cache-memory-bytes", "256MiB", "--max-model-len", 280),
        *("--quick", "--output", output, "--matmul-benchmark", tmp_path / "absent", "--sections", *chosen, "matmul"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    after = json.loads(output.read_bytes())
    for name in chosen:
        assert (after[name]["checks"], after[name]["failed"]) == ("passed", {})
        assert (after[name]["card"] == "CPU") == (device == "cpu")
        assert after[name]["model"] == "target-autoround with drafter-zlab"
        assert after[name]["rows"]
    assert after["rounds"]["skipped"] == {"256": "The context holds 280 tokens."}
    assert after["matmul"].pop("later_attempt")["skipped"]
    assert all(after[name] == before[name] for name in before.keys() - chosen)
    assert str(CHECKOUT) not in output.read_text()
    assert "--quick" in script("pages.py", "--check", "--from", output).stderr


def test_a_wrong_output_fails_the_checks_and_loses_no_other_section(tmp_path, miniature):
    shutil.copytree(CHECKOUT / "benchmarks", tmp_path / "benchmarks")
    copy = shutil.copytree(miniature, tmp_path / "tests" / "miniature")
    expected = json.loads((copy / "expected.json").read_bytes())
    expected["cases"][0]["targets"]["target-autoround"]["token_ids"][-2] += 1
    (copy / "expected.json").write_text(json.dumps(expected))
    flags = ["--device", "cpu", "--quick", "--output", tmp_path / "out.json", "--sections", "checks", "streams"]
    assert script("measure.py", *flags, root=tmp_path).returncode == 1
    sections = json.loads((tmp_path / "out.json").read_bytes())
    assert "differs from expected.json" in sections["checks"]["failed"]["Miniature, plain"]
    assert (sections["streams"]["checks"], list(sections["streams"]["rows"])[:2]) == ("failed", ["1", "8"])


def test_the_sections_that_need_a_peer_import_names_that_exist():
    """Tests cannot run the benchmarks that need other engines, so at least check their imports from ampflash."""
    for path in (CHECKOUT / "benchmarks" / "sections").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ampflash"):
                names = [alias.name for alias in node.names]
                module = __import__(node.module, fromlist=names)
                assert all(hasattr(module, name) for name in names), f"{path.name}: {ast.unparse(node)}"


def test_the_pages_show_the_measurements(tmp_path):
    result = script("pages.py", "--check")
    assert result.returncode == 0, result.stderr

    sections = json.loads(MEASUREMENTS.read_bytes())
    sections["marlin"]["card"] = "another card"
    (tmp_path / "changed.json").write_text(json.dumps(sections))
    assert "headline.svg, matmul.md" in script("pages.py", "--check", "--from", tmp_path / "changed.json").stderr


def test_the_readme_quotes_the_projection():
    projection = (CHECKOUT / "docs" / "projection.md").read_text(encoding="utf-8")
    row = re.search(r"\| One card, stock power .*", projection)[0]
    _, prose, code, *_ = row.strip("| ").split(" | ")
    readme = " ".join((CHECKOUT / "README.md").read_text(encoding="utf-8").split())
    assert prose in readme
    assert code in readme
