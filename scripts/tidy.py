"""Runs clang-tidy on every C++ and CUDA file of a build folder's compile commands.

Most of clang-tidy's time goes to headers, so a folder's files are checked several at a time, as one translation unit.
A batch that fails is halved until the fault is in one file, or is gone because two files' private names had clashed.
"""

import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
BATCH = 6


def flags_for(entry: dict[str, str]) -> tuple[str, ...]:
    command = shlex.split(entry["command"])
    if not entry["file"].endswith(".cu"):
        # Clang cannot read GCC's precompiled header, whose flags come last.
        return tuple(command[1 : command.index("-Winvalid-pch" if "-Winvalid-pch" in command else "-o")])
    # Clang cannot parse nvcc's flags, and cannot detect the version of a pip-installed CUDA toolkit.
    toolkit = Path(next(word for word in command if word.endswith("nvcc"))).resolve().parents[1]
    return (
        *("-xcuda", "-std=c++20", f"-I{CHECKOUT / 'src'}", f"--cuda-path={toolkit}"),
        *("--cuda-gpu-arch=sm_86", "--cuda-device-only", "-nocudalib", "-Wno-unknown-cuda-version"),
        *("-Xclang", "-target-sdk-version=13.0", "-isystem", str(toolkit / "include" / "cccl")),
    )


def clean_files(files: list[str], flags: tuple[str, ...]) -> int:
    """Returns how many of `files` pass, and prints the findings in the others."""
    included = [word for file in files[1:] for word in ("-include", file)]
    command = ["clang-tidy", "--quiet", files[0], "--checks=-bugprone-suspicious-include"]  # batches include sources
    result = subprocess.run([*command, "--", *flags, *included], capture_output=True, text=True)
    if result.returncode == 0:
        return len(files)
    if len(files) > 1:
        return clean_files(files[::2], flags) + clean_files(files[1::2], flags)
    print(result.stdout + result.stderr, flush=True)
    return 0


def main(build: str, *only: str) -> int:
    folders = [Path(path).resolve() for path in only] or [CHECKOUT / name for name in ("src", "tests", "benchmarks")]
    alike = defaultdict(list)
    for entry in json.loads((Path(build) / "compile_commands.json").read_bytes()):
        if any(Path(entry["file"]).is_relative_to(folder) for folder in folders):
            alike[Path(entry["file"]).parent, flags_for(entry)].append(entry["file"])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        batches = [
            threads.submit(clean_files, files[first : first + BATCH], flags)
            for (_, flags), files in alike.items()
            for first in range(0, len(files), BATCH)
        ]
    clean, total = sum(batch.result() for batch in batches), sum(map(len, alike.values()))
    print(f"clang-tidy: {clean} of {total} files are clean")
    return 0 if clean == total > 0 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
