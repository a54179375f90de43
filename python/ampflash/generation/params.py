"""How a reply is sampled and where it ends, under vLLM's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    AliasPath,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from ampflash.checkpoints.generation import RepetitionPenalty
from ampflash.generation.structure import OutputFormat, Structure
from ampflash.schema import Many, Schema, parse_request
from ampflash.specs.engine import DirectSampling

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASED_TOKENS = 1024
MAX_SALT_LENGTH = 1024
STRONGEST_BIAS = 100.0
DIRECT_FIELDS = tuple(field.name for field in fields(DirectSampling))
# The fields of Sampling that /v1/messages and /v1/responses accept under the same names.
AGENT_SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *(*DIRECT_FIELDS, "repetition_penalty", "logit_bias"),
    *("structured_outputs", "response_format", "thinking_token_budget"),
    *("truncate_prompt_tokens", "cache_salt", "speculative.n_max"),
)

# -1 is llama.cpp's and LM Studio's way to ask for no limit.
_MINUS_ONE_IS_NONE = BeforeValidator(lambda limit: None if limit == -1 else limit)
MaxTokens = Annotated[PositiveInt | None, _MINUS_ONE_IS_NONE]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample a reply. Invalid values raise RequestError.

    A sampling setting left at None, such as `temperature`, takes its value from the model's generation_config.json.
    """

    max_tokens: int | None = None  # None: up to the end of the context
    min_tokens: int = 0
    temperature: float | None = None  # 0: greedy
    top_k: int | None = None  # 0 or -1: off
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    allowed_token_ids: Sequence[int] | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report at each position of the reply
    prompt_logprobs: int | None = None  # like `logprobs`, for the prompt; if set, `max_tokens` may be 0
    skip_special_tokens: bool = True
    presence_penalty: float | None = None  # this and `frequency_penalty` count the reply's tokens only
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    structured_outputs: Mapping[str, Any] | None = None  # with one of the keys json, json_object, regex and choice
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None  # N keeps only the prompt's last N tokens; -1 keeps as many as fit
    cache_salt: str | None = None  # only requests with the same salt share cached prompts

    def __post_init__(self) -> None:
        checked(self)


class Sampling(Schema, DirectSampling):  # type: ignore[misc]  # mypy does not see that Schema is frozen
    """The validated form of SamplingParams, and of the sampling fields of every HTTP API."""

    max_tokens: MaxTokens = None
    min_tokens: NonNegativeInt = 0
    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    n: int = Field(default=1, ge=1, le=MAX_N)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        default=[], max_length=MAX_STOP_STRINGS
    )
    stop_token_ids: Many[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    allowed_token_ids: Many[int] | None = Field(default=None, min_length=1)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    skip_special_tokens: bool = True
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: dict[int, float] = {}
    structured_outputs: Structure | None = None
    response_format: OutputFormat = OutputFormat()
    thinking_token_budget: int | None = Field(default=None, ge=-1)
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    cache_salt: str = Field(default="", max_length=MAX_SALT_LENGTH)
    max_drafts: NonNegativeInt | None = Field(  # the most draft tokens in a round, under llama.cpp's name
        default=None, validation_alias=AliasChoices("speculative.n_max", AliasPath("speculative", "n_max"))
    )

    @property
    def structure(self) -> Structure | None:
        return self.structured_outputs or self.response_format.structure()

    @model_validator(mode="after")
    def _one_structure(self) -> "Sampling":
        if self.structured_outputs and self.response_format.structure():
            raise ValueError("Give `structured_outputs` or `response_format`, not both")
        return self

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _empty_is_absent(cls, structure: object) -> object:
        return structure or None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few(cls, biases: object) -> object:
        # Check the size before pydantic validates the entries, so that a huge map is rejected quickly.
        if isinstance(biases, Mapping) and len(biases) > MAX_BIASED_TOKENS:
            raise ValueError(f"at most {MAX_BIASED_TOKENS} tokens can be biased")
        return biases or {}

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


class SamplingWithOptionalReply(Sampling):  # type: ignore[misc]  # mypy does not see that Sampling is frozen
    """Also accepts a `max_tokens` of 0. This is for requests that ask for their prompt's logprobs or echo."""

    max_tokens: Annotated[NonNegativeInt | None, _MINUS_ONE_IS_NONE] = None


def checked(params: SamplingParams) -> Sampling:
    return parse_request(Sampling if params.prompt_logprobs is None else SamplingWithOptionalReply, vars(params))
