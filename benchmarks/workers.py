"""Runs benchmark programs so that all sides of a comparison see the same machine."""

import re
import signal
import statistics
import subprocess
import sys

# Other lines are passed over: some releases of PyTorch's gloo greet on standard output.
REPLY = re.compile(r"[\d.]+ \S+ \d+$")
CASE = re.compile(r"^(.+)\t([\d.]+)$", re.M)


def summary(samples):
    """The median, and half the range as a share of it."""
    median = statistics.median(samples)
    return {"ms": median, "spread": (max(samples) - min(samples)) / 2 / median}


class Worker:
    """The ranks of one side of a case. They stay up, and take a step for each line they are sent."""

    def __init__(self, commands, env=None):
        self.processes = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
            for command in commands
        ]
        self.times, self.losses, self.peaks = [], [], []

    def step(self):
        """Between its turns a side is stopped, so that its idle threads cannot spin against the next."""
        self.signal(signal.SIGCONT)
        for process in self.processes:
            print(file=process.stdin, flush=True)
        replies = [next(filter(REPLY.match, process.stdout), "").split() for process in self.processes]
        if not all(replies):
            sys.exit(f"This program ended early: {' '.join(map(str, self.processes[0].args))}")
        self.signal(signal.SIGSTOP)
        self.times.append(max(float(reply[0]) for reply in replies))
        self.losses.append(float(replies[0][1]))
        self.peaks.append(sum(int(reply[2]) for reply in replies))

    def signal(self, number):
        for process in self.processes:
            process.send_signal(number)

    def close(self):
        self.signal(signal.SIGCONT)
        for process in self.processes:
            process.stdin.close()
        for process in self.processes:
            try:
                process.wait(timeout=30)
            except subprocess.TimeoutExpired:
                process.kill()


def timed_cases(sides, rounds):
    """Takes turns between programs that print lines of "case<TAB>milliseconds". Returns {case: {side: summary}}."""
    samples = {}
    for _ in range(rounds):
        for side, (command, env) in sides.items():
            output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
            if not CASE.search(output):
                sys.exit(f"This program timed nothing: {' '.join(map(str, command))}")
            for case, milliseconds in CASE.findall(output):
                samples.setdefault(case, {}).setdefault(side, []).append(float(milliseconds))
    return {case: {side: summary(times) for side, times in row.items()} for case, row in samples.items()}
