"""Runs clang-tidy on the files named. `./dev lint` calls this."""

import concurrent.futures
import os
import pathlib
import re
import sys
import tempfile

from flags import ROOT, THOROUGH, checkable, flags_for, needs_cuda, passes

sys.path.append(str(ROOT / "cmake"))
from join_programs import includes

# clang-tidy still reads such a case, but not the thousands of instantiations that it would cause.
CASES_AS_TEMPLATES = [
    "#include <doctest/doctest.h>",
    "#undef TEST_CASE",
    "#define TEST_CASE(...) template <class> void DOCTEST_ANONYMOUS(test_case_)()",
]


def is_program(file):
    """Whether the file has names outside any namespace of its own."""
    return file.suffix == ".cpp" and not file.stem.endswith("_test") and file.parent.name not in ("support", "doubles")


def batch_of(file):
    """clang-tidy spends its time in the standard library and in templates that files share, so it takes many at once."""
    name = file.relative_to(ROOT)
    unjoinable = r"^(#define (DOCTEST|TESSERA)|namespace tessera|extern .C.)" if is_program(file) else r"^#define DOCTEST"
    if re.search(unjoinable, file.read_text(), re.MULTILINE):
        kind = str(name)
    elif name.parts[0] in ("examples", "benchmarks") or is_program(file):
        kind = "programs"
    elif name.parts[:2] == ("tests", "ops"):
        kind = "op tests"  # Their helpers have the names of those in <tessera/testing.hpp>.
    elif file.suffix == ".cpp" and name.parent.name == "doubles" and not name.stem.endswith("_test"):
        kind = "doubles"
    else:
        kind = "headers and tests"
    return f"{kind}, for Cuda" if needs_cuda(file) else kind


def joined(files):
    """One source for `files`."""
    lines = []
    if not THOROUGH and any(file.stem.endswith("_test") for file in files):
        lines += CASES_AS_TEMPLATES
    for index, file in enumerate(files):
        include = f'#include "{file}"'
        lines += [*includes(file), f"namespace program_{index} {{", include, "}"] if is_program(file) else [include]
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
            if not THOROUGH and any(file.stem.endswith("_test") for file in batch):
                # With CASES_AS_TEMPLATES the cases' helpers look unused. The build reports those that are.
                flags = [*flags, "-Wno-unused-function", "-Wno-unneeded-internal-declaration"]
            checks[f"clang-tidy on {name}"] = ["clang-tidy-19", "--quiet", f"--config-file={ROOT}/.clang-tidy", source, "--", *flags]
        with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            sys.exit(0 if all(list(pool.map(passes, checks, checks.values()))) else 1)


main()
