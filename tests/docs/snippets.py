"""Checks that the manual quotes programs that CI runs. With --write, it brings the quotes up to date.

A line `<!-- from: FILE -->` or `<!-- from: FILE#NAME -->` stands before each quote. In C++, NAME is the part between
two `// [NAME]` lines; in an .expected file, it is the section under `== NAME`. Every C++ block must be such a quote.
"""

import pathlib
import re
import sys
import textwrap

ROOT = pathlib.Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^(?:<!-- from: (?P<source>.*?) -->\n)?```(?P<language>\w*)\n(?P<body>.*?)^```$", re.S | re.M)


def cut(source):
    path, _, name = source.partition("#")
    text = (ROOT / path).read_text()
    if not name:
        return text
    name = re.escape(name)
    pattern = rf"^== {name}\n(.*?)(?=^== |\Z)" if path.endswith(".expected") else rf"// \[{name}\]\n(.*?)^ *// \[{name}\]"
    found = re.search(pattern, text, re.S | re.M)
    if not found:
        sys.exit(f"{source}: no such part")
    return textwrap.dedent(found[1])


def main():
    faults = []
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:

        def refresh(block):
            if not block["source"]:
                if block["language"] == "cpp":
                    faults.append(f"{page.name}: this C++ is not quoted from a program: {block['body'].splitlines()[0]}")
                return block[0]
            return f"<!-- from: {block['source']} -->\n```{block['language']}\n{cut(block['source'])}```"

        old = page.read_text()
        new = BLOCK.sub(refresh, old)
        if "--write" in sys.argv:
            page.write_text(new)
        elif new != old:
            faults.append(f"{page.name}: a quote is out of date. Run ./dev format")
    sys.exit("\n".join(faults) or None)


main()
