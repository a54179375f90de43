"""Runs clang-tidy on every C++ and CUDA file of a build folder's compile commands.

Most of clang-tidy's time goes to headers, so a folder's files are checked several at a time. They are concatenated
rather than included, because some checks read only the main file. A batch that fails is halved until the fault is in
one file, or is gone because two files' private names had clashed.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
BATCH = 12


def flags_for(entry: dict[str, str]) -> tuple[str, ...]:
    command = shlex.split(entry["command"])
    if not entry["file"].endswith(".cu"):
        # Clang cannot read GCC's precompiled header, whose flags come last.
        return ("-Werror", *command[1 : command.index("-Winvalid-pch" if "-Winvalid-pch" in command else "-o")])
    # Clang cannot parse nvcc's flags, and cannot detect the version of a pip-installed CUDA toolkit.
    toolkit = Path(next(word for word in command if word.endswith("nvcc"))).resolve().parents[1]
    return (
        *("-xcuda", "-std=c++20", f"-I{CHECKOUT / 'src'}", f"--cuda-path={toolkit}"),
        *("--cuda-gpu-arch=sm_86", "--cuda-device-only", "-nocudalib", "-Wno-unknown-cuda-version"),
        *("-Xclang", "-target-sdk-version=13.0", "-isystem", str(toolkit / "include" / "cccl")),
    )


def concatenated(files: list[Path]) -> str:
    """Joins the files, without the #include lines that an earlier file has, which would be reported as duplicates."""
    lines: list[str] = []
    for file in files:
        included = {line for line in lines if line.startswith("#include")}
        text = file.read_text()
        if file.stem.endswith("_test"):  # a test exports nothing, so a namespace of its own can keep its names apart
            text = re.sub(r"(?m)^(namespace [\w:]+) \{", rf"\1::{file.stem} {{", text)
        lines += [line for line in text.splitlines(keepends=True) if line not in included]
    return "".join(lines)


def clean_files(files: list[Path], flags: tuple[str, ...]) -> int:
    """Returns how many of `files` pass, and prints the findings in the others."""
    with tempfile.NamedTemporaryFile("w", suffix=files[0].suffix) as batch:
        print(concatenated(files), file=batch, flush=True)
        main_file = batch.name if len(files) > 1 else files[0]
        command = ["clang-tidy", "--quiet", f"--config-file={CHECKOUT / '.clang-tidy'}", main_file]
        result = subprocess.run([*command, "--", *flags, f"-iquote{files[0].parent}"], capture_output=True, text=True)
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
        file = Path(entry["file"]).resolve()
        if any(file.is_relative_to(folder) for folder in folders):
            alike[file.parent, flags_for(entry)].append(file)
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
