"""What a model's generation_config.json says about requests that leave a field out."""

from typing import Annotated

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveInt

from ampflash.checkpoints.folder import ModelFolder
from ampflash.schema import Json, Schema, parse

RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]


class GenerationDefaults(Schema):
    temperature: NonNegativeFloat = 1.0
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    max_new_tokens: PositiveInt | None = None
    repetition_penalty: RepetitionPenalty = 1.0


class GenerationOverrides(GenerationDefaults):
    """Typed by the user, so a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid")


class _EndOfText(Schema):
    eos_token_id: list[int] | int = []


def read_stop_tokens(folder: ModelFolder, config: Json) -> set[int]:
    """The most specific file wins: Gemma's text config names 1 of its 3 stop tokens, its top level 2."""
    for file, settings in (
        ("generation_config.json", folder.optional_json("generation_config.json")),
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
    ):
        ids = parse(_EndOfText, settings, folder.describe(file)).eos_token_id
        if ids != []:
            return {ids} if isinstance(ids, int) else set(ids)
    return set()
