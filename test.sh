#!/usr/bin/env bash
# Builds ampflash with its tests, then runs the linters and the tests. GPU tests are skipped where there is no card.
set -euo pipefail
cd "$(dirname "$0")"
scripts/install.sh --tests
export PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # install.sh --tests leaves each package's bytecode to be written at its first import
export OMP_NUM_THREADS=1      # PyTorch's idle threads would spin on the cores that the other tests need
AMPFLASH_TEST_NCCL=$(python -c 'from ampflash.startup.devices import nccl_library; print(nccl_library())')
export AMPFLASH_TEST_NCCL
# The linters use what processor time the tests leave.
nice -n 19 scripts/lint.sh >build/lint.log 2>&1 &
linters=$!
trap 'wait; cat build/lint.log' EXIT
ctest --test-dir build/native --output-on-failure --parallel "$(nproc)"
scripts/test-latest.sh
pytest --numprocesses 2 --dist loadfile
wait $linters
