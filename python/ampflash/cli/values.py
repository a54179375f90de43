"""Parsers for the values of flags."""

import json
import logging
import os
import re
from argparse import ArgumentTypeError
from decimal import Decimal
from typing import Any

logger = logging.getLogger(__name__)

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
# Maps each of vLLM's KV cache types that ampflash lacks to one of ours with at least as many bits.
_CACHE_TYPES = {
    "float16": "bfloat16",
    "fp8_e5m2": "fp8",
    "fp8_per_token_head": "fp8",
    "turboquant_k8v4": "int8_per_token_head",
    **dict.fromkeys(("turboquant_4bit_nc", "turboquant_k3v4_nc", "turboquant_3bit_nc"), "int4_per_token_head"),
    **dict.fromkeys(("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"), "int4_per_token_head"),
    **dict.fromkeys(("ultraquant_4bit", "nvfp4", "nvfp4_4over6"), "int4_per_token_head"),
    # These two keep sliding-window layers in 8 bits, as our int4 cache does.
    **dict.fromkeys(("nvfp4_swa_fp8", "nvfp4_4over6_swa_fp8"), "int4_per_token_head"),
}
_SAFETENSORS_READERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")


def message(word: str) -> str:
    """Replaces an argument's invalid UTF-8 bytes with U+FFFD, as `ampflash chat` does for piped input."""
    return os.fsencode(word).decode(errors="replace")


def count(text: str) -> int:
    """Parses a count with an optional suffix. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"(-?\d[\d_]*(?:\.\d+)?)([kmgtKMGT]?)", text.strip())
    if match:
        value = Decimal(match[1]) * (1024 if match[2].isupper() else 1000) ** _POWERS[match[2].lower()]
        if value == int(value):
            return int(value)
    raise ArgumentTypeError(f"{text!r} is not a whole number such as 32768, 32K (32,768) or 32k (32,000)")


def context_length(text: str) -> int | None:
    return None if text.strip().lower() in ("auto", "-1") else count(text)


def size(text: str) -> int:
    """Parses a size to bytes. GiB and G are powers of 1,024; GB and, as in vLLM, lower-case g are powers of 1,000."""
    match = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?) ?([kmgt]?)(ib|b|i|)", text.strip(), re.IGNORECASE)
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not a size such as 22.5GiB, 24GB or 8000000000")
    number, prefix, suffix = match.groups()
    binary = suffix.lower().startswith("i") or (prefix.isupper() and not suffix)
    value = int(Decimal(number) * (1024 if binary else 1000) ** _POWERS[prefix.lower()])
    if not prefix and value < 1024:
        raise ArgumentTypeError(f"{text} would be bytes; add a unit, as in {number}GiB")
    return value


def cache_type(name: str) -> str:
    if name in _CACHE_TYPES:
        logger.warning("ampflash has no KV cache type %s, and uses %s, with no fewer bits.", name, _CACHE_TYPES[name])
    return _CACHE_TYPES.get(name, name)


def load_format(name: str) -> str:
    return "safetensors" if name in _SAFETENSORS_READERS else name


def ordinals(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of card numbers such as 0,1") from None


def json_object(text: str) -> dict[str, Any]:
    value = _json(text)
    if not isinstance(value, dict):
        raise ArgumentTypeError(f'{text} is not a JSON object such as \'{{"key": "value"}}\'')
    return value


def media_limits(text: str) -> dict[str, Any]:
    """Parses a JSON object, or vLLM's older spelling `image=4,video=0`."""
    if re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", text):
        return {kind: int(limit) for kind, limit in re.findall(r"(\w+)=(\d+)", text)}
    return json_object(text)


def json_strings(text: str) -> list[str]:
    value = _json(text)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ArgumentTypeError(f'{text} is not a JSON list such as \'["a", "b"]\'')
    return value


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(
            f"{text:.200} is not valid JSON ({error}). Put keys and strings in double quotes, and the whole in "
            "single quotes"
        ) from None
