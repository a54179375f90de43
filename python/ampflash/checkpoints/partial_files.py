"""Removes what an interrupted download leaves in the hub's cache.

huggingface_hub downloads to blobs/<etag>.<random>.incomplete, while holding .locks/<repository>/<etag>.lock. It never
resumes such a file, and deletes it only if the download raises an exception. So a killed process leaves it for good.
"""

import fcntl
from contextlib import suppress
from pathlib import Path

_PARTIAL = "blobs/*.*.incomplete"


def remove_own_partial_files() -> None:
    """Deletes this process's unfinished downloads. Call it before an exit that skips Python's clean-up."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (file := descriptor.readlink()).match(_PARTIAL):
                file.unlink()


def remove_abandoned_partial_files(repository: Path) -> None:
    """Deletes the unfinished downloads of killed processes. A file whose lock is held is still being written."""
    for file in repository.glob(_PARTIAL):
        lock = repository.parent / ".locks" / repository.name / f"{file.name.partition('.')[0]}.lock"
        with suppress(OSError):  # the lock is held, or the cache is read-only
            lock.parent.mkdir(parents=True, exist_ok=True)
            with lock.open("a") as held:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.unlink()
