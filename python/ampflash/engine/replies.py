"""A blocking iterator over one request's engine events, for benchmarks and checks."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ampflash.engine.runner import Runner
from ampflash.errors import Error
from ampflash.specs import Request

if TYPE_CHECKING:
    from ampflash._native import Event, Token


class _Inbox(SimpleQueue["Event | Error"]):
    def on_event(self, event: Event) -> bool:
        self.put(event)
        return True

    def on_failure(self, error: Error) -> None:
        self.put(error)


def events_of(runner: Runner, request: Request) -> Generator[Event, None, None]:
    """Submits a request, and yields one event for each engine step. Closing the generator cancels the request.

    Raises if the request fails, for example because fp16 overflowed.
    """
    inbox = _Inbox()
    request_id = runner.submit(request, inbox)
    try:
        while not isinstance(event := inbox.get(), Error):
            if event.finish == "error":
                raise Error(f"A request failed: {event.error}.")
            yield event
            if event.finish:
                return
        raise event
    finally:
        runner.cancel(request_id)


def tokens_in(events: Iterable[Event]) -> list[Token]:
    return [token for event in events for token in event.tokens]


def tokens_per_round(replies: Iterable[Sequence[Event]]) -> float:
    rounds = [event for events in replies for event in events[1:]]
    return len(tokens_in(rounds)) / len(rounds) if rounds else 1.0
