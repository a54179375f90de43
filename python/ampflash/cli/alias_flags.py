"""vLLM's flags that are other ways to set an option of ours, or an environment variable."""

import argparse
import os
from typing import Any

from ampflash.cli import values
from ampflash.cli.process import LOG_LEVELS, set_log_level

_SYNONYMS = {
    "--device-ids": ("devices", values.ordinals),
    "--device-memory-utilization": ("gpu_memory_utilization", float),
    "--kv-cache-memory": ("kv_cache_memory_bytes", values.size),  # an abbreviation that vLLM's log suggests
    "--kv-offloading-size": ("swap_space", float),
}
_SPECULATIVE_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


def add_alias_flags(parser: argparse.ArgumentParser) -> None:
    for flag, (option, parse) in _SYNONYMS.items():
        parser.add_argument(flag, dest=option, type=parse, help=argparse.SUPPRESS)
    for name in _SPECULATIVE_KEYS:
        parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS)
    parser.add_argument("--max-num-active-seqs", type=values.count, help=argparse.SUPPRESS)
    # A bare --hf-token means the token that is already stored, so it sets nothing.
    parser.add_argument("--hf-token", nargs="?", const="", help=argparse.SUPPRESS)
    parser.add_argument("--log-level", type=str.upper, choices=LOG_LEVELS, help=argparse.SUPPRESS)


def apply_alias_flags(given: dict[str, Any]) -> None:
    """Replaces the aliases in `given` by the options that they stand for."""
    if keys := {key: given.pop(name) for name, key in _SPECULATIVE_KEYS.items() if name in given}:
        given["speculative_config"] = given.get("speculative_config", {}) | keys
    if "max_num_active_seqs" in given:
        given["max_num_seqs"] = given.pop("max_num_active_seqs")
    if "tokenizer" not in given and given.get("tokenizer_revision") == given.get("revision"):
        given.pop("tokenizer_revision", None)  # --revision covers the model's own tokenizer
    if token := given.pop("hf_token", ""):
        os.environ["HF_TOKEN"] = token
    if "log_level" in given:
        set_log_level(given.pop("log_level"))
