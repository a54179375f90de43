"""The results that the doctor's checks report."""

from collections.abc import Generator
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar


class Status(Enum):
    OK = "ok"
    INFO = "--"  # a fact, or a check that does not apply
    WARNING = "warn"
    FAILED = "FAIL"
    PROGRESS = ""  # a progress message for stderr, left out of the report


@dataclass(frozen=True)
class Finding:
    status: Status
    subject: str
    text: str


Result = TypeVar("Result")
# A check yields its findings as they come, and returns whatever later checks need.
Check = Generator[Finding, None, Result]
