"""How much host memory counts as available: the least that /proc/meminfo and any cgroup allow."""

import pytest
from ampflash.engine import host_memory

V2 = {"proc/self/cgroup": "0::/user/app\n", "user/app/memory.max": "max\n", "user/app/memory.current": "100\n"}
V2_PARENT = {"user/memory.current": "700\n", "user/memory.stat": "anon 400\nactive_file 50\ninactive_file 150\n"}
# A container sees its own group at the mount's root, whatever its name on the host.
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n3:cpu:/\n", "memory/memory.usage_in_bytes": "700\n"}


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, 8192),
        (V2, 8192),
        (V2 | V2_PARENT | {"user/memory.max": "1000\n"}, 500),
        (V2 | V2_PARENT | {"user/memory.max": "1000\n", "user/memory.high": "900\n"}, 400),
        (V1 | {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, 8192),
        (V1 | {"memory/memory.limit_in_bytes": "1000\n", "memory/memory.stat": "total_inactive_file 20\n"}, 320),
    ],
)
def test_available_memory_minds_cgroups(tmp_path, files, wanted):
    for name, content in (files | {"proc/meminfo": "MemFree:  1 kB\nMemAvailable:    8 kB\n"}).items():
        file = tmp_path / (name if name.startswith("proc/") else f"sys/fs/cgroup/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    assert host_memory.available_bytes(tmp_path) == wanted
