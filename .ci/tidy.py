"""Runs clang-tidy on the files named. `./dev lint` calls this."""

import concurrent.futures
import os
import pathlib
import re
import sys
import tempfile

from flags import ROOT, checkable, flags_for, needs_cuda, passes

sys.path.append(str(ROOT / "cmake"))
from join_programs import enclosed


def is_program(file):
    """Whether the file has names outside any namespace of its own."""
    has_main = re.search(r"^int main\(", file.read_text(), re.MULTILINE) is not None
    return has_main or file.parent.name == "rejections"


def batch_of(file):
    """clang-tidy spends its time in the standard library and in templates that files share, so it takes many at once."""
    name = file.relative_to(ROOT)
    if is_program(file) and re.search(r"^(#define DOCTEST|namespace tessera)", file.read_text(), re.MULTILINE):
        kind = str(name)  # It would not compile inside another namespace.
    elif name.parts[0] in ("examples", "benchmarks") or is_program(file):
        kind = "programs"
    elif name.parts[:2] == ("tests", "ops"):
        kind = "op tests"
    elif name.suffix == ".hpp" or name.stem.endswith("_test") or (name.parts[1] == "support" and name.stem != "main"):
        kind = "headers and tests"
    elif name.parent.name == "doubles":
        kind = "doubles"
    else:
        kind = str(name)
    return f"{kind}, for Cuda" if needs_cuda(file) else kind


def joined(files):
    """One source for `files`."""
    lines = []
    for index, file in enumerate(files):
        lines += enclosed(file, f"program_{index}") if is_program(file) else [f'#include "{file}"']
    return "".join(f"{line}  // NOLINT(bugprone-suspicious-include,readability-duplicate-include)\n" for line in lines)


def main():
    batches = {}
    for file in checkable(sys.argv[1:]):
        batches.setdefault(batch_of(file), []).append(file)

    with tempfile.TemporaryDirectory() as scratch:
        checks = {}
        for name, batch in sorted(batches.items(), key=lambda item: -len(item[1])):
            source, flags = batch[0], flags_for(batch[0])
            if len(batch) > 1 or source.suffix == ".hpp":
                source = pathlib.Path(scratch, f"batch_{len(checks)}.cpp")
                source.write_text(joined(batch))
                flags = [*flags, "-Wno-return-type"] if any(map(is_program, batch)) else flags  # Its `main` is none now.
            checks[f"clang-tidy on {name}"] = ["clang-tidy-19", "--quiet", f"--config-file={ROOT}/.clang-tidy", source, "--", *flags]
        with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            sys.exit(0 if all(list(pool.map(passes, checks, checks.values()))) else 1)


main()
