"""Owns the C++ engine: starts it, and hands each event to the request that it belongs to."""

from __future__ import annotations

import itertools
import logging
import os
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from ampflash import _native
from ampflash.engine.advice import AcceptanceWatch, note_limits
from ampflash.engine.sleep import IdleSleep, Sleeper
from ampflash.engine.start_log import log_start
from ampflash.engine.start_progress import logging_progress
from ampflash.errors import EngineError, Error, RequestError, StartupError
from ampflash.specs import EngineSpec, Request
from ampflash.startup.autotune import start_engine
from ampflash.startup.devices import CPU, describe_devices

if TYPE_CHECKING:
    from ampflash._native import Event, Stats

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# An engine step that takes this long counts as a hang. The CPU gets far longer, since its steps can be very slow.
STALL_SECONDS = {"card": 120.0, "cpu": 3600.0}
_CLOSING_SECONDS = 2.0  # how long `close` waits for an engine that has failed


class Listener(Protocol):
    """Receives one request's events. It is called on a thread that serves all requests, so it must not block."""

    def on_event(self, event: Event) -> bool:
        """Handles one event. Returning False cancels the request."""

    def on_failure(self, error: Error) -> None: ...


class Runner:
    """Runs the C++ engine, and passes each of its events to the listener of that event's request. Thread-safe."""

    def __init__(self, spec: EngineSpec, idle: IdleSleep | None = None) -> None:
        logger.info("Loading %s on %s", spec.target.checkpoint.source, describe_devices(spec))
        started = time.monotonic()
        try:
            with logging_progress():
                spec, self._engine = start_engine(spec)
        except _native.Error as error:
            raise StartupError(str(error)) from None
        except MemoryError:
            raise StartupError("The host ran out of memory. Lower --max-model-len, or use a smaller model.") from None
        self.spec = spec
        self.plan, self.sums_through_host = self._engine.plan, self._engine.sums_through_host
        log_start(spec, self._engine, time.monotonic() - started)
        note_limits(spec, self.plan)
        self._watch = AcceptanceWatch() if spec.has_trained_drafter else None
        self.failure: EngineError | None = None  # why the engine stopped (a fault or `close`); None while it runs
        self._stall_seconds = self._closing_seconds = STALL_SECONDS["cpu" if CPU in spec.devices else "card"]
        self._progress, self._stalled_polls = (0, 0, 0), 0
        self._disk_problems = {b""}  # the problems that were already logged; the empty one means no problem
        self._ids = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._lock = threading.Lock()
        self.sleeper = Sleeper(self._engine, self, spec.sleep_mode, idle)
        self._thread = threading.Thread(target=self._route_events, name="ampflash-events", daemon=True)
        self._thread.start()

    @property
    def unfinished(self) -> int:
        return len(self._listeners)

    def submit(self, request: Request, listener: Listener) -> int:
        """Submits a request, and returns the id assigned to it. Wakes the engine if it fell asleep while idle."""
        with self.sleeper.admitting():
            return self._submit(request, listener)

    def _submit(self, request: Request, listener: Listener) -> int:
        with self._lock:
            if self.failure is not None:
                raise EngineError(str(self.failure))
            request_id = next(self._ids)
            self._listeners[request_id] = listener
        try:
            self._engine.submit(replace(request, id=request_id))
        except BaseException as error:
            # A listener left behind would wait forever, and `_check_progress` would report a hang.
            self._listeners.pop(request_id, None)
            if not isinstance(error, _native.Error):
                raise
            raise (RequestError if isinstance(error, _native.InvalidRequest) else EngineError)(str(error)) from None
        return request_id

    def cancel(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None) is not None:
            self._engine.cancel(request_id)

    def abort_all(self, error: Error) -> None:
        """Cancels every unfinished request, and tells its listener why."""
        with self._lock:
            listeners, self._listeners = self._listeners, {}
        for request_id, listener in list(listeners.items()):
            self._engine.cancel(request_id)
            try:
                listener.on_failure(error)
            except Exception:  # the remaining requests must still be failed
                logger.exception("Failing a request failed")

    def forget_prefixes(self) -> None:
        """Empties the prefix cache. This takes effect before any request that is submitted after this call."""
        self._engine.forget_prefixes()

    def stats(self) -> Stats:
        return self._engine.stats()

    def close(self) -> None:
        """Fails the unfinished requests, and waits for the engine to free its memory. Safe to call twice.

        If a card hangs, the wait times out and the memory stays allocated.
        """
        self._fail(EngineError("The engine was shut down."))
        # Garbage collection may run `close` from within `_thread`, and a thread cannot join itself.
        if threading.current_thread() is not self._thread:
            self._thread.join(self._closing_seconds)

    def _route_events(self) -> None:
        try:
            while self.failure is None:
                events = self._engine.drain(_POLL_SECONDS)
                for event in events:
                    self._route(event)
                if not events:
                    self._check_progress()
                self.sleeper.sleep_if_idle()
        except BaseException as error:  # if this thread died silently, every request would hang
            expected = isinstance(error, _native.Error | TimeoutError)
            if not expected:
                logger.exception("Routing the engine's events failed")
            self._closing_seconds = _CLOSING_SECONDS
            self._fail(EngineError(f"The engine failed: {error if expected else repr(error)}"))
        # Close the engine here and not in `close`, so that a hung card cannot block that method's caller forever.
        self._engine.close()

    def _check_progress(self) -> None:
        stats = self._engine.stats()
        self._note_disk_problem(stats.disk.problem)
        progress = (stats.rounds, stats.prefill_tokens, stats.disk.read_bytes)
        # Detect a hang by counting polls without progress. With wall-clock time, a suspended process would look hung.
        is_stalled = self._listeners and progress == self._progress and not self.sleeper.pauses_steps
        self._stalled_polls = self._stalled_polls + 1 if is_stalled else 0
        self._progress = progress
        if self._stalled_polls * _POLL_SECONDS > self._stall_seconds:
            raise TimeoutError(
                f"no step has finished in {self._stall_seconds:g} seconds; see `dmesg` for a card's fault"
            )

    def _note_disk_problem(self, problem: bytes) -> None:
        if problem not in self._disk_problems:
            self._disk_problems.add(problem)
            logger.warning("Disk cache: %s. Prompts that it lacks are computed again.", os.fsdecode(problem))

    def _route(self, event: Event) -> None:
        if self._watch is not None and event.tokens:
            self._watch.record(event.drafted, event.accepted)
        find = self._listeners.pop if event.finish else self._listeners.get
        listener = find(event.request_id, None)
        if listener is None:
            return
        try:
            wants_more = listener.on_event(event)
        except Exception as error:  # a fault in one request's handling must not hang the others
            logger.exception("Handling a request's tokens failed")
            listener.on_failure(Error(f"Handling the request's tokens failed: {error!r}"))
            wants_more = False
        if not wants_more:
            self.cancel(event.request_id)

    def _fail(self, error: EngineError) -> None:
        with self._lock:
            self.failure = self.failure or error
        self.abort_all(error)
