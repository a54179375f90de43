#!/usr/bin/env bash
# Builds ampflash and installs it into .venv, unless that is up to date. With --tests, also builds the C++ tests, with
# warnings and register spills as errors, and installs what the tests and linters need.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "ampflash: $1" >&2
  exit 1
}

mode=serve
[[ ${1:-} == --tests ]] && mode=tests
stamp=.venv/installed-$mode
if [[ -e $stamp && -z $(find src tests/cpp benchmarks/*.cpp scripts CMakeLists.txt pyproject.toml -newer "$stamp") ]]; then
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
python -m pip install --quiet 'pip>=23.1' 'cmake>=3.28' ninja 'scikit-build-core>=1.0' 'nanobind>=3.0'

# Leaves what nvcc said in $complaint.
nvcc_works() {
  mkdir -p build
  printf '#include <cmath>\n__global__ void trial(float* x) { *x = rsqrtf(*x); }\n' >build/trial.cu
  complaint=$("$nvcc" ${CUDAHOSTCXX:+-ccbin "$CUDAHOSTCXX"} -std=c++20 -c build/trial.cu -o build/trial.o 2>&1)
}

# Driver 580 cannot load what a newer toolkit makes, so any other nvcc is passed over.
nvcc=$(command -v nvcc || true)
if [[ -z $nvcc || $("$nvcc" --version) != *"release 13.0,"* ]] || ! nvcc_works; then
  pip install --quiet nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
  toolkit=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia/cu13
  nvcc=$toolkit/bin/nvcc
  if ! nvcc_works && [[ $complaint == *rsqrt* ]]; then
    # glibc 2.42 declares rsqrt and rsqrtf noexcept, and CUDA 13.0 does not. Only the copy in .venv is changed.
    sed -i -E 's/\b((double +rsqrt\((const )?double|float +rsqrtf\((const )?float) [ax]\))([;)])/\1 noexcept\5/' \
      "$toolkit"/include/crt/math_functions.{h,hpp}
  fi
  nvcc_works || fail "CUDA 13.0's nvcc cannot use this machine's C++ compiler or headers: \
$(grep -m 1 -iE 'error|fatal' <<<"$complaint" || echo "${complaint%%$'\n'*}")
It needs a g++ that has C++20 and is no newer than 15. Install one, and name it: \
CXX=g++-14 CUDAHOSTCXX=g++-14 ./run.sh"
fi

# The sm_86 code also runs on sm_89, and newer cards compile the PTX. Only an A100 needs more.
gencode='arch=compute_86,code=sm_86;arch=compute_86,code=compute_86'
if nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x 8.0 >/dev/null; then
  gencode+=';arch=compute_80,code=sm_80'
fi

package=.
tests=OFF
[[ $mode == tests ]] && package='.[test,lint]' tests=ON
pip install --quiet --no-build-isolation --editable "$package" -Cbuild-dir="build/$mode" \
  -Ccmake.define.CMAKE_CUDA_COMPILER="$nvcc" -Ccmake.define.AMPFLASH_GENCODE="$gencode" \
  -Ccmake.define.AMPFLASH_TESTS=$tests -Ccmake.define.AMPFLASH_STRICT=$tests
touch "$stamp"
