"""Shows a download's progress in the log where huggingface_hub shows no bar, as in a container or a service."""

import io
import logging
import sys
import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

logger = logging.getLogger(__name__)

REPORT_SECONDS = 10.0


class _LoggedBar(tqdm):
    def __init__(self, **settings: Any) -> None:
        self._logged = time.monotonic()
        super().__init__(**settings | {"disable": False, "file": io.StringIO()})  # type: ignore[no-untyped-call]

    def display(self, *_: object, **__: object) -> None:
        if self.total and time.monotonic() - self._logged >= REPORT_SECONDS:
            self._logged = time.monotonic()
            file = self.desc.rpartition("/")[2]  # the description may be the end of the file's URL
            logger.info("Downloading %s: %.1f of %.1f GB.", file, self.n / 1e9, self.total / 1e9)


def progress_bar_class() -> type[tqdm]:
    return tqdm if sys.stderr.isatty() else _LoggedBar
