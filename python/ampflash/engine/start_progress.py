"""Logs how far the engine's start has come, since loading and autotuning are one native call that may take minutes."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ampflash import _native
from ampflash.startup.devices import GIB

logger = logging.getLogger(__name__)

REPORT_SECONDS = 5.0


@contextmanager
def logging_progress() -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=_report, args=(done,), name="ampflash-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _report(done: threading.Event) -> None:
    previous = _describe()
    while not done.wait(REPORT_SECONDS):
        if (line := _describe()) != previous:
            logger.info(previous := line)


def _describe() -> str:
    loaded, planned, measurements = _native.start_progress()
    if measurements:
        return f"Autotuning: {measurements} timings and checks are done. Later starts reuse them."
    return f"Loading the weights: {loaded / GIB:.1f} of {planned / GIB:.1f} GiB."
