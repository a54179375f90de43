"""Reads a model's files as start-up does, without starting an engine."""

import json

from ampflash.options import EngineOptions
from ampflash.startup.prepare import prepare
from harness import TARGET


def prepared(model=TARGET, *, device="cpu", **options):
    return prepare(EngineOptions(model=str(model), device=device, **options))


def from_config(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return prepared(folder, load_format="dummy", **options).spec.target
