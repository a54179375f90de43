"""Runs the HTTP server until a signal or an engine failure ends it."""

import asyncio
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn

from ampflash.api.app import build_app
from ampflash.api.connections import Connections
from ampflash.api.options import ServerOptions
from ampflash.api.port import open_port
from ampflash.api.status_log import StatusLog
from ampflash.api.tls import Tls
from ampflash.api.workers import Workers
from ampflash.generation.generator import Generator

_GRACE_SECONDS = 2  # at shutdown, how long clients get to read the error that ends their request


def serve(
    generator: Generator, options: ServerOptions, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    """Serves until SIGINT or SIGTERM. Raises EngineError if the engine fails.

    `on_ready` is called with the server's URL once the server has started.
    """
    server = _Server(generator, options, listener)
    url = open_port(listener, options, server.config.backlog)
    asyncio.run(server.run_until_stopped(lambda: on_ready(url)))
    # A normal exit would wait for the busy worker threads, which cannot be interrupted.
    if server.workers.busy:
        os._exit(0)


def _leave_out_of_access_log(paths: str) -> None:
    unlogged = {path.strip() for path in paths.split(",")}

    def is_logged(record: logging.LogRecord) -> bool:
        match record.args:
            case (_client, _method, str(target), *_):
                return target.partition("?")[0] not in unlogged
        return True

    logging.getLogger("uvicorn.access").addFilter(is_logged)


class _Server(uvicorn.Server):
    def __init__(self, generator: Generator, options: ServerOptions, listener: socket.socket) -> None:
        app = build_app(generator, options, lambda: self._connections.crowded())
        access_log = not options.disable_uvicorn_access_log
        # The keep-alive timeout is long, to outlast a coding agent's pauses between requests. If the server closed a
        # connection just as the client reused it, that request would fail.
        super().__init__(
            uvicorn.Config(app, log_config=None, access_log=access_log, timeout_keep_alive=75, lifespan="off")
        )
        self.workers: Workers = app.state.workers
        self._listener = listener
        self._tls = Tls(options)
        self._has_tls = bool(options.ssl_certfile)
        _leave_out_of_access_log(options.disable_access_log_for_endpoints)
        self._connections: Connections = Connections(self.server_state.connections)
        self._runner = generator.runner
        self._drain_seconds = options.shutdown_timeout
        self._deadline = math.inf
        self._status = StatusLog(self._runner)
        if not options.disable_log_stats:
            generator.observers.append(self._status.record)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM lets running requests finish. Ctrl-C, or a second signal, aborts them."""
        patient = sig == signal.SIGTERM and not self.should_exit
        self._deadline = time.monotonic() + (self._drain_seconds if patient else 0)
        self.should_exit = True

    def _must_abort(self) -> bool:
        # A server that is stopping accepts no /wake_up, so the requests that sleep has paused could never finish.
        return time.monotonic() >= self._deadline or (self.should_exit and self._runner.sleeper.awaits_wake_up)

    def _waits_only_for_tls(self) -> bool:
        """Whether the server is stopping, has answered every request, and still has TLS connections that it closed.

        asyncio keeps those for 30 seconds or more, waiting for a close_notify that an idle client never sends.
        """
        if not (self.should_exit and self._has_tls) or self.server_state.tasks:
            return False
        connections = self.server_state.connections
        return bool(connections) and all(connection.transport.is_closing() for connection in connections)

    async def main_loop(self) -> None:
        """Accepts connections here, not in uvicorn, so that accepting can pause when file descriptors run short."""
        protocol: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        state = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        accepting = asyncio.create_task(self._connections.accept(self._listener, lambda: protocol(**state), self._tls))
        await super().main_loop()
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()

    async def run_until_stopped(self, on_ready: Callable[[], None]) -> None:
        serving = asyncio.create_task(self.serve([]))
        while not self.started and not serving.done():
            await asyncio.sleep(0.01)
        if self.started:
            on_ready()
        while not (serving.done() or self._runner.failure or self._must_abort() or self._waits_only_for_tls()):
            self._status.tick()
            await asyncio.wait([serving], timeout=0.1)
        failure = self._runner.failure
        self.should_exit = True
        self.workers.close()
        await asyncio.to_thread(self._runner.close)
        await asyncio.wait([serving], timeout=_GRACE_SECONDS)
        for connection in list(self.server_state.connections):  # drop clients that neither read nor disconnect
            # A TLS transport that was closed twice cannot be aborted. It does nothing then, or raises in Python 3.11.2.
            with suppress(AttributeError):
                connection.transport.abort()
        self.server_state.connections.clear()
        await serving
        if failure:
            raise failure
