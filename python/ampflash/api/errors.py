"""Error responses: the HTTP status, and the body in OpenAI's and Anthropic's formats."""

from __future__ import annotations

from starlette.responses import JSONResponse

from ampflash.errors import ContextOverflowError, EngineError, Error, RequestError, SleepError
from ampflash.schema import Json

# For each HTTP status, the error's `type` in vLLM's API and in Anthropic's.
_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    401: ("AuthenticationError", "authentication_error"),
    403: ("PermissionDeniedError", "permission_error"),
    404: ("NotFoundError", "not_found_error"),
    413: ("BadRequestError", "request_too_large"),
    429: ("RateLimitError", "rate_limit_error"),
    500: ("InternalServerError", "api_error"),
    503: ("ServiceUnavailableError", "api_error"),
}


class StreamedRefusal(Error):
    """An error for a client that recognises it only inside an event stream, and not as an HTTP 400.

    `events` is sent as the whole stream, with status 200.
    """

    def __init__(self, message: str, events: str) -> None:
        super().__init__(message)
        self.events = events


class Refusal(Error):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.anthropic_message = message

    @staticmethod
    def of(error: Error) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, StreamedRefusal):
            return Refusal(400, str(error))
        if not isinstance(error, RequestError):
            return Refusal(503 if isinstance(error, EngineError | SleepError) else 500, str(error))
        refusal = Refusal(400, str(error), error.param)
        # Anthropic's clients recognise a context overflow by the exact wording below, and parse the numbers in it.
        if isinstance(error, ContextOverflowError):
            refusal.anthropic_message = f"prompt is too long: {error.prompt_tokens} tokens > {error.limit - 1} maximum"
            refusal.anthropic_message += "" if error.counted else " (the rest was not counted)"
        return refusal

    def openai_body(self) -> Json:
        kind, _ = _TYPES.get(self.status, _TYPES[400])
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}

    def anthropic_body(self) -> Json:
        _, kind = _TYPES.get(self.status, _TYPES[400])
        return {"type": "error", "error": {"type": kind, "message": self.anthropic_message}}

    def response(self, path: str) -> JSONResponse:
        body = self.anthropic_body() if "/v1/messages" in path else self.openai_body()
        # Close the connection, so that a client that waits to retry does not hold a file descriptor.
        headers = {"Retry-After": "5", "Connection": "close"} if self.status in (429, 503) else None
        return JSONResponse(body, self.status, headers)
