"""Turns the fields of EngineOptions into flags, for the commands that load or plan a model."""

import argparse
import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import Any

from ampflash.cli import values
from ampflash.cli.alias_flags import add_alias_flags, apply_alias_flags
from ampflash.cli.inert_flags import add_inert_flags, take_inert_flags
from ampflash.cli.parser import Parser
from ampflash.options import HELP_SECTIONS, EngineOptions, Flag, choices_of

logger = logging.getLogger(__name__)

_COMMON = (
    "model_argument",
    "speculative_config",
    "config",
    "tensor_parallel_size",
    "devices",
    "max_model_len",
    "gpu_memory_utilization",
    "kv_cache_dtype",
)


def add_engine_flags(parser: Parser, common: Collection[str] = _COMMON) -> None:
    """Adds a flag for each engine option. The short help shows only the flags in `common`."""
    with parser.in_brief_only(common):
        sections = {title: parser.add_argument_group(title) for title in HELP_SECTIONS}
        sections["model"].add_argument(
            "model_argument", nargs="?", metavar="MODEL", help="a folder, a GGUF file or a hub name"
        )
        for title, groups in HELP_SECTIONS.items():
            for option in (option for group in groups for option in dataclasses.fields(group)):
                _add_flag(sections[title], option)
        sections["model"].add_argument("--config", metavar="FILE", help="a YAML file of flags")
    add_alias_flags(parser)
    add_inert_flags(parser)


def _add_flag(section: argparse._ArgumentGroup, option: dataclasses.Field[Any]) -> None:
    flag: Flag = option.metadata["flag"]
    by_type: dict[object, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": int},
        int | None: {"type": int},
        float: {"type": float},
        Sequence[str]: {"nargs": "+"},
    }
    settings = {"type": getattr(values, flag.parse)} if flag.parse else by_type.get(option.type, {})
    settings |= {"choices": choices_of(option.type), "metavar": flag.metavar}
    section.add_argument(
        *filter(None, (f"--{option.name.replace('_', '-')}", flag.short)),
        help=flag.help % {"default": option.default} if flag.help else argparse.SUPPRESS,
        **{name: value for name, value in settings.items() if value},
    )


def take_engine_options(given: dict[str, Any]) -> EngineOptions:
    """Builds the options, and removes the engine's flags and the ignored vLLM flags from `given`."""
    apply_alias_flags(given)
    inert = take_inert_flags(given)
    fields = {field.name: given.pop(field.name) for field in dataclasses.fields(EngineOptions) if field.name in given}
    options = EngineOptions(**fields)
    if inert:
        logger.info("These flags are accepted and have no effect here: %s.", inert)
    return options
