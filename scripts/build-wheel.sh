#!/usr/bin/env bash
# Builds the sdist and, from it, the release wheel for $PYTHON (default python3), into dist/.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/tools"
export PATH=$scratch/tools/bin:$PATH
pip install --quiet auditwheel build patchelf

python -m build --outdir "$scratch/built"
# Refuses a wheel that needs a newer glibc or libstdc++ than Ubuntu 22.04 has.
auditwheel repair --plat manylinux_2_35_x86_64 --wheel-dir dist "$scratch"/built/*.whl
cp "$scratch"/built/*.tar.gz dist
