"""The response that runs an exchange's jobs, sends what they give, and notices a disconnect."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ampflash.api.errors import Refusal
from ampflash.api.exchange import Exchange
from ampflash.errors import Error
from ampflash.generation.generator import Deliver, Generator, Step
from ampflash.generation.outputs import Delta

KEEP_ALIVE_SECONDS = 5.0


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
