"""vLLM's flags that are accepted and have no effect here."""

import argparse
from collections.abc import Mapping
from typing import Any

from ampflash.errors import StartupError

# Accepted, so that a command written for vLLM runs unedited. Switches also come as --no-NAME.
_INERT_SWITCHES = (
    "async-scheduling",
    "disable-chunked-mm-input",
    "disable-hybrid-kv-cache-manager",
    "disable-log-requests",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-expert-parallel",
    "enable-log-requests",
    "enable-prompt-tokens-details",
    "skip-mm-profiling",
    "trust-remote-code",
)
_INERT_VALUES = (
    "attention-config",
    "block-size",
    "chat-template-content-format",
    "distributed-executor-backend",
    "long-prefill-token-threshold",
    "max-cudagraph-capture-size",
    "mm-encoder-tp-mode",
    "mm-processor-cache-gb",
    "performance-mode",
    "prefix-caching-hash-algo",
    "safetensors-load-strategy",
    "structured-outputs-config",
    "tokenizer-mode",
    "uvicorn-log-level",
)
_WHY_INERT = {
    "enable_auto_tool_choice": "always on",
    "enable_chunked_prefill": "always on",
    "structured_outputs_config": "always llguidance",
}
# vLLM flags that would be misleading to ignore, so any value but the default is an error. Each entry is (spellings,
# default, advice for the error message).
_NEUTRAL_ONLY = {
    "pipeline_parallel_size": (("--pipeline-parallel-size", "-pp"), 1, "Use --tensor-parallel-size instead."),
    "data_parallel_size": (("--data-parallel-size", "-dp"), 1, "Start one server for each card instead."),
    "cpu_offload_gb": (("--cpu-offload-gb",), 0, "Use an int4 checkpoint, or more cards."),
}


def add_inert_flags(parser: argparse.ArgumentParser) -> None:
    for name in _INERT_SWITCHES:
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for name in _INERT_VALUES:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    parser.add_argument("--compilation-config", "-cc", help=argparse.SUPPRESS)
    parser.add_argument("--optimization-level", "-O", help=argparse.SUPPRESS)
    for spellings, _, _ in _NEUTRAL_ONLY.values():
        parser.add_argument(*spellings, type=float, help=argparse.SUPPRESS)


def take_inert_flags(given: dict[str, Any]) -> str:
    """Removes the ignored flags from `given`, and returns their names for the log."""
    for name, (spellings, neutral, way_out) in _NEUTRAL_ONLY.items():
        if (value := given.pop(name, neutral)) != neutral:
            raise StartupError(f"{spellings[0]} {value:g} is not supported. {way_out}")
    names = [name.replace("-", "_") for name in (*_INERT_SWITCHES, *_INERT_VALUES)]
    inert = {name: given.pop(name) for name in (*names, "compilation_config", "optimization_level") if name in given}
    return _describe(inert)


def _describe(inert: Mapping[str, object]) -> str:
    return ", ".join(
        f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        + (f" ({_WHY_INERT[name]})" if name in _WHY_INERT else "")
        for name, value in inert.items()
    )
