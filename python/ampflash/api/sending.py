"""Runs a request's generation while sending its HTTP response, and cancels it if the client disconnects."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ampflash.api.admission import ReplyLimit
from ampflash.api.bodies import StreamBody, WholeBody, whole_body
from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange
from ampflash.api.spool import Buffer, Spool
from ampflash.api.workers import Kind, Workers
from ampflash.errors import Error
from ampflash.generation.generator import Generator
from ampflash.generation.logprobs import PromptLogprobs
from ampflash.generation.steps import Progress, Step

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_Result = TypeVar("_Result")


class ClientLeft(Refusal):
    def __init__(self) -> None:
        super().__init__(400, "The connection closed before the answer was sent.")


async def while_connected(receive: Receive, work: Awaitable[_Result]) -> _Result:
    """Returns the result of `work`. If the client disconnects first, cancels `work` and raises ClientLeft.

    Read the request's body before calling this, since it discards whatever `receive` returns.
    """

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.ensure_future(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientLeft
        return working.result()
    finally:
        working.cancel()
        listening.cancel()


class ExchangeResponse(Response):
    """An HTTP response that starts generation when it is sent, and cancels generation when sending ends or fails.

    Tokens are encoded to JSON on the thread that reads the engine's events, which keeps the event loop free. The engine
    never waits for a slow client: unsent bytes are buffered in memory or a temporary file (Spool).
    """

    def __init__(self, exchange: Exchange, generator: Generator, workers: Workers, limit: ReplyLimit) -> None:
        super().__init__()
        self._exchange = exchange
        self._generator = generator
        self._workers = workers
        self._limit = limit
        self._spool = Spool()
        self._body = StreamBody(exchange, self._spool) if exchange.streamed else whole_body(exchange, self._spool)
        self._lock = threading.Lock()  # guards `_exchange`, `_body` and the fields below
        self._unfinished = exchange.replies  # replies still running; 0 once the response has ended for any reason
        self._error: Error | None = None
        self._cancel: Callable[[], None] = lambda: None
        self._changed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._limit.holding(lambda: self._unfinished), closing(self._spool), suppress(ClientLeft):
            try:
                await while_connected(receive, self._answer(send))
            finally:
                with self._lock:
                    self._unfinished = 0
                self._cancel()

    async def _answer(self, send: Send) -> None:
        await self._start()
        if isinstance(self._body, StreamBody):
            response = StreamingResponse(self._events(self._body), 200, _STREAM_HEADERS, "text/event-stream")
        else:
            whole = await self._whole(self._body)
            response = StreamingResponse(_blocks(whole), 200, {"Content-Length": str(len(whole))}, "application/json")
        await response.stream_response(send)

    async def _start(self) -> None:
        # Wake a sleeping engine on a thread of the "sleep" pool. `Generator.start` would wake it too, but would block a
        # thread that other requests need for tokenizing while it waits.
        if (sleeper := self._generator.runner.sleeper).needs_waking():
            await self._workers.run("sleep", 0, sleeper.wake_for_request)
        jobs = self._exchange.jobs
        deliver = partial(self._deliver, asyncio.get_running_loop())
        start = partial(self._generator.start, jobs, deliver, deliver)
        # The engine gets a copy of the prompt for each reply, so the cost of starting grows with `n`.
        tokens = sum(len(job.prompt) * job.sampling.n for job in jobs)
        grammar = max(len(job.constraint.lark) if job.constraint else 0 for job in jobs)
        kind: Kind = "grammar" if grammar else "text"
        self._cancel = await self._workers.run(kind, tokens + grammar, start, undo=lambda cancel: cancel())
        if self._error:
            self._cancel()

    def _deliver(self, loop: asyncio.AbstractEventLoop, step: Step | PromptLogprobs | Progress | Error) -> None:
        with self._lock:
            if not self._unfinished:
                return
            self._error = step if isinstance(step, Error) else self._add(step)
            if self._error:
                self._unfinished = 0
                # Cancel the request's other replies now. `__call__` cancels them only once sending ends, which a client
                # that is not reading can delay.
                self._cancel()
            if self._exchange.streamed or not self._unfinished:
                loop.call_soon_threadsafe(self._changed.set)

    def _add(self, step: Step | PromptLogprobs | Progress) -> Refusal | None:
        try:
            if isinstance(step, PromptLogprobs):
                self._body.add_prompt(step)
            elif isinstance(step, Progress):
                assert isinstance(self._body, StreamBody)
                self._body.add_progress(step)
            else:
                self._exchange.record(step)
                self._body.add(step.deltas)
                self._unfinished -= step.finish_reason is not None
        except Refusal as refusal:
            logger.warning("A request was ended: %s", refusal)  # logged, as the client may never read the error
            return refusal
        return None

    async def _whole(self, body: WholeBody) -> Buffer:
        await self._changed.wait()
        if self._error:
            raise self._error
        return await self._workers.run("text", self._exchange.usage.completion_tokens, body.assemble)

    async def _events(self, body: StreamBody) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        keep_alive_at = loop.time() + KEEP_ALIVE_SECONDS
        while True:
            self._changed.clear()
            with self._lock:
                events = body.read()
                if not events and not self._unfinished:
                    break
                if not events and loop.time() >= keep_alive_at:
                    events = self._exchange.keep_alive_events().encode()
            if events:
                yield events
                keep_alive_at = loop.time() + KEEP_ALIVE_SECONDS
                await asyncio.sleep(0)  # let other tasks run, since `send` suspends only when the socket is full
            else:
                timer = loop.call_at(keep_alive_at, self._changed.set)
                await self._changed.wait()
                timer.cancel()
        yield body.ending(Refusal.of(self._error) if self._error else None)


async def _blocks(buffer: Buffer) -> AsyncIterator[bytes]:
    while block := buffer.read():
        yield block
        await asyncio.sleep(0)
