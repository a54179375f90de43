"""Dependencies point one way: each part of the Python package and of src/ uses only those listed before it."""

import ast
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PACKAGE = CHECKOUT / "python" / "ampflash"
SOURCES = CHECKOUT / "src"

PYTHON_LAYERS = (
    *("_native", "version", "errors", "schema", "key_scope", "cancellation"),
    *("attention", "vllm_plugin", "options", "specs"),
    *("checkpoints", "chat", "images", "startup", "engine", "timing", "generation", "llm", "api"),
    *("terminal", "doctor", "cli", "quickstart"),
)
CPP_LAYERS = (
    *("core", "kernels", "backend", "weights", "cache", "models", "drafters"),
    *("scheduler", "runtime", "autotune", "engine", "grammar", "bindings"),
)


def python_layer(name):
    return name.partition(".")[0]


def python_uses():
    for file in PACKAGE.rglob("*.py"):
        if file.parent == PACKAGE and file.name.startswith("__"):  # __init__.py and __main__.py may use anything
            continue
        user = python_layer(".".join(file.relative_to(PACKAGE).with_suffix("").parts))
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (re.fullmatch(r"ampflash\.(.+)", start + alias.name) for alias in node.names)
                yield from ((file, user, python_layer(name[1])) for name in names if name)


def cpp_uses():
    for file in SOURCES.glob("*/**/*.*"):
        for used in re.findall(r'^#include "(\w+)/', file.read_text(), re.MULTILINE):
            yield file, file.relative_to(SOURCES).parts[0], used


@pytest.mark.parametrize(
    ("layers", "find_uses"), [(PYTHON_LAYERS, python_uses), (CPP_LAYERS, cpp_uses)], ids=["python", "cpp"]
)
def test_a_part_uses_only_those_below_it(layers, find_uses):
    uses = list(find_uses())
    assert uses
    assert {part for _, *parts in uses for part in parts} <= set(layers), "every part needs its place in the order"
    upward = {
        f"{file.relative_to(CHECKOUT)} uses {used}"
        for file, user, used in uses
        if layers.index(used) > layers.index(user)
    }
    assert not upward


def test_models_drafters_and_the_cache_name_no_device():
    files = [file for folder in ("models", "drafters", "cache") for file in (SOURCES / folder).rglob("*.*")]
    assert not [file for file in files if re.search(r"^#include .*(cuda|cpu)", file.read_text(), re.MULTILINE)]


def test_the_scheduler_knows_no_weights_or_layers():
    reached = set()
    pending = [file.relative_to(SOURCES).as_posix() for file in (SOURCES / "scheduler").iterdir()]
    while pending:
        included = set(re.findall(r'^#include "(.+)"', (SOURCES / pending.pop()).read_text(), re.MULTILINE))
        pending += included - reached
        reached |= included
    assert {name for name in reached if name.startswith(("weights/", "models/"))} == {"models/image.h"}
