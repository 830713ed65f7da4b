"""Writes a section's figures into the manual, between `<!-- bench: SECTION -->` and `<!-- /bench -->`."""

import re
import sys

import chart
import report

BLOCK = re.compile(r"^<!-- bench: (\w+) -->\n(.*?)^<!-- /bench -->$", re.S | re.M)


def replace(page, section, text):
    old = page.read_text(encoding="utf-8")
    if section not in dict(BLOCK.findall(old)):
        sys.exit(f"{page} has no place for {section}. Add the lines <!-- bench: {section} --> and <!-- /bench -->.")
    new = f"<!-- bench: {section} -->\n{text}\n<!-- /bench -->"
    page.write_text(BLOCK.sub(lambda block: new if block[1] == section else block[0], old), encoding="utf-8")


def write(root, section, rows, machine, command):
    """Replaces the section's table, its sentence in the README if it has one, and for training the chart."""
    replace(root / "docs/performance.md", section, f"\n{report.TABLES[section](rows)}\n\n<sub>{machine}. `{command}`</sub>\n")
    if section in report.HEADLINES:
        replace(root / "README.md", section, report.HEADLINES[section](rows))
    if section == "training":
        (root / "docs/resnet50.svg").write_text(chart.draw(rows, machine), encoding="utf-8")


def from_other_machines(root, machine):
    """The sections whose tables `machine` did not measure."""
    blocks = BLOCK.findall((root / "docs/performance.md").read_text(encoding="utf-8"))
    return [section for section, text in blocks if f"<sub>{machine}. " not in text]
