"""Checks that every kernel fits an RTX 3090's shared memory, without a GPU. CTest runs this.

A static_assert limits dynamic shared memory, and ptxas limits static shared memory to 48 KB. That bounds the total only
if no kernel has both.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src"
FLAGS = [flag for flag in os.environ["STRICT_FLAGS"].split() if not flag.startswith("--keep")]


def kernels_by_shared_memory(ptx):
    """Maps each kernel to the kinds of shared memory that it uses."""
    preamble, *kernels = re.split(r"\.entry ", ptx)
    declared = re.findall(r"^(\.extern )?[. \w]*\.shared .* ([\w$]+)(?:\[\d*\])?;", preamble + "".join(kernels), re.M)
    kinds = {name: "dynamic" if extern else "static" for extern, name in declared}
    return {
        kernel.split("(")[0]: {kind for name, kind in kinds.items() if re.search(rf"[ \[]{re.escape(name)}\b", kernel)}
        | ({"static"} if re.search(r"^\s+\.shared ", kernel, re.M) else set())
        for kernel in kernels
    }


def compile_kernel(folder, body, shared_bytes=0, bounds=""):
    source = folder / "kernel.cu"
    source.write_text(f"""
        #include "kernels/cuda/launch.cuh"
        __global__ void {bounds} kernel(float* data) {{ {body} }}
        void start() {{ ampflash::cuda::launch<{shared_bytes}>(kernel, dim3(1), 32, {{}}, nullptr); }}
    """)
    command = [os.environ["NVCC"], "-std=c++20", "-arch=sm_86", f"-I{SOURCES}", *FLAGS, "--keep", "-cubin", source]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_no_kernel_has_both_static_and_dynamic_shared_memory():
    kernels = {}
    for path in Path(os.environ["PTX_FOLDER"]).glob("*.ptx"):
        kernels |= kernels_by_shared_memory(path.read_text())
    assert {frozenset(kinds) for kinds in kernels.values()} >= {frozenset({"static"}), frozenset({"dynamic"})}
    assert [name for name, kinds in kernels.items() if len(kinds) > 1] == []


def test_a_kernel_with_both_is_noticed(tmp_path):
    body = "extern __shared__ float a[]; __shared__ float b[64]; b[threadIdx.x] = a[1]; __syncthreads(); *data = b[3];"
    assert compile_kernel(tmp_path, body).returncode == 0
    assert list(kernels_by_shared_memory((tmp_path / "kernel.ptx").read_text()).values()) == [{"static", "dynamic"}]


@pytest.mark.parametrize(("shared_bytes", "compiles"), [(101376, True), (101377, False)])
def test_shared_memory_past_the_limit_does_not_compile(tmp_path, shared_bytes, compiles):
    result = compile_kernel(tmp_path, "*data = 0;", shared_bytes)
    assert (result.returncode == 0, "101,376" in result.stderr) == (compiles, not compiles)


def test_a_kernel_that_spills_does_not_compile(tmp_path):
    body = """
        float kept[128];
        _Pragma("unroll") for (int i = 0; i < 128; ++i) kept[i] = static_cast<volatile float*>(data)[i];
        _Pragma("unroll") for (int i = 0; i < 128; ++i) static_cast<volatile float*>(data)[i] = kept[127 - i];
    """
    result = compile_kernel(tmp_path, body, bounds="__launch_bounds__(1024)")
    assert result.returncode != 0
    assert "spilled" in result.stderr
