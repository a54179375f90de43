"""Builds HTTP response bodies, streamed or whole.

Logprobs are encoded to JSON as they arrive, since they take far less memory as JSON than as Python objects.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange
from ampflash.api.openai import OpenAIExchange
from ampflash.api.spool import Buffer, Spool
from ampflash.generation.logprobs import PromptLogprobs
from ampflash.generation.outputs import Delta, Logprob
from ampflash.generation.steps import Progress
from ampflash.schema import Json

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), check_circular=False).encode


class StreamBody:
    """The server-sent events that the client has yet to read."""

    def __init__(self, exchange: Exchange, spool: Spool) -> None:
        self._exchange = exchange
        self._unread = Buffer(spool)
        self._opened = False

    def add(self, deltas: list[Delta]) -> None:
        exchange = self._exchange
        events = self._opening() + "".join([exchange.delta_events(exchange.count(delta)) for delta in deltas])
        self._unread.write(events.encode())

    def add_prompt(self, part: PromptLogprobs) -> None:
        self._exchange.hold_for_first_event(part)

    def add_progress(self, progress: Progress) -> None:
        self._unread.write(self._exchange.progress_events(progress).encode())

    def read(self) -> bytes:
        """Removes and returns the oldest unread events, never part of an event. Returns b"" if there are none."""
        return self._unread.read()

    def ending(self, refusal: Refusal | None) -> bytes:
        exchange = self._exchange
        return (self._opening() + (exchange.failure_events(refusal) if refusal else exchange.closing_events())).encode()

    def _opening(self) -> str:
        """Returns the stream's opening events on the first call, and "" afterwards.

        They are not sent before the first token, because benchmarks take the first event's arrival as the time to first
        token.
        """
        opened, self._opened = self._opened, True
        return "" if opened else self._exchange.opening_events()


class WholeBody:
    """An unstreamed response: one JSON object, made from all the deltas at the end."""

    def __init__(self, exchange: Exchange, spool: Spool) -> None:
        self._exchange = exchange
        self._spool = spool
        self._replies: list[list[Delta]] = [[] for _ in range(exchange.replies)]

    def add(self, deltas: list[Delta]) -> None:
        self._replies[deltas[0].index] += map(self._exchange.count, deltas)

    def add_prompt(self, part: PromptLogprobs) -> None:
        """Does nothing here, since only OpenAI's chat and completions APIs report prompt logprobs."""

    def assemble(self) -> Buffer:
        body = Buffer(self._spool)
        body.write(_encode(self._exchange.whole(self._replies)).encode())
        return body


class ChoicesBody(WholeBody):
    """An unstreamed OpenAI response, which may have many choices.

    To save memory, logprobs are encoded as they arrive, and each choice as soon as it ends.
    """

    _exchange: OpenAIExchange

    def __init__(self, exchange: OpenAIExchange, spool: Spool) -> None:
        super().__init__(exchange, spool)
        self._choices = [Buffer(spool) for _ in self._replies]
        # A choice's `logprobs` object consists of named lists. `_logprobs[reply index][list name]` holds that list's
        # items so far, as comma-separated JSON.
        self._logprobs: dict[int, dict[str, Buffer]] = defaultdict(dict)
        # By reply index: the items so far of the `prompt_logprobs` list, as comma-separated JSON.
        self._prompt_logprobs: dict[int, Buffer] = defaultdict(partial(Buffer, spool))

    def add(self, deltas: list[Delta]) -> None:
        index = deltas[0].index
        self._extend_lists(index, self._exchange.logprob_lists(deltas))
        super().add([replace(delta, logprobs=None) for delta in deltas] if self._logprobs[index] else deltas)
        if deltas[-1].finish_reason:
            self._end_choice(index)

    def add_prompt(self, part: PromptLogprobs) -> None:
        self._extend_lists(part.index, self._exchange.echoed_logprob_lists(part))
        listed = self._exchange.listed_prompt_rows(part)
        rows = [{token: _fields(entry) for token, entry in row.items()} if row else None for row in listed]
        _append_items(self._prompt_logprobs[part.index], rows, is_first=not part.first)

    def assemble(self) -> Buffer:
        body = Buffer(self._spool)
        writers = self._prompt_writer(body, 0)
        writers["choices"] = partial(_write_list, body, self._choices)
        _write_object(body, self._exchange.whole([]), writers)
        return body

    def _extend_lists(self, index: int, lists: Json) -> None:
        columns = self._logprobs[index]
        for name, items in lists.items():
            is_first = name not in columns
            _append_items(columns.setdefault(name, Buffer(self._spool)), items, is_first)

    def _prompt_writer(self, out: Buffer, index: int) -> dict[str, Callable[[], None]]:
        """Maps "prompt_logprobs" to a function that writes that list of reply `index` to `out`. {} if it has none."""
        items = self._prompt_logprobs.get(index)
        return {} if items is None else {"prompt_logprobs": partial(_write_list, out, [items])}

    def _end_choice(self, index: int) -> None:
        out, columns = self._choices[index], self._logprobs.pop(index)
        lists = {name: partial(_write_list, out, [items]) for name, items in columns.items()}
        logprobs = {"logprobs": partial(_write_object, out, columns, lists)} if columns else {}
        choice = self._exchange.choice_without_logprobs(self._replies[index])
        _write_object(out, choice, {**logprobs, **self._prompt_writer(out, index)})
        self._replies[index].clear()


def whole_body(exchange: Exchange, spool: Spool) -> WholeBody:
    return ChoicesBody(exchange, spool) if isinstance(exchange, OpenAIExchange) else WholeBody(exchange, spool)


def _fields(entry: Logprob) -> Json:
    return {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}


def _append_items(out: Buffer, items: Sequence[object], is_first: bool) -> None:
    """Appends `items` to the JSON list that `out` holds without its brackets. `is_first` omits the leading comma."""
    if items:
        out.write((("" if is_first else ",") + _encode(items)[1:-1]).encode())


def _write_object(out: Buffer, fields: Json, writers: Mapping[str, Callable[[], None]]) -> None:
    """Writes `fields` as a JSON object. A field named in `writers` has its value written by that function."""
    for place, (name, value) in enumerate(fields.items()):
        out.write((("," if place else "{") + _encode(name) + ":").encode())
        if name in writers:
            writers[name]()
        else:
            out.write(_encode(value).encode())
    out.write(b"}")


def _write_list(out: Buffer, items: list[Buffer]) -> None:
    for place, item in enumerate(items):
        out.write(b"," if place else b"[")
        out.take_from(item)
    out.write(b"]")
