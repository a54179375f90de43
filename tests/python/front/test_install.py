"""How install.sh settles on an nvcc. pip is a stand-in, and the wheels are a copy of the toolkit at hand."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import CHECKOUT

# What glibc 2.42 declares.
NEW_GLIBC = """#include_next <bits/mathcalls.h>
__MATHCALL (rsqrt,, (_Mdouble_ __x));
"""


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def install(tmp_path):
    wheels = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin", "nvcc")
    nvcc = wheels if wheels.exists() else shutil.which("nvcc")
    if nvcc is None or "release 13.0," not in subprocess.check_output([nvcc, "--version"], text=True):
        pytest.skip("needs CUDA 13.0's nvcc")
    source = Path(nvcc).resolve().parents[1]
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    venv.create(tmp_path / ".venv", symlinks=True)
    (packages,) = (tmp_path / ".venv" / "lib").glob("*/site-packages")
    (packages / "pip.py").touch()
    write_program(tmp_path / ".venv" / "bin" / "pip", 'echo "$@"')
    toolkit = packages / "nvidia" / "cu13"
    shutil.copytree(source / "include" / "crt", toolkit / "include" / "crt")
    shutil.copy(source / "include" / "cuda_runtime.h", toolkit / "include")  # which looks beside itself for crt/
    (toolkit / "bin").mkdir()
    write_program(toolkit / "bin" / "nvcc", f'exec {nvcc} -I {toolkit}/include "$@"')

    def run(**variables):
        path = os.pathsep.join([str(source / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path} | variables
        return subprocess.run([tmp_path / "scripts" / "install.sh"], capture_output=True, text=True, env=environment)

    return run


def test_headers_that_clash_with_glibc_are_patched_in_the_venv(install, tmp_path):
    (tmp_path / "glibc" / "bits").mkdir(parents=True)
    (tmp_path / "glibc" / "bits" / "mathcalls.h").write_text(NEW_GLIBC)
    result = install(CPLUS_INCLUDE_PATH=str(tmp_path / "glibc"))
    assert result.returncode == 0, result.stderr
    assert f"CMAKE_CUDA_COMPILER={tmp_path}/.venv/" in result.stdout


def test_a_compiler_that_is_too_new_ends_with_one_message(install, tmp_path):
    compiler = write_program(tmp_path / "g++-16", 'exec g++ -U__GNUC__ -D__GNUC__=16 "$@"')
    result = install(CUDAHOSTCXX=str(compiler))
    assert (result.returncode, result.stderr.count("ampflash: ")) == (1, 1)
    assert "unsupported GNU version" in result.stderr
    assert "CUDAHOSTCXX=" in result.stderr
    assert "--editable" not in result.stdout
