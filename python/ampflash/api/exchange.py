"""What a dialect supplies for one HTTP request, and the response that runs it and notices a disconnect."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ampflash.api.errors import Refusal
from ampflash.errors import Error
from ampflash.generation.generator import Deliver, Generator, Step
from ampflash.generation.job import Job
from ampflash.generation.outputs import Delta
from ampflash.schema import Json

KEEP_ALIVE_SECONDS = 5.0
# ASCII only: some clients split lines at U+2028 and U+0085 too.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    first_token_seconds: float = 0.0  # like the next, since the submission
    last_token_seconds: float = 0.0


class Exchange(ABC):
    """Words the deltas of its jobs in one dialect: as server-sent events, or as one JSON body."""

    def __init__(self, jobs: Sequence[Job], *, model: str, streamed: bool) -> None:
        self.jobs = jobs
        self.model = model
        self.streamed = streamed
        self.usage = Usage(sum(len(job.prompt) for job in jobs))
        *first_replies, self.replies = accumulate((job.sampling.n for job in jobs), initial=0)
        self._first_replies = set(first_replies)

    def record(self, step: Step) -> None:
        usage = self.usage
        if step.index in self._first_replies:  # a prompt counts once, however many replies it gets
            usage.cached_tokens += step.cached_tokens
        usage.drafted += step.drafted
        usage.accepted += step.accepted
        usage.first_token_seconds = usage.first_token_seconds or step.seconds_since_submission
        usage.last_token_seconds = max(usage.last_token_seconds, step.seconds_since_submission)

    def count(self, delta: Delta) -> Delta:
        self.usage.completion_tokens += 1
        self.usage.reasoning_tokens += delta.reasoning is not None
        return delta

    @abstractmethod
    def opening_events(self) -> str: ...

    @abstractmethod
    def delta_events(self, delta: Delta) -> str: ...

    @abstractmethod
    def keep_alive_events(self) -> str:
        """They may come before the opening ones."""

    @abstractmethod
    def closing_events(self) -> str: ...

    @abstractmethod
    def failure_events(self, refusal: Refusal) -> str: ...

    @abstractmethod
    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json: ...


def event(data: Json, name: str | None = None) -> str:
    line = f"data: {_encode(data)}\n\n"
    return f"event: {name}\n{line}" if name else line


class ExchangeResponse(Response):
    """Its jobs start when it is sent, and are cancelled however the sending ends."""

    def __init__(self, exchange: Exchange, generator: Generator) -> None:
        super().__init__()
        self._exchange = exchange
        self._generator = generator
        self._steps: asyncio.Queue[Step | Error | None] = asyncio.Queue()  # None: time has passed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cancel = await asyncio.to_thread(self._generator.start, self._exchange.jobs, self._delivery())
        answering = asyncio.create_task(self._answer(scope, receive, send))
        listening = asyncio.create_task(_disconnect(receive))
        try:
            tasks = (answering, listening)
            while not any(task.done() for task in tasks):
                await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                self._steps.put_nowait(None)
            if answering.done():
                answering.result()
        finally:
            cancel()
            answering.cancel()
            listening.cancel()

    def _delivery(self) -> Deliver:
        loop = asyncio.get_running_loop()

        def deliver(step: Step | Error) -> None:
            loop.call_soon_threadsafe(self._steps.put_nowait, step)

        return deliver

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._exchange.streamed:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            await StreamingResponse(self._events(), 200, headers, "text/event-stream").stream_response(send)
            return
        replies: list[list[Delta]] = [[] for _ in range(self._exchange.replies)]
        async for step in self._until_finished():
            if step is not None:
                replies[step.index] += map(self._exchange.count, step.deltas)
        response = await asyncio.to_thread(lambda: JSONResponse(self._exchange.whole(replies)))
        await response(scope, receive, send)

    async def _events(self) -> AsyncIterator[str]:
        exchange = self._exchange
        # The opening waits for the first token, because benchmarks take the first event for the end of the prefill.
        opened, quiet = False, True
        try:
            async for step in self._until_finished():
                if step is not None:
                    opening, opened = "" if opened else exchange.opening_events(), True
                    yield opening + "".join([exchange.delta_events(exchange.count(delta)) for delta in step.deltas])
                elif quiet:
                    yield exchange.keep_alive_events()
                quiet = step is None
            yield exchange.closing_events()
        except Error as error:
            yield ("" if opened else exchange.opening_events()) + exchange.failure_events(Refusal.of(error))

    async def _until_finished(self) -> AsyncIterator[Step | None]:
        unfinished = self._exchange.replies
        while unfinished:
            step = await self._steps.get()
            if isinstance(step, Error):
                raise step
            if step is not None:
                self._exchange.record(step)
                unfinished -= step.finish_reason is not None
            yield step


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
