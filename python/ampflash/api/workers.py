"""Threads for the work that would stall the event loop: reading a body, building its prompt, compiling its grammar."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import Event
from typing import Literal, TypeVar

from ampflash.cancellation import ABANDONED
from ampflash.errors import EngineError

_Result = TypeVar("_Result")

Kind = Literal["text", "images", "grammar", "sleep"]
# The number of threads in each pool, by kind of work. Text work holds the GIL, so more threads would not speed it up,
# and would slow down the streaming of other replies. Image and grammar work releases the GIL. Sleep work
# only waits for the engine.
_THREADS: dict[Kind, int] = {"text": 2, "images": 4, "grammar": 4, "sleep": 2}
# Each kind of work has four pools, and these three boundaries on `run`'s `size` choose among them. The size is a rough
# measure of the work, such as the body's bytes or the number of tokens.
_SIZES = (2**14, 2**17, 2**20)


class Workers:
    """Thread pools by kind and size of work, so that heavy requests do not hold up light ones."""

    def __init__(self) -> None:
        self._lanes = {
            (kind, lane): ThreadPoolExecutor(threads, f"ampflash-{kind}-{lane}")
            for kind, threads in _THREADS.items()
            for lane in range(len(_SIZES) + 1)
        }
        self._unfinished: set[object] = set()
        self._waiters: set[asyncio.Future[None]] = set()
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    async def run(
        self, kind: Kind, size: int, work: Callable[[], _Result], undo: Callable[[_Result], object] = lambda _: None
    ) -> _Result:
        """Runs `work` on the pool for this `kind` and `size`, and returns its result.

        If the awaiting task is cancelled, `work` is dropped if it has not started, and is otherwise asked to stop
        through `ABANDONED`. If it returns a result anyway, `undo` is called with that result.
        """
        self._check_open()

        def discard(ended: Future[_Result]) -> None:
            if ended.exception() is None:
                undo(ended.result())

        context, abandoned = copy_context(), Event()
        context.run(ABANDONED.set, abandoned)
        job = self._lanes[kind, sum(size > limit for limit in _SIZES)].submit(context.run, work)
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.discard)
        result, closing = asyncio.wrap_future(job), asyncio.get_running_loop().create_future()
        self._waiters.add(closing)
        try:
            await asyncio.wait([result, closing], return_when=asyncio.FIRST_COMPLETED)
            self._check_open()
        except BaseException:
            abandoned.set()
            result.cancel()
            if not job.cancel():
                job.add_done_callback(discard)
            raise
        finally:
            self._waiters.discard(closing)
        return result.result()

    def close(self) -> None:
        """Makes every pending `run` raise at once, without waiting for its thread."""
        self._closed = True
        while self._waiters:
            self._waiters.pop().set_result(None)

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("The server was shut down.")
