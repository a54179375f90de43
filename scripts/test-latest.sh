#!/usr/bin/env bash
# Runs the tests marked `latest`, or pytest with the given arguments, against the newest releases of our dependencies.
# They are installed separately, because the transformers version pinned in .venv requires older ones.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH

packages=$PWD/build/latest
if [[ ! -e $packages/installed || -z $(find "$packages/installed" -mtime -1 -newer pyproject.toml) ]]; then
  rm -rf "$packages"
  # NCCL is skipped because it is a large download.
  sed -n '/^dependencies = \[/,/^\]/s/^ *"\(.*\)",$/\1/p' pyproject.toml | grep -v '^nvidia-' |
    python -m pip install --quiet --no-compile --no-warn-conflicts --target "$packages" --requirement /dev/stdin
  touch "$packages/installed"
fi
python -m pip freeze --path "$packages" | paste -s -d ' '

if (($# == 0)); then
  # Only the files that have such tests are collected, as others import transformers.
  mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.latest' tests/python)
  set -- -m latest "${files[@]}"
fi
PYTHONPATH=$packages python -m pytest "$@"
