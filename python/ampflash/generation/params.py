"""How a reply is sampled and where it ends, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from ampflash.schema import Many, Schema, parse_request

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A sampler left at None comes from the model's generation_config.json. Bad values raise RequestError."""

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
    logprobs: int | None = None  # alternatives reported beside each token
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        checked(self)


class Sampling(Schema):
    """SamplingParams as the front uses them: checked, whichever dialect they came in."""

    max_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = 0
    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        default=[], max_length=MAX_STOP_STRINGS
    )
    stop_token_ids: Many[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    allowed_token_ids: Many[int] | None = Field(default=None, min_length=1)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    skip_special_tokens: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


def checked(params: SamplingParams) -> Sampling:
    return parse_request(Sampling, asdict(params))
