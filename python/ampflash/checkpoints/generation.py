"""Reads a model's generation config: the default sampling parameters, and the tokens that end a reply."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveInt

from ampflash.checkpoints.files import read_json, user_path
from ampflash.checkpoints.source import ModelSource, Section
from ampflash.errors import StartupError
from ampflash.schema import Json, Many, Schema, parse
from ampflash.specs.engine import DirectSampling

RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]

_OVERRIDE_FLAG = "--override-generation-config"
# The ids of <image|> and <audio|>, by `model_type`. Gemma-4-12B writes these tokens into its text unless they are
# suppressed. Its own generation config suppresses them, but a quantized copy's may not.
_STRAY_TOKENS = {"gemma4_unified": [258882, 258883], "gemma4_unified_text": [258882, 258883]}


class _Suppressed(Schema):
    suppress_tokens: Many[int] = Field(default=[], max_length=2**12)  # never sampled, unless a logit_bias names them


class GenerationDefaults(_Suppressed, DirectSampling):  # type: ignore[misc]  # mypy does not see that it is frozen
    temperature: NonNegativeFloat = 1.0
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    max_new_tokens: PositiveInt | None = None
    repetition_penalty: RepetitionPenalty = 1.0


class _EndOfText(Schema):
    eos_token_id: list[int] | int = []

    @property
    def ids(self) -> set[int]:
        return {self.eos_token_id} if isinstance(self.eos_token_id, int) else set(self.eos_token_id)


class _Overrides(GenerationDefaults, _EndOfText):  # type: ignore[misc]  # as above
    """The value of --override-generation-config. Unknown keys are errors; the keys below are accepted and ignored."""

    model_config = ConfigDict(extra="forbid")

    do_sample: Literal[True] = True
    bos_token_id: int = 0
    pad_token_id: int = 0
    transformers_version: str = ""


def read_defaults(source: ModelSource, choice: str, overrides: Mapping[str, Any]) -> GenerationDefaults:
    """Reads the default sampling parameters. `choice` is the value of --generation-config."""
    stored = GenerationDefaults() if choice == "vllm" else parse(GenerationDefaults, *_chosen_config(source, choice))
    # If the chosen config sets no suppress_tokens, use the model's own list. Without it, those tokens would be sampled.
    if "suppress_tokens" not in stored.model_fields_set:
        own = parse(_Suppressed, *source.generation_config()).suppress_tokens
        stray = _STRAY_TOKENS.get(str(source.config().get("model_type")), [])
        stored = stored.model_copy(update={"suppress_tokens": own or stray})
    typed = parse(_Overrides, dict(overrides), _OVERRIDE_FLAG)
    return stored.model_copy(update=typed.model_dump(include=set(GenerationDefaults.model_fields), exclude_unset=True))


def read_stop_tokens(
    source: ModelSource, config: Json, choice: str, overrides: Mapping[str, Any], vocab_size: int
) -> set[int]:
    """Returns `eos_token_id` from the first of these that sets it: overrides, generation config, config, text config.

    The order matters: Gemma's generation config lists all three stop tokens, but its config lists only two, and its
    text config one.
    """
    if typed := parse(_Overrides, dict(overrides), _OVERRIDE_FLAG).ids:
        if strays := sorted(token for token in typed if not 0 <= token < vocab_size):
            raise StartupError(
                f"{_OVERRIDE_FLAG}: `eos_token_id` has {strays[0]}, but {source.name} has tokens 0 to {vocab_size - 1}."
            )
        return typed
    for settings, origin in (
        _chosen_config(source, choice),
        source.generation_config(),
        (config, source.config_origin),
        (config.get("text_config") or {}, source.config_origin),
    ):
        if ids := parse(_EndOfText, settings, origin).ids:
            return ids
    return set()


def _chosen_config(source: ModelSource, choice: str) -> Section:
    if choice in ("auto", "vllm"):
        return source.generation_config()
    path = user_path(choice) / "generation_config.json"
    return Section(read_json(path), str(path))
