"""Sets up logging, error reporting and signal handling for a command."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ampflash.checkpoints.partial_files import remove_own_partial_files
from ampflash.errors import EngineError, Error
from ampflash.terminal.plain_text import plain

LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")

_Result = TypeVar("_Result")


def run_command(command: Callable[[], None]) -> int:
    """Runs a command and returns its exit status. An ampflash Error is printed as one message, with no traceback."""
    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    set_log_level(os.environ.get("VLLM_LOGGING_LEVEL", "").upper())
    # SIGINT and SIGTERM end the process at once, because loading a model cannot be interrupted cleanly and has nothing
    # to save. The server replaces these handlers when it starts.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _exit_at_once)
    try:
        command()
        print(end="", flush=True)
    except BrokenPipeError:  # the output was piped to a program that has exited, such as `head`
        os._exit(128 + signal.SIGPIPE)
    except Error as error:
        print(f"ampflash: error: {plain(str(error))}", file=sys.stderr, flush=True)
        if isinstance(error, EngineError):
            os._exit(1)  # a normal exit would wait for the GPU, which may be hung
        return 1
    return 0


def set_log_level(level: str) -> None:
    for name in ("ampflash", "uvicorn"):
        logging.getLogger(name).setLevel(level if level in LOG_LEVELS else "INFO")


def _exit_at_once(number: int, _frame: object) -> None:
    remove_own_partial_files()
    os._exit(128 + number)


def interruptibly(work: Callable[[], _Result], meanwhile: Callable[[], object] = lambda: None) -> _Result:
    """Runs `work` on another thread, so that Ctrl-C is handled at once.

    Python runs signal handlers only on the main thread, and not while that thread is in a native call.
    """
    with ThreadPoolExecutor(1) as executor:
        working = executor.submit(work)
        meanwhile()
        return working.result()
