"""Checks that the manual has a place for each figure of `./dev bench`, and that a section replaces only its own."""

import pathlib
import shutil
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[2]
sys.dont_write_bytecode = True
sys.path.insert(0, str(ROOT / "benchmarks"))

import cpu_sections
import harness
import pages
import report


def blocks(root):
    return {(page, section): text for page in ["README.md", "docs/performance.md"]
            for section, text in pages.BLOCK.findall((root / page).read_text(encoding="utf-8"))}


def case(**times):
    return harness.with_ratios({side: {"ms": ms, "spread": 0.05, "peak_mb": ms, "growth_mb": 0} for side, ms in times.items()})


before = blocks(ROOT)
assert set(report.TABLES) == set(cpu_sections.SECTIONS)
assert set(before) == {("docs/performance.md", name) for name in report.TABLES} | {("README.md", name) for name in report.HEADLINES}

with tempfile.TemporaryDirectory() as folder:
    copy = pathlib.Path(folder)
    shutil.copytree(ROOT / "docs", copy / "docs")
    shutil.copy(ROOT / "README.md", copy)

    # Known figures first, since the real ones may equal those below.
    pages.write(copy, "gpt", {"1 rank": case(tessera=100, MKL=900, oneDNN=900)}, "a test machine", "a command")
    before = before | {key: text for key, text in blocks(copy).items() if key[1] == "gpt"}
    pages.write(copy, "gpt", {"1 rank": case(tessera=100, MKL=300, oneDNN=120), "2 ranks": case(tessera=100, MKL=150, oneDNN=200)},
                "a test machine", "a command")
    after = blocks(copy)
    assert {key for key in before if before[key] != after[key]} == {("README.md", "gpt"), ("docs/performance.md", "gpt")}
    assert "1.2 to 1.5 times" in after["README.md", "gpt"], "the headline is against the faster peer"
    assert all(words in after["docs/performance.md", "gpt"] for words in ["300 ±5%", "3.00", "a test machine", "a command"])
    assert set(pages.from_other_machines(copy, "a test machine")) == set(report.TABLES) - {"gpt"}
    assert (copy / "docs/resnet50.svg").read_bytes() == (ROOT / "docs/resnet50.svg").read_bytes()

    row = {"ranks": 1, "batch": 8, "images": 8, "peak_gflops": 200, "share_of_peak": 0.9, **case(tessera=1000, best=1400, stock=2000)}
    pages.write(copy, "training", [row], "a test machine", "a command")
    assert all(words in blocks(copy)["README.md", "training"] for words in ["**1.4 times", "batch 8 in 50%"])
    assert "1.40×" in (copy / "docs/resnet50.svg").read_text(encoding="utf-8")
