"""Runs clang-tidy on every C++ and CUDA file of a build folder's compile commands."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def arguments_for(entry: dict[str, str]) -> list[str]:
    command = shlex.split(entry["command"])
    if not entry["file"].endswith(".cu"):
        # Clang cannot read GCC's precompiled header. Leaving it out also shows a file that lacks an #include.
        flags = command[1 : command.index("-o")]
        return [entry["file"], "--", *(flags[: flags.index("-Winvalid-pch")] if "-Winvalid-pch" in flags else flags)]
    # Clang cannot parse nvcc's flags, and cannot detect the version of a pip-installed CUDA toolkit.
    nvcc = next(word for word in command if word.endswith("nvcc"))
    toolkit = Path(nvcc).resolve().parents[1]
    return [
        *(entry["file"], "--", "-xcuda", "-std=c++20", f"-I{CHECKOUT / 'src'}", f"--cuda-path={toolkit}"),
        *("--cuda-gpu-arch=sm_86", "--cuda-device-only", "-nocudalib", "-Wno-unknown-cuda-version"),
        *("-Xclang", "-target-sdk-version=13.0", "-isystem", str(toolkit / "include" / "cccl")),
    ]


def passes(arguments: list[str]) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main(build: str, *only: str) -> int:
    folders = [Path(path).resolve() for path in only] or [CHECKOUT / name for name in ("src", "tests", "benchmarks")]
    entries = json.loads((Path(build) / "compile_commands.json").read_bytes())
    own = [entry for entry in entries if any(Path(entry["file"]).is_relative_to(folder) for folder in folders)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        results = list(threads.map(passes, (arguments_for(entry) for entry in own)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
