"""What a dialect supplies for one HTTP request, and the response that runs it and notices a disconnect."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ampflash.api.errors import Refusal
from ampflash.errors import Error
from ampflash.generation.generator import Generator
from ampflash.generation.job import Job
from ampflash.generation.outputs import Delta
from ampflash.schema import Json


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class Exchange(ABC):
    """Words the deltas of its jobs in one dialect: as server-sent events, or as one JSON body."""

    def __init__(self, jobs: Sequence[Job], *, model: str, streamed: bool) -> None:
        self.jobs = jobs
        self.model = model
        self.streamed = streamed
        self.usage = Usage(sum(len(job.prompt) for job in jobs))
        self.replies = sum(job.sampling.n for job in jobs)

    def count(self, delta: Delta) -> Delta:
        self.usage.completion_tokens += 1
        self.usage.reasoning_tokens += delta.reasoning is not None
        return delta

    @abstractmethod
    def opening_events(self) -> str: ...

    @abstractmethod
    def delta_events(self, delta: Delta) -> str: ...

    @abstractmethod
    def closing_events(self) -> str: ...

    @abstractmethod
    def failure_events(self, refusal: Refusal) -> str: ...

    @abstractmethod
    def whole(self, replies: Sequence[Sequence[Delta]]) -> Json: ...


def event(data: Json, name: str | None = None) -> str:
    # ASCII only: some clients split lines at U+2028 and U+0085 too.
    line = f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
    return f"event: {name}\n{line}" if name else line


class ExchangeResponse(Response):
    """Its jobs start when it is sent, and are cancelled however the sending ends."""

    def __init__(self, exchange: Exchange, generator: Generator) -> None:
        super().__init__()
        self._exchange = exchange
        self._generator = generator
        self._steps: asyncio.Queue[list[Delta] | Error] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cancel = await asyncio.to_thread(self._generator.start, self._exchange.jobs, self._delivery())
        answering = asyncio.create_task(self._answer(scope, receive, send))
        listening = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((answering, listening), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            cancel()
            answering.cancel()
            listening.cancel()

    def _delivery(self) -> Callable[[list[Delta] | Error], None]:
        loop = asyncio.get_running_loop()

        def deliver(step: list[Delta] | Error) -> None:
            loop.call_soon_threadsafe(self._steps.put_nowait, step)

        return deliver

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._exchange.streamed:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            await StreamingResponse(self._events(), 200, headers, "text/event-stream").stream_response(send)
            return
        replies: list[list[Delta]] = [[] for _ in range(self._exchange.replies)]
        async for step in self._until_finished():
            replies[step[0].index] += map(self._exchange.count, step)
        response = await asyncio.to_thread(lambda: JSONResponse(self._exchange.whole(replies)))
        await response(scope, receive, send)

    async def _events(self) -> AsyncIterator[str]:
        exchange = self._exchange
        # Held until the first token, because benchmarks take the first event for the end of the prefill.
        opening = exchange.opening_events()
        try:
            async for step in self._until_finished():
                yield opening + "".join(exchange.delta_events(exchange.count(delta)) for delta in step)
                opening = ""
            yield exchange.closing_events()
        except Error as error:
            yield opening + exchange.failure_events(Refusal.of(error))

    async def _until_finished(self) -> AsyncIterator[list[Delta]]:
        unfinished = self._exchange.replies
        while unfinished:
            step = await self._steps.get()
            if isinstance(step, Error):
                raise step
            unfinished -= step[-1].finish_reason is not None
            yield step


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
