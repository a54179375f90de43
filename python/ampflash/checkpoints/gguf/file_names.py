"""Tells from their names what GGUF files hold: parts of a model, its quantizations, a vision tower or a drafter."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ampflash.errors import StartupError

_PART = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_QUANTIZATION = re.compile(
    r"(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|B?F16|F32|[MN][XV]FP4(?:_MOE)?)(?=[-.])"
)
_DEFAULT_QUANTIZATION = "Q4_K_M"  # as in llama.cpp
_DRAFTER_PREFIXES = ("dflash-", "dspark-", "eagle3-")


def is_part(file: str) -> bool:
    return _PART.fullmatch(file) is not None


def part_name(file: str, number: int, count: int) -> str | None:
    """The name of part `number`, counted from 1. None if `file` is not named as one of `count` parts."""
    part = _PART.fullmatch(file)
    return f"{part['stem']}-{number:05}-of-{count:05}.gguf" if part and int(part["count"]) == count else None


def first_part(file: str) -> str:
    part = _PART.fullmatch(file)
    return f"{part['stem']}-00001-of-{part['count']}.gguf" if part else file


def choose_model(source: str, files: Iterable[str], wanted: str | None) -> str:
    """Chooses a model's file. `wanted` is a quantization such as Q4_K_M, a file's name, or None for the default."""
    firsts = sorted({first_part(file) for file in files})
    if named := [file for file in firsts if first_part(wanted or "") in (file, _base(file))]:
        return named[0]
    models = [file for file in firsts if not re.search("mmproj|imatrix", _base(file).lower())]
    models = [file for file in models if not (_is_mtp(file) or _base(file).startswith(_DRAFTER_PREFIXES))] or models
    if not models:
        raise StartupError(f"{source} has no GGUF model. Check the name, or leave out the part after the colon.")
    tag = rf"(?i)(?<![a-z0-9]){re.escape(wanted or _DEFAULT_QUANTIZATION)}[-.]"
    matches = models if wanted is None and len(models) == 1 else [f for f in models if re.search(tag, _base(f))]
    # "Q4_K_M" also matches Unsloth's "UD-Q4_K_M". Choose a UD- file only if no other matches.
    matches = [file for file in matches if "UD-" not in _base(file)] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise StartupError(f"{source} has several such files: {', '.join(matches)}. Name one, as in {source}:FILE.")
    choices = sorted({found[-1] if (found := _QUANTIZATION.findall(_base(file))) else file for file in models})
    raise StartupError(
        f"{source} has no {wanted or _DEFAULT_QUANTIZATION} file, only {', '.join(choices)}. Name one, as in "
        f"{source}:{choices[0]}."
    )


def projectors(files: Iterable[str], model: str, *, may_be_foreign: bool) -> list[str]:
    """The mmproj (vision tower) files that may go with `model`. The closest name is first; 16-bit files win ties.

    Another model's tower of the same width would load, and give nonsense. So if `may_be_foreign` says that `files` may
    belong to other models, a file is left out if its name has words that the model's name lacks.
    """
    found = [file for file in files if "mmproj" in _base(file).lower()]
    found = [file for file in found if not (may_be_foreign and _unlikeness(file, model)[0])]
    return sorted(found, key=lambda file: (_unlikeness(file, model), not re.search(r"(?i)f16", _base(file)), file))


def mtp_files(files: Iterable[str], model: str) -> list[str]:
    """The files that may hold an MTP drafter for `model`, the likeliest first."""
    found = {first_part(file) for file in files if _is_mtp(file)}
    return sorted(found, key=lambda file: (_unlikeness(file, model), "Q8_0" not in file.upper(), file))


def _is_mtp(file: str) -> bool:
    """Whether the file holds only an MTP drafter. Whole models may have "MTP" in their names too, but not first."""
    return file.lower().startswith("mtp/") or _base(file).startswith("mtp-")


def _base(file: str) -> str:
    return PurePosixPath(file).name


def _unlikeness(companion: str, model: str) -> tuple[int, int]:
    """A sort key for file names: first the fewest words that `model` lacks, then the most words shared with it."""
    own, models = (set(re.split(r"[-._ ]+", _QUANTIZATION.sub("", _base(file)).lower())) for file in (companion, model))
    return len(own - models - {"mmproj", "mtp", "model", ""}), -len(own & models)
