#!/usr/bin/env bash
# A compiler launcher. It runs the given command, and saves the compiler's messages in OBJECT.log and a CUDA file's PTX
# in OBJECT.ptx. The tests fail on the warnings in those logs, so a build without -Werror serves both users and tests.
set -euo pipefail

command=("$@")
until [[ $1 == -o ]]; do shift; done
object=$2

if [[ $object == *.cu.o ]]; then
  intermediates=$(mktemp -d)
  trap 'rm -rf "$intermediates"' EXIT
  command+=(-Xptxas=--warn-on-spills --keep --keep-dir="$intermediates")
fi
LC_ALL=C "${command[@]}" 2>&1 | tee "$object.log" >&2
if [[ $object == *.cu.o ]]; then
  cat "$intermediates"/*.ptx >"$object.ptx"
fi
