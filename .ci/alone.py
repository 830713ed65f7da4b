"""Checks that each header among the files named compiles by itself. `./dev lint` calls this.

Many headers are first compiled in one go, as clang's submodules, of which each sees only those of ours that it includes.
Only those that clang objects to are then compiled by themselves. In that one go all of them see the headers of the
system and of other libraries, so it cannot tell if one of those is missing. TESSERA_TEST_THOROUGH turns it off.
"""

import concurrent.futures
import functools
import os
import pathlib
import re
import subprocess
import sys
import tempfile

from flags import ROOT, THOROUGH, checkable, flags_for, needs_cuda, passes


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


def suspects(headers):
    """Those of `headers`, which take the same flags, that may not compile alone."""
    if THOROUGH or len(headers) < 8:
        return headers
    others = sorted({name for file in headers for name in included_by(file) if isinstance(name, str)})
    ours = [file for folder in ("include", "tests", "examples", "benchmarks") for file in (ROOT / folder).rglob("*.hpp")]
    with tempfile.TemporaryDirectory() as scratch:
        modules = pathlib.Path(scratch, "module.modulemap")
        entries = "".join(f'module m{index} {{ header "{file}" export * }}\n' for index, file in enumerate(ours))
        modules.write_text(f"module ours {{\n{entries}}}\n")
        source = "".join(f"#include <{name}>\n" for name in [*others, *headers])
        command = ["clang++-19", *flags_for(headers[0]), f"-fmodule-map-file={modules}", "-fmodule-name=ours", "-Xclang",
                   "-fmodules-local-submodule-visibility", "-ferror-limit=0", "-fsyntax-only", "-x", "c++", "-"]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode == 0:
        return []
    named = [file for file in headers if f"{file}:" in result.stderr]
    return named if named and result.returncode == 1 and "fatal error" not in result.stderr else headers


def compiles_alone(file):
    command = ["clang++-19", *flags_for(file), "-fsyntax-only", "-x", "c++-header", file]
    return passes(f"compiling {file.relative_to(ROOT)} alone", command)


def main():
    headers = [file for file in checkable(sys.argv[1:]) if file.suffix == ".hpp"]
    groups = [[file for file in headers if needs_cuda(file) == cuda] for cuda in (False, True)]
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        files = [file for group in pool.map(suspects, groups) for file in group]
        sys.exit(0 if all(list(pool.map(compiles_alone, files))) else 1)


main()
