"""Runs clang-tidy on the files named, and compiles each header among them alone. `./dev lint` calls this."""

import concurrent.futures
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent
MPI_FLAGS = subprocess.run(["mpicxx", "-show"], check=True, stdout=subprocess.PIPE, text=True).stdout.split()
FLAGS = [
    "-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-I{ROOT}/tests",
    f'-DTESSERA_TEST_DIR="{ROOT}/tests"', "-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS",
    *(f"-isystem{flag[2:]}" for flag in MPI_FLAGS if flag.startswith("-I")),
]
NVCC = shutil.which("nvcc")


def needs_cuda(file):
    return re.search(r"cuda|nccl|thrust", str(file.relative_to(ROOT))) is not None


def flags_for(file):
    """CUDA code is checked as it is built for the doubles, on Thrust's host system."""
    if not needs_cuda(file):
        return FLAGS
    toolkit = pathlib.Path(NVCC).resolve().parent.parent / "include"
    return [*FLAGS, f"-I{ROOT}/tests/cuda/doubles/shadow", f"-isystem{toolkit}", f"-isystem{toolkit}/cccl",
            "-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP", "-DTESSERA_TEST_DOUBLES"]


def is_program(file):
    return re.search(r"^int main\(", file.read_text(), re.MULTILINE) is not None


def batch_of(file):
    """clang-tidy spends its time in the standard library and in templates that files share, so it takes many at once."""
    name = file.relative_to(ROOT)
    if name.suffix == ".hpp":
        kind = "headers"
    elif name.stem.endswith("_test") or (name.parts[1] == "support" and name.stem != "main"):
        kind = "op tests" if name.parts[1] == "ops" else "tests"
    elif name.parts[0] == "examples" and is_program(file):
        kind = "examples"
    else:
        kind = str(name)
    return f"{kind}, for Cuda" if needs_cuda(file) else kind


def joined(files):
    """One source for `files`. A program goes into a namespace of its own, after the headers that it includes."""
    lines = []
    for index, file in enumerate(files):
        include = f'#include "{file}"  // NOLINT(bugprone-suspicious-include)'
        if not is_program(file):
            lines.append(include)
            continue
        for directive in re.findall(r"^#(?:include|if|el|endif).*", file.read_text(), re.MULTILINE):
            beside = re.sub(r'"(.*)"', lambda path: f'"{file.parent / path[1]}"' if (file.parent / path[1]).exists() else path[0], directive)
            lines.append(f"{beside}  // NOLINT(readability-duplicate-include)")
        lines += [f"namespace program_{index} {{", include, "}"]
    return "\n".join(lines) + "\n"


def passes(name, command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(f"dev: {name} fails:\n{result.stdout}", flush=True)
    return result.returncode == 0


def main():
    files = [pathlib.Path(name) for name in sys.argv[1:]]
    if not NVCC and any(map(needs_cuda, files)):
        print("dev: there is no nvcc, so the CUDA code is checked for its format only")
        files = [file for file in files if not needs_cuda(file)]
    batches = {}
    for file in files:
        batches.setdefault(batch_of(file), []).append(file)

    with tempfile.TemporaryDirectory() as scratch:
        checks = {}
        for name, batch in sorted(batches.items(), key=lambda item: -len(item[1])):
            source, flags = batch[0], flags_for(batch[0])
            if len(batch) > 1 or source.suffix == ".hpp":
                source = pathlib.Path(scratch, f"batch_{len(checks)}.cpp")
                source.write_text(joined(batch))
                flags = [*flags, "-Wno-return-type"] if is_program(batch[0]) else flags  # Its `main` is none now.
            checks[f"clang-tidy on {name}"] = ["clang-tidy-19", "--quiet", f"--config-file={ROOT}/.clang-tidy", source, "--", *flags]
        for file in (file for file in files if file.suffix == ".hpp"):
            alone = ["clang++-19", *flags_for(file), "-fsyntax-only", "-include", file, "-x", "c++", os.devnull]
            checks[f"compiling {file.relative_to(ROOT)} alone"] = alone
        with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            sys.exit(0 if all(list(pool.map(passes, checks, checks.values()))) else 1)


main()
