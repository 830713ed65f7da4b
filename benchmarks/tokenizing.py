"""The section that times the tokenizer beside Hugging Face's."""

import itertools
import os
import pathlib
import subprocess
import sys
import tempfile

from harness import BEST, HERE, with_ratios
from workers import summary

TINY = HERE.parent / "tests/text/tokenizers/smollm2"
# As one string the peer takes over 100 bytes for each of the text's, so that case is smaller.
CASES = {"100 MB of lines": (100, []), "5 MB as one string": (5, ["--whole"])}


def write_corpus(path, megabytes):
    """The paragraphs of the manual and of the headers, one on each line, over and over."""
    sources = sorted([*HERE.parent.glob("docs/*.md"), *HERE.parent.glob("include/**/*.hpp")])
    lines = [part.replace("\n", " ").encode() + b"\n"
             for source in sources for part in source.read_text(encoding="utf-8").split("\n\n") if part.strip()]
    with open(path, "wb") as file:
        file.writelines(itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, itertools.cycle(lines)))


def measure(command, env):
    """A program's milliseconds, its tokens, and its peak memory in MB."""
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        words = process.stdout.read().split()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"This program failed: {' '.join(map(str, command))}")
    return float(words[0]), int(words[1]), usage.ru_maxrss // 1024


def tokenize(harness):
    args = harness.args
    if not args.language_model:
        print("Without --language-model, the tokenizer is the tests' own, of 600 tokens.")
    sides = {"tessera": ([harness.programs / "tokenize"], None)}
    if subprocess.run([args.python, "-c", "import tokenizers"], capture_output=True).returncode == 0:
        sides["best"] = ([args.python, HERE / "tokenize_peer.py"], BEST)
    else:
        print("tokenizers was not found, so only Tessera is timed.")
    cases = {}
    with tempfile.TemporaryDirectory() as folder:
        corpus = pathlib.Path(folder) / "corpus.txt"
        for case, (megabytes, flags) in CASES.items():
            write_corpus(corpus, megabytes)
            runs = {side: [] for side in sides}
            for _, (side, (program, env)) in itertools.product(range(harness.runs()), sides.items()):
                runs[side].append(measure([*program, args.language_model or TINY, corpus, *flags], env))
            if len(counts := {tokens for each in runs.values() for _, tokens, _ in each}) > 1:
                sys.exit(f"The numbers of tokens differ: {counts}")
            cases[case] = with_ratios({side: {**summary([ms for ms, *_ in each]), "peak_mb": max(peak for *_, peak in each)}
                                       for side, each in runs.items()})
    return cases
