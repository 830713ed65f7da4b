"""Writes one source, the first argument, that holds the programs after it, each given as NAME=FILE.

Compilers and clang-tidy spend most of their time in the templates that programs share, so they take many at once. Each
program gets a namespace of its own, and `int run_NAME(int argc, char** argv)` runs it.
"""

import pathlib
import re
import sys


def includes(file):
    """The lines that include the program's headers, which must stay outside its namespace."""

    def locate(include):
        beside = file.parent / include[1]
        return f'"{beside}"' if beside.exists() else include[0]

    directives = re.findall(r"^#(?:include|if|el|endif).*", file.read_text(), re.MULTILINE)
    return [re.sub(r'"(.*)"', locate, directive) for directive in directives]


def runnable(name, file):
    """The lines of one program. In a namespace `main` is an ordinary function, so it gains a `return`."""
    text = re.sub(r"^#include.*", "", file.read_text(), flags=re.MULTILINE)
    main = re.search(r"^int main\((\))?(.*\}$|(?s:.*?)^\}$)", text, re.MULTILINE)
    if not main:
        sys.exit(f"{file} has no line that starts with `int main(`, or none with only the brace that ends it.")
    text = text[: main.start()] + re.sub(r"(?m)^\} catch|\}\Z", r"return 0; \g<0>", main[0]) + text[main.end() :]
    call = "(int, char**) { return program_%s::main(); }" if main[1] else "(int c, char** v) { return program_%s::main(c, v); }"
    return [*includes(file), f"namespace program_{name} {{", f'#line 1 "{file}"', text, "}", f"int run_{name}{call % name}"]


if __name__ == "__main__":
    programs = [argument.split("=", 1) for argument in sys.argv[2:]]
    lines = [line for name, file in programs for line in runnable(name, pathlib.Path(file))]
    pathlib.Path(sys.argv[1]).write_text("\n".join(lines) + "\n")
