"""Compiles each header among the files named by itself. `./dev lint` calls this.

A header starts from the precompiled form of the largest one that it includes in any case, which shows it nothing that it
would not have seen, and saves most of the parsing.
"""

import concurrent.futures
import functools
import os
import pathlib
import re
import subprocess
import sys
import tempfile

from flags import ROOT, checkable, flags_for, needs_cuda, passes


@functools.cache
def included_by(file):
    """All that `file` includes outside any `#if`, at any depth: ours as paths, others' as names."""
    found = set()
    text = re.sub(r"^#if.*?^#endif", "", file.read_text(), flags=re.MULTILINE | re.DOTALL)
    for name in re.findall(r'^#include [<"](.*)[>"]', text, re.MULTILINE):
        paths = [(folder / name).resolve() for folder in (file.parent, ROOT / "include", ROOT / "tests")]
        path = next((path for path in paths if path.is_file() and path.suffix == ".hpp"), None)
        found |= {path, *included_by(path)} if path else {name}
    return found


def size(file):
    return len(included_by(file)), file


def main():
    headers = sorted((file for file in checkable(sys.argv[1:]) if file.suffix == ".hpp"), key=size)
    bases = {}
    for file in headers:
        usable = [other for other in included_by(file) & set(headers) if needs_cuda(file) or not needs_cuda(other)]
        bases[file] = max(usable, key=size, default=None)
    results = {}

    def check(file, scratch):
        precompiled = lambda header: pathlib.Path(scratch, f"{headers.index(header)}.pch")
        command = ["clang++-19", *flags_for(file), "-fpch-instantiate-templates", "-x", "c++-header", file]
        command += ["-o", precompiled(file)] if file in bases.values() else ["-fsyntax-only"]
        # The shortcut has the last word only on success: it loses macros that CUDA's headers push and pop.
        if bases[file] and results[bases[file]].result():
            if subprocess.run([*command, "-include-pch", precompiled(bases[file])], capture_output=True).returncode == 0:
                return True
        return passes(f"compiling {file.relative_to(ROOT)} alone", command)

    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for file in headers:  # A base is smaller than the headers that start from it, so it comes first.
            results[file] = pool.submit(check, file, scratch)
        sys.exit(0 if all([result.result() for result in results.values()]) else 1)


main()
