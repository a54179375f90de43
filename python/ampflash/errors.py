"""Errors whose message is the whole story: what is wrong, and the way out."""

from pydantic import ValidationError


class Error(Exception):
    """The base of every error that ampflash raises on purpose."""


class StartupError(Error):
    """The options, the files or the machine do not allow the engine to start."""


class EngineError(Error):
    """The engine has failed or was closed, and serves no more requests."""


class RequestError(Error, ValueError):
    """One request cannot be served. Others are not affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field at fault and a sentence about it. Of a union's branches, the one that got furthest speaks."""
    problems = error.errors(include_url=False)
    siblings = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(siblings, key=lambda problem: len(problem["loc"]))
    # Pydantic names a union's branch in the path, as in "content.list[Part].0".
    field = ".".join(str(step) for step in problem["loc"] if "[" not in str(step) and step not in _BRANCH_NAMES)
    if problem["type"] == "missing":
        return field, f"`{field}` is missing"
    if problem["type"] == "extra_forbidden":
        return field, f"`{field}` is not a known field"
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] != "value_error":
        reason += f", got {problem['input']!r:.80}"
    return field, f"`{field}`: {reason}" if field else reason


_BRANCH_NAMES = ("str", "int", "float", "bool", "constrained-str", "constrained-int")
