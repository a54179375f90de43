"""ampflash's exceptions. Each message says what is wrong and what to do, so no traceback is needed."""


class Error(Exception):
    """The base of every error that ampflash raises on purpose."""


class StartupError(Error):
    """The options, the files or the machine do not allow the engine to start."""


class EngineError(Error):
    """The engine has failed or was closed, and serves no more requests."""


class SleepError(Error):
    """The engine is asleep, or could not fall asleep or wake up. It has not failed, so a later try may succeed."""


class RequestError(Error, ValueError):
    """One request cannot be served. Others are not affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflowError(RequestError):
    """The prompt plus the requested reply exceeds the context length.

    The message copies vLLM's wording, because coding agents look for that wording and then shorten their prompt.
    """

    PARAM = "input_tokens"  # clients recognise this error by this value of `param` in the HTTP error body

    def __init__(self, limit: int, prompt_tokens: int, output_tokens: int, *, counted: bool = True) -> None:
        bound = "" if counted else "at least "
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, you requested {output_tokens} output "
            f"tokens and your prompt contains {bound}{prompt_tokens} input tokens, for a total of "
            f"{bound}{prompt_tokens + output_tokens} tokens. Shorten the prompt or ask for fewer output tokens.",
            self.PARAM,
        )
        self.limit = limit
        self.counted = counted  # if false, tokenizing stopped early and `prompt_tokens` is a lower bound
        self.prompt_tokens = prompt_tokens
