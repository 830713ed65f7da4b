"""Runs examples/gpt.cpp as a user would: python gpt.py PROGRAM."""

import re
import subprocess
import sys

STEPS = 20
SMALL = ["--text", __file__, "--steps", str(STEPS), "--width", "32", "--context", "16", "--sample", "40"]


def run(strategy, ranks, *flags):
    command = [sys.argv[1], *SMALL, "--strategy", strategy, "--ranks", str(ranks), *flags]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


def losses(strategy, ranks, *flags):
    done = run(strategy, ranks, *flags)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"^step (\d+) loss (\S+)$", done.stdout, re.M)
    assert [int(step) for step, _ in steps] == list(range(1, STEPS + 1)), done.stdout
    assert re.search(r"^sample:\n.{10,}^rank 0", done.stdout, re.M | re.S), done.stdout
    sent = re.findall(r"^rank \d+: peak memory [1-9]\d* bytes, sent (\d+) bytes$", done.stdout, re.M)
    assert [int(each) > 0 for each in sent] == [ranks > 1] * ranks, done.stdout
    return [float(loss) for _, loss in steps]


alone = losses("data", 1)
assert alone[-1] < alone[0] - 0.5, alone
for strategy, ranks in {"data": 2, "zero1": 2, "zero3": 2, "tensor": 3, "pipeline": 3, "hybrid": 4}.items():
    curve = losses(strategy, ranks)
    assert all(abs(a - b) < 1e-3 for a, b in zip(curve, alone)), (strategy, curve, alone)
curve = losses("hybrid", 8, "--stages", "2", "--chunks", "2")
assert all(abs(a - b) < 1e-3 for a, b in zip(curve, alone)), (curve, alone)
for strategy, ranks, cause in [("pipeline", 5, "more stages (5) than blocks (4)"), ("hybrid", 3, "do not form a mesh")]:
    done = run(strategy, ranks)
    assert done.returncode == 1 and cause in done.stderr, done.stderr
