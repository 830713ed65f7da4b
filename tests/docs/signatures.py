"""Checks that docs/signatures.md is what PROGRAM prints, and that it names every op. With --write, it refreshes the page.

Usage: signatures.py PROGRAM [--write]
"""

import pathlib
import re
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/signatures.md"
DETAIL = re.compile(r"^namespace ((?:tessera::)?(?:detail|kit)) \{$.*?^\}  // namespace \1$", re.S | re.M)
# At namespace scope, a definition is the only thing that starts in the first column and has a name before "(".
FUNCTION = re.compile(r"^(?!template|namespace)(?:\w[^\n/]*? )?([a-z][a-z0-9_]*)\(", re.M)


def public_ops():
    for header in sorted((ROOT / "include/tessera/ops").glob("*.hpp")):
        for name in sorted(set(FUNCTION.findall(DETAIL.sub("", header.read_text(encoding="utf-8"))))):
            yield header.name, name


def main():
    program = sys.argv[1]
    printed = subprocess.run([program], check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    ops = list(public_ops())
    faults = [
        f"{name} of ops/{header} has no row. Add one to tests/docs/signatures.cpp"
        for header, name in ops
        if not re.search(rf"^\| [^|]*`{name}[`(<]", printed, re.M)
    ]
    if not ops:
        faults.append("No op was found in include/tessera/ops. Mend FUNCTION in tests/docs/signatures.py")
    if "--write" in sys.argv:
        PAGE.write_text(printed, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != printed:
        faults.append(f"docs/signatures.md is out of date. Run: python3 tests/docs/signatures.py {program} --write")
    sys.exit("\n".join(faults) or None)


main()
