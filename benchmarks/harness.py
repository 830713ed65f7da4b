"""What all sections share: finding PyTorch, naming the machine, and timing a case on each side."""

import os
import pathlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile

from workers import Worker, summary, timed_cases

HERE = pathlib.Path(__file__).resolve().parent
NO_PEER = """PyTorch was not found, so only Tessera is timed. To get it:
    micromamba create -p DIR -c conda-forge 'pytorch=*=cpu_mkl*' torchvision timm
and pass --python DIR/bin/python."""

STOCK = {name: value for name, value in os.environ.items() if not name.startswith(("OPENBLAS_", "MALLOC_"))}
# glibc keeps its pages, and takes huge ones as our pool does.
BEST = {**STOCK, "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
OURS = {"tessera", "synchronised", "uncaptured"}  # Any other side is a peer.


def output_of(*command, env=None):
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def with_ratios(row):
    """Adds each peer's time over ours."""
    for side in row.keys() - OURS:
        row[side]["ratio"] = row[side]["ms"] / row["tessera"]["ms"]
    return row


def check_same_losses(ours, theirs, case):
    """The first loss tests forward, and its fall the step. An untrained ResNet-50 magnifies rounding: PyTorch's own
    fall moves by a tenth with its number of threads, and the next one by more, so momentum is left to the tests."""
    rounding = 1e-4 * abs(theirs[0])
    our_fall, their_fall = ours[0] - ours[1], theirs[0] - theirs[1]
    slack = 0.3 * abs(their_fall) + rounding / 20
    if not (abs(ours[0] - theirs[0]) <= rounding and abs(our_fall - their_fall) <= slack):
        sys.exit(f"From the same weights, our losses are {ours[:2]} and PyTorch's {theirs[:2]}: {' '.join(case)}")


class Harness:
    """Each section is a method of a derived class, which returns its figures."""

    suffix = ""  # Of our programs' names.

    def __init__(self, args):
        self.args = args
        self.programs = args.build / "bin" / "benchmarks"
        probe = [args.python, "-c", "import torch, torchvision; print(torch.__version__, torchvision.__version__, sep=' with torchvision ')"]
        probe[-1] += f"; torch.zeros(1, device='{args.device}')"
        found = subprocess.run(probe, capture_output=True, text=True) if shutil.which(args.python) else None
        self.torch = found.stdout.strip() if found and found.returncode == 0 else None
        if not self.torch and args.python != sys.executable:
            sys.exit(f"{args.python} cannot use torch and torchvision on the device {args.device}.\n{found.stderr if found else ''}")
        if not self.torch:
            print(NO_PEER if args.device == "cpu" else "PyTorch with CUDA was not found, so only Tessera is timed.")

    def compiler(self):
        return re.search(r"CMAKE_CXX_COMPILER:\w+=(.*)", (self.args.build / "CMakeCache.txt").read_text())[1]

    def machine(self):
        file = pathlib.Path("/proc/cpuinfo")
        cpu = dict(re.findall(r"^(.*?)\s*: (.*)", file.read_text() if file.exists() else "", re.M))
        # A virtual machine may give no more than the make, so the family and the model tell the generation.
        details = [f"{key.removeprefix('cpu ')} {cpu[key]}" for key in ["cpu family", "model"] if key in cpu]
        details += [name for flag, name in {"avx512f": "AVX-512", "avx2": "AVX2"}.items() if flag in cpu.get("flags", "").split()][:1]
        processor = cpu.get("model name", platform.machine()) + (f" ({', '.join(details)})" if details else "")
        compiler = output_of(self.compiler(), "--version").splitlines()[0]
        version = output_of(self.compiler(), "-dumpfullversion", "-dumpversion")
        return {
            "processor": f"{len(os.sched_getaffinity(0))} cores of {processor}",
            "compiler": f"{'clang' if 'clang' in compiler else 'g++'} {version}",
            "pytorch": self.torch and f"PyTorch {self.torch}",
        }

    def runs(self):
        """How often a side's whole program is run, where it does not stay up for turns."""
        return min((self.args.rounds + 1) // 2, 3)

    def take_turns(self, sides, check):
        """Starts `sides`, {name: (its ranks' commands, environment)}, in order. All stay up and take turns, of which
        three warm up and give the losses for `check(ours, a peer's)`."""
        print("Timing", *(pathlib.Path(word).name for word in sides["tessera"][0][0]), file=sys.stderr, flush=True)
        workers = {}
        try:
            for side, (commands, env) in sides.items():
                workers[side] = Worker(commands, env)
                workers[side].step()
            for turn in range(2 + self.args.rounds):
                if turn == 2:
                    for side in workers.keys() - OURS:
                        check(workers["tessera"].losses, workers[side].losses)
                for worker in workers.values():
                    worker.step()
        finally:
            for worker in workers.values():
                worker.close()
        row = {}
        for side, each in workers.items():
            memory = {"peak_mb": each.peaks[-1], "growth_mb": each.peaks[-1] - each.peaks[2]}
            row[side] = {**summary(each.times[3:]), **memory, "losses": each.losses[:3]}
        return with_ratios(row)

    def peer_ranks(self, script, ranks, flags, rendezvous):
        command = [self.args.python, HERE / script, *flags, "--rendezvous", rendezvous]
        return [[*command, "--rank", str(rank)] for rank in range(ranks)]

    def step_times(self, ranks, batch, flags=(), stock=True, exact=True):
        """One case of the training program."""
        flags = ["--ranks", str(ranks), "--batch", str(batch), *flags]
        with tempfile.TemporaryDirectory() as folder:
            state = ["--state", f"{folder}/state"] if self.torch else []
            peers = {"best": (["--best", *state], BEST)}
            if self.args.compile and stock:
                peers["compiled"] = (["--best", "--compile"], BEST)
            if stock:
                peers["stock"] = ([], STOCK)
            sides = {
                side: (self.peer_ranks("training.py", ranks, [*flags, *extra], f"{folder}/{side}"), env)
                for side, (extra, env) in peers.items() if self.torch
            }
            ours = [self.programs / f"training{self.suffix}", *flags, *state]
            sides["tessera"] = ([ours], None)
            if ranks > 1:
                sides["synchronised"] = ([[*ours, "--sync-batch-norm"]], None)
            row = self.take_turns(sides, lambda *losses: exact and check_same_losses(*losses, flags))
        return {"ranks": ranks, "batch": batch, "images": ranks * batch, **row}

    def beside_pytorch(self, program, *flags, peer=True):
        sides = {"tessera": ([self.programs / f"{program}{self.suffix}", *flags], None)}
        if self.torch and peer:
            sides["best"] = ([self.args.python, HERE / f"{program}.py", *flags], BEST)
        return {case: with_ratios(row) for case, row in timed_cases(sides, self.runs()).items()}
