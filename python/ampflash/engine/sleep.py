"""Decides when the engine sleeps and wakes: on command, after an idle time, and for the next request."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, Protocol, get_args

from ampflash import _native
from ampflash.engine import host_memory
from ampflash.errors import EngineError, Error, RequestError, SleepError
from ampflash.startup.devices import GIB

logger = logging.getLogger(__name__)

# What happens to unfinished requests: they fail, they finish first, or they continue after waking.
Mode = Literal["abort", "wait", "keep"]

_MEMORY_TAGS = frozenset({"weights", "kv_cache"})  # vLLM's names for the parts that wake separately
_SCHEDULING_TAG = "scheduling"  # vLLM's name for the scheduler, the only part that sleeps at level 0
_SPARE_HOST_BYTES = GIB  # sleep leaves this much host memory free, or half of the free memory if that is less
_POLL_SECONDS = 0.02


class IdleSleep(NamedTuple):
    seconds: float
    level: int


class Requests(Protocol):
    @property
    def unfinished(self) -> int: ...

    def abort_all(self, error: Error) -> None: ...


class Sleeper:
    """Thread-safe. A method that sleeps or wakes the engine blocks until that is done, which may take seconds."""

    def __init__(self, engine: _native.Engine, requests: Requests, enabled: bool, idle: IdleSleep | None) -> None:
        self._engine = engine
        self._requests = requests
        self._enabled = enabled
        self._idle = idle
        self.level: int | None = None  # None while awake
        self.pauses_steps = False  # True while the engine is asleep or falling asleep
        self._transition = threading.Lock()  # held while falling asleep or waking
        self._state = threading.Condition()  # guards the fields below; never held for long
        # True from the decision to sleep until the engine is awake again. No submission starts meanwhile.
        self._closed = False
        # The tags, such as "weights", that `sleep` set and no `wake_up` has named yet. Empty during an idle sleep.
        self._sleeping_tags: frozenset[str] = frozenset()
        self._submitting = 0
        self._active_at = time.monotonic()

    @property
    def awaits_wake_up(self) -> bool:
        """Whether the engine sleeps on command, so that no request can progress until `wake_up`."""
        return self.level is not None and bool(self._sleeping_tags)

    def sleep(self, level: int = 1, mode: Mode = "abort") -> int:
        """Sleeps until `wake_up`, and returns the level reached.

        Level 1 becomes 2 if host memory cannot hold the weights. Level 2 becomes 1 if the model's files have changed.
        """
        if not self._enabled:
            raise RequestError("Sleeping needs --enable-sleep-mode (in Python, `enable_sleep_mode=True`) at start-up.")
        if not isinstance(level, int) or level not in (0, 1, 2):
            raise RequestError(f"`level` must be 0, 1 or 2, not {level!r:.40}.", "level")
        if mode not in get_args(Mode):
            raise RequestError(f"`mode` must be abort, wait or keep, not {mode!r:.40}.", "mode")
        with self._transition:
            with self._state:
                earlier = self._closed, self._sleeping_tags
                self._closed = True
                self._sleeping_tags = _MEMORY_TAGS if level or self.level else frozenset({_SCHEDULING_TAG})
            try:
                self._settle_requests(mode)
                return self._fall_asleep(level)
            # KeyboardInterrupt is not caught: the engine may be asleep by then, so `_closed` must stay set.
            except Error:
                with self._state:
                    self._closed, self._sleeping_tags = earlier
                raise

    def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Returns whether the engine is now awake.

        vLLM wakes only the parts that `tags` names. This engine wakes as a whole, once calls have named every part.
        """
        if unknown := set(tags or ()) - _MEMORY_TAGS - {_SCHEDULING_TAG}:
            raise RequestError(f"`tags` may be weights, kv_cache and scheduling, not {min(unknown)!r:.40}.", "tags")
        with self._transition:
            if tags and (remaining := self._sleeping_tags - set(tags)):
                self._sleeping_tags = remaining
                return False
            # Requests are refused while any tag is set. Clear the tags first, so that new requests wait for `_wake`.
            earlier, self._sleeping_tags = self._sleeping_tags, frozenset()
            try:
                self._wake()
            except BaseException:
                self._sleeping_tags = earlier
                raise
            return True

    def needs_waking(self) -> bool:
        """Whether a request must first end an idle sleep. Raises SleepError if only `wake_up` may wake the engine."""
        with self._state:
            if self._sleeping_tags:
                raise SleepError("The model is asleep. Wake it with POST /wake_up (in Python, `wake_up()`).")
            return self._closed

    def wake_for_request(self) -> None:
        if self.needs_waking():
            with self._transition:
                if self.needs_waking():
                    self._wake()

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Ends an idle sleep, and keeps the engine awake while the body of the `with` submits a request."""
        while True:
            with self._state:
                if not self.needs_waking():
                    self._submitting += 1
                    break
            self.wake_for_request()
        try:
            yield
        finally:
            with self._state:
                self._submitting -= 1
                self._active_at = time.monotonic()
                self._state.notify_all()

    def sleep_if_idle(self) -> None:
        """Sleeps if there has been no request for the idle time. It has no timer, so the caller must poll it."""
        if self._idle is None or not self._transition.acquire(blocking=False):
            return
        try:
            with self._state:
                if self._closed or self._submitting or self._requests.unfinished:
                    self._active_at = time.monotonic()
                if time.monotonic() - self._active_at < self._idle.seconds:
                    return
                self._closed = True
            # Neither error is lost: a SleepError is already logged, and the engine's next `drain` raises its failure.
            with suppress(SleepError, EngineError):
                self._fall_asleep(self._idle.level)
            if self.level is None:
                self._open()
        finally:
            self._transition.release()

    def _settle_requests(self, mode: Mode) -> None:
        with self._state:
            self._state.wait_for(lambda: not self._submitting)
        if mode == "abort":
            self._requests.abort_all(SleepError("The request was aborted, because the model was put to sleep."))
        while mode == "wait" and self.level is None and self._requests.unfinished:
            time.sleep(_POLL_SECONDS)

    def _fall_asleep(self, level: int) -> int:
        began = time.monotonic()
        available = max(0, host_memory.available_bytes())
        self.pauses_steps = True
        try:
            with _translating_errors("The model cannot sleep"):
                report = self._engine.sleep(level, available - min(_SPARE_HOST_BYTES, available // 2))
        except Error:
            self.pauses_steps = self.level is not None
            raise
        if report.level > max(level, self.level or 0):
            logger.warning("The host has too little free memory for the weights, so waking will load them again.")
        elif report.level < level:
            logger.warning("The model's files have changed, so the weights are kept in host memory.")
        if report.evicted_bytes and not self.level:
            logger.warning("The host has no room for %.2f GiB of cached prefixes.", report.evicted_bytes / GIB)
        self.level = report.level
        logger.info(
            f"Asleep at level {report.level} after {time.monotonic() - began:.2f} s: freed "
            f"{report.freed_bytes / GIB:.2f} GiB, and keeping {report.host_bytes / GIB:.2f} GiB in host memory."
        )
        return report.level

    def _wake(self) -> None:
        if self.pauses_steps:
            began = time.monotonic()
            with _translating_errors("The model is asleep and cannot wake"):
                self._engine.wake_up()
            logger.info("Awake after %.2f s.", time.monotonic() - began)
        self._open()

    def _open(self) -> None:
        with self._state:
            self.level, self.pauses_steps = None, False
            self._closed, self._sleeping_tags = False, frozenset()
            self._active_at = time.monotonic()


@contextmanager
def _translating_errors(refusal: str) -> Iterator[None]:
    try:
        yield
    except _native.SleepError as error:
        logger.warning("%s, because %s.", refusal, error)
        raise SleepError(f"{refusal}, because {error}.") from None
    except _native.Error as error:
        raise EngineError(str(error)) from None
