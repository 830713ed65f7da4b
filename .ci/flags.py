"""How clang compiles a file of ours without a build."""

import os
import pathlib
import re
import shutil
import subprocess

ROOT = pathlib.Path(__file__).resolve().parent.parent
NVCC = shutil.which("nvcc")
THOROUGH = bool(os.environ.get("TESSERA_TEST_THOROUGH"))  # No shortcuts. `.ci/slow lint` sets it.
MPI_FLAGS = subprocess.run(["mpicxx", "-show"], check=True, stdout=subprocess.PIPE, text=True).stdout.split()
FLAGS = [
    "-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-I{ROOT}/tests",
    f'-DTESSERA_TEST_DIR="{ROOT}/tests"', "-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS", "-isystem/usr/include/nifti", "-DWITH_NIFTI",
    *(f"-isystem{flag[2:]}" for flag in MPI_FLAGS if flag.startswith("-I")),
]


def needs_cuda(file):
    return re.search(r"cuda|cudnn|nccl|thrust", str(file.relative_to(ROOT))) is not None


def flags_for(file):
    """CUDA code is checked as it is built for the doubles, on Thrust's host system."""
    if not needs_cuda(file):
        return FLAGS
    toolkit = pathlib.Path(NVCC).resolve().parent.parent / "include"
    return [*FLAGS, f"-I{ROOT}/tests/cuda/doubles/shadow", f"-isystem{toolkit}", f"-isystem{toolkit}/cccl",
            "-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP", "-DTESSERA_TEST_DOUBLES"]


def checkable(names):
    """The files named, less those that need a CUDA toolkit which is not here."""
    files = [pathlib.Path(name).resolve() for name in names]
    return [file for file in files if NVCC or not needs_cuda(file)]


def passes(name, command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(f"dev: {name} fails:\n{result.stdout}", flush=True)
    return result.returncode == 0
