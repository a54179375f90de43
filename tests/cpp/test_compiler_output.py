"""Checks the compilers' messages and PTX, which cmake/record-compile.sh saved during the build. CTest runs this."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["BUILD_FOLDER"])
# The build folder may still hold the objects of deleted sources, so the current ones are taken from the commands.
OBJECTS = [
    BUILD / entry["output"]
    for entry in json.loads((BUILD / "compile_commands.json").read_bytes())
    if any(Path(entry["file"]).resolve().is_relative_to(CHECKOUT / name) for name in ("src", "tests", "benchmarks"))
]


def warnings_of(object_file):
    return re.findall(r"^.*(?:: warning: |ptxas warning).*", Path(f"{object_file}.log").read_text(), re.M)


def kernels_by_shared_memory(object_file):
    """Maps each kernel to the kinds of shared memory that it uses."""
    preamble, *kernels = Path(f"{object_file}.ptx").read_text().split(".entry ")
    declared = re.findall(r"^(\.extern )?[. \w]*\.shared .* ([\w$]+)(?:\[\d*\])?;", preamble + "".join(kernels), re.M)
    kinds = {name: "dynamic" if extern else "static" for extern, name in declared}
    return {
        kernel.split("(")[0]: {kind for name, kind in kinds.items() if re.search(rf"[ \[]{re.escape(name)}\b", kernel)}
        | ({"static"} if re.search(r"^\s+\.shared ", kernel, re.M) else set())
        for kernel in kernels
    }


def recorded(source, text, *compiler):
    source.write_text(text)
    command = [CHECKOUT / "cmake" / "record-compile.sh", *compiler, "-std=c++20", source, "-o", f"{source}.o"]
    return subprocess.run(command, capture_output=True, text=True)


def compile_kernel(folder, body, shared_bytes=0, bounds=""):
    text = f"""
        #include "kernels/cuda/launch.cuh"
        __global__ void {bounds} kernel(float* data) {{ {body} }}
        void start() {{ ampflash::cuda::launch<{shared_bytes}>(kernel, dim3(1), 32, {{}}, nullptr); }}
    """
    return recorded(folder / "kernel.cu", text, os.environ["NVCC"], "-arch=sm_86", "-cubin", f"-I{CHECKOUT / 'src'}")


def test_no_file_has_a_warning_or_a_register_spill():
    assert {file.suffixes[-2] for file in OBJECTS} == {".cpp", ".cu"}
    warnings = [f"{file.name}: {line}" for file in OBJECTS for line in warnings_of(file)]
    assert not warnings, "\n".join(warnings)


@pytest.mark.parametrize("cache", ["bf16", "int8"])
def test_attention_does_not_spill_on_an_h100(tmp_path, cache):
    """An H100's driver compiles the PTX, so the build's own messages do not show this."""
    (kernels,) = (file for file in OBJECTS if file.match(f"attention/kernels_{cache}.cu.o"))
    ptxas = Path(os.environ["NVCC"]).with_name("ptxas")
    command = [ptxas, "--gpu-name=sm_90", "--warn-on-spills", f"{kernels}.ptx", "-o", tmp_path / "kernels.cubin"]
    assert "spilled" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_no_kernel_has_both_static_and_dynamic_shared_memory():
    """A static_assert limits dynamic shared memory and ptxas limits static, but nothing limits their sum."""
    kernels = {}
    for file in OBJECTS:
        if file.name.endswith(".cu.o"):
            kernels |= kernels_by_shared_memory(file)
    assert {frozenset(kinds) for kinds in kernels.values()} >= {frozenset({"static"}), frozenset({"dynamic"})}
    assert [name for name, kinds in kernels.items() if len(kinds) > 1] == []


def test_a_kernel_with_both_is_noticed(tmp_path):
    body = "extern __shared__ float a[]; __shared__ float b[64]; b[threadIdx.x] = a[1]; __syncthreads(); *data = b[3];"
    assert compile_kernel(tmp_path, body).returncode == 0
    assert list(kernels_by_shared_memory(tmp_path / "kernel.cu.o").values()) == [{"static", "dynamic"}]


@pytest.mark.parametrize(("shared_bytes", "compiles"), [(101376, True), (101377, False)])
def test_shared_memory_past_the_limit_does_not_compile(tmp_path, shared_bytes, compiles):
    result = compile_kernel(tmp_path, "*data = 0;", shared_bytes)
    assert (result.returncode == 0, "101,376" in result.stderr) == (compiles, not compiles)


def test_a_kernel_that_spills_compiles_and_is_noticed(tmp_path):
    body = """
        float kept[128];
        _Pragma("unroll") for (int i = 0; i < 128; ++i) kept[i] = static_cast<volatile float*>(data)[i];
        _Pragma("unroll") for (int i = 0; i < 128; ++i) static_cast<volatile float*>(data)[i] = kept[127 - i];
    """
    assert compile_kernel(tmp_path, body, bounds="__launch_bounds__(1024)").returncode == 0
    assert "spilled" in warnings_of(tmp_path / "kernel.cu.o")[0]


def test_a_file_with_a_warning_compiles_and_is_noticed(tmp_path):
    assert recorded(tmp_path / "a.cpp", "void f() { int idle; }", os.environ["CXX"], "-Wall", "-c").returncode == 0
    assert "unused variable" in warnings_of(tmp_path / "a.cpp.o")[0]
