#!/usr/bin/env bash
# Checks all code. It needs the tools and the compile commands that `install.sh --tests` leaves.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH

ruff format --check .
ruff check .
mypy
find src include tests benchmarks examples \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) -print0 |
  xargs -0 clang-format --dry-run --Werror
python scripts/tidy.py build/native
