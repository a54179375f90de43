#!/usr/bin/env bash
# Builds ampflash and installs it into .venv, unless that is up to date. With --tests, also builds the C++ tests, and
# installs what the tests and linters need. Both ways use one folder and the same flags, so no file is compiled twice.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "ampflash: $1" >&2
  exit 1
}

if [[ ${1:-} == --tests ]]; then
  stamps=(.venv/installed-tests .venv/installed-serve)
  wanted=('.[test,lint]' --no-compile -Ccmake.define.AMPFLASH_TESTS=ON)
else
  stamps=(.venv/installed-serve)
  # AMPFLASH_TESTS keeps its cached value, because turning it off would make Ninja forget the tests' objects.
  wanted=(. -Cbuild.targets=_native)
fi
inputs=(src tests/cpp benchmarks/*.cpp scripts/install.sh cmake CMakeLists.txt pyproject.toml)
if [[ -e ${stamps[0]} && -z $(find "${inputs[@]}" -newer "${stamps[0]}") ]]; then
  exit 0
fi

python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "python3 must be version 3.10 or newer."
command -v "${CXX:-g++}" >/dev/null || fail "a C++20 compiler is needed: sudo apt install g++"
if [[ ! -x .venv/bin/pip ]]; then
  python3 -m venv .venv || fail "could not create .venv: sudo apt install python3-venv"
fi
export PATH=$PWD/.venv/bin:$PATH
python -c 'import pathlib, sysconfig; assert pathlib.Path(sysconfig.get_path("include"), "Python.h").exists()' \
  2>/dev/null || fail "Python's headers are needed: sudo apt install python3-dev"

echo "Installing ampflash into .venv. The first build takes a few minutes." >&2
# Install the build's requirements here, because pip's isolated builds would recompile everything after each change.
python -m pip install --quiet 'pip>=23.1' scikit-build-core
python -m scikit_build_core.build requires | python -c 'import json, sys; print(*json.load(sys.stdin), sep="\n")' |
  pip install --quiet --requirement /dev/stdin

# The sm_86 code also runs on sm_89, and newer cards compile the PTX. Only an A100 needs more.
gencode='arch=compute_86,code=sm_86;arch=compute_86,code=compute_86'
if nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x 8.0 >/dev/null; then
  gencode+=';arch=compute_80,code=sm_80'
fi

# The stamps get the time at which the build began, so that a file edited during the build counts as changed.
began=$(date +@%s.%N)
pip install --quiet --no-build-isolation --editable "${wanted[@]}" -Cbuild-dir=build/native \
  -Ccmake.define.AMPFLASH_GENCODE="$gencode" -Ccmake.define.AMPFLASH_RECORD=ON || {
  rm -f build/native/CMakeCache.txt # the cached compiler would override a different CXX on the next try
  exit 1
}
touch --date="$began" "${stamps[@]}"
