"""How much more host memory this process can take before the system swaps or kills something."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def available_bytes(root: Path = Path("/")) -> int:
    """Linux's MemAvailable, or the bytes left under this process's tightest cgroup limit if that is less."""
    kibibytes = _numbers(root / "proc/meminfo")["MemAvailable"]
    return min([1024 * kibibytes, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Yields the bytes left under each memory limit, of this process's cgroup and of every ancestor that is visible."""
    mounts = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = PurePosixPath(name.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:  # cgroup v2
                    yield from _room(mounts / group, "memory.max", "memory.current", "")
                    yield from _room(mounts / group, "memory.high", "memory.current", "")
                elif "memory" in controllers.split(","):
                    yield from _room(
                        mounts / "memory" / group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
                    )


def _room(group: Path, limit_file: str, usage_file: str, stat_prefix: str) -> Iterator[int]:
    """Yields the bytes left under one limit, if it is set. Cached files count as free, as the system can drop them."""
    with suppress(OSError, ValueError):  # with no limit, the file is missing or holds "max"
        room = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
        stat = _numbers(group / "memory.stat") if (group / "memory.stat").exists() else {}
        yield room + sum(stat.get(stat_prefix + name, 0) for name in ("active_file", "inactive_file"))


def _numbers(file: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"(?m)^(\w+):? +(\d+)", file.read_text())}
