"""Prints one source that holds the programs named, each in a namespace of its own.

nvcc and clang-tidy spend most of their time in the headers that programs share, so both take many at once.
"""

import pathlib
import re
import sys


def enclosed(file, namespace):
    """The lines that include the program `file` in `namespace`, after its own headers, which must stay outside."""

    def locate(include):
        beside = file.parent / include[1]
        return f'"{beside}"' if beside.exists() else include[0]

    directives = re.findall(r"^#(?:include|if|el|endif).*", file.read_text(), re.MULTILINE)
    lines = [re.sub(r'"(.*)"', locate, directive) for directive in directives]
    return [*lines, f"namespace {namespace} {{", f'#include "{file}"', "}"]


if __name__ == "__main__":
    for index, name in enumerate(sys.argv[1:]):
        print(*enclosed(pathlib.Path(name), f"program_{index}"), sep="\n")
