"""Measures Tessera beside its peers, and prints tables. `./dev bench` builds the programs and runs this."""

import argparse
import json
import os
import pathlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time

import chart
from workers import Worker, summary, timed_cases

HERE = pathlib.Path(__file__).resolve().parent
NO_PEER = """PyTorch was not found, so only Tessera is timed. To get it:
    micromamba create -p DIR -c conda-forge 'pytorch=*=cpu_mkl*' torchvision
and pass --python DIR/bin/python."""

GFLOP_AN_IMAGE = 24.3  # A ResNet-50 training step.

STOCK = {name: value for name, value in os.environ.items() if not name.startswith(("OPENBLAS_", "MALLOC_"))}
BEST = {**STOCK, "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}  # glibc keeps its pages.


def output_of(*command, env=None):
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def print_row(*cells):
    print(f"{cells[0]:<44}" + "".join(f"{cell:>20}" for cell in cells[1:]), flush=True)


def cell(row, side):
    return f"{row[side]['ms']:.4g} ±{row[side]['spread']:.0%}" if side in row else "-"


def ratio(row, side):
    return f"{row[side]['ms'] / row['tessera']['ms']:.2f}" if side in row and "tessera" in row else "-"


class Benchmarks:
    """Each section is a method that prints its table and returns its figures."""

    def __init__(self, args):
        self.args = args
        self.programs = args.build / "bin" / "benchmarks"
        probe = [args.python, "-c", "import torch, torchvision; print(torch.__version__)"]
        found = subprocess.run(probe, capture_output=True, text=True) if shutil.which(args.python) else None
        self.torch = found.stdout.strip() if found and found.returncode == 0 else None
        if not self.torch:
            print(NO_PEER)

    def machine(self):
        cpuinfo = pathlib.Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        compiler = re.search(r"CMAKE_CXX_COMPILER:\w+=(.*)", (self.args.build / "CMakeCache.txt").read_text())[1]
        return {
            "processor": name[1] if name else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "compiler": output_of(compiler, "--version").splitlines()[0],
            "pytorch": self.torch,
        }

    def step_times(self, ranks, batch, flags=(), stock=True):
        """One case. All sides stay up and take turns, of which two warm up. The first two losses must agree."""
        flags = ["--ranks", str(ranks), "--batch", str(batch), *flags]
        workers = {}
        with tempfile.TemporaryDirectory() as folder:
            state = ["--state", f"{folder}/state"] if self.torch else []

            def start_peer(side, extra, env):
                command = [self.args.python, HERE / "training.py", *flags, *extra, "--rendezvous", f"{folder}/{side}"]
                workers[side] = Worker([[*command, "--rank", str(rank)] for rank in range(ranks)], env)
                workers[side].take_turn()

            def start_ours(side, extra):
                workers[side] = Worker([[self.programs / "training", *flags, *state, *extra]])
                workers[side].take_turn()

            try:
                if self.torch:
                    start_peer("best", ["--best", *state, *(["--compile"] if self.args.compile else [])], BEST)
                if self.torch and stock:
                    start_peer("stock", [], STOCK)
                start_ours("tessera", [])
                if ranks > 1:
                    start_ours("synchronised", ["--sync-batch-norm"])
                for _ in range(1 + self.args.rounds):
                    for worker in workers.values():
                        worker.take_turn()
            finally:
                for worker in workers.values():
                    worker.close()

        for ours, theirs in zip(workers["tessera"].losses[:2], workers["best"].losses if self.torch else []):
            if not abs(ours - theirs) <= 0.01 * abs(theirs):
                sys.exit(f"From the same weights, Tessera's loss is {ours} and PyTorch's is {theirs}: {flags}")
        row = {
            side: {**summary(each.times[2:]), "peak_mb": each.peaks[-1], "growth_mb": each.peaks[-1] - each.peaks[1]}
            for side, each in workers.items()
        }
        return {"ranks": ranks, "batch": batch, "images": ranks * batch, **row}

    def training(self):
        print_row("ResNet-50 step, ms", "Tessera", "PyTorch at its best", "ratio", "stock", "ratio", "synchronised", "share of peak")
        peak = float(output_of(self.programs / "gemm", "--size", "256").splitlines()[-1].split()[-2])
        rows = []
        for ranks in (1, 2):
            for batch in self.args.batches:
                rows.append(row := self.step_times(ranks, batch))
                row["peak_gflops"] = peak
                row["share_of_peak"] = GFLOP_AN_IMAGE * row["images"] / (row["tessera"]["ms"] / 1e3) / peak
                times = [cell(row, "tessera"), cell(row, "best"), ratio(row, "best"), cell(row, "stock")]
                others = [ratio(row, "stock"), cell(row, "synchronised"), f"{row['share_of_peak']:.0%}"]
                print_row(f"{ranks} x batch {batch}", *times, *others)
        largest = rows[len(self.args.batches) - 1]
        peaks = [largest[side]["peak_mb"] if side in largest else "-" for side in ("tessera", "best", "stock")]
        print(f"The share counts direct convolution's {GFLOP_AN_IMAGE} GFLOP an image; the FMA peak is {peak} GFLOP/s.")
        print_row(f"peak MB, 1 x batch {largest['batch']}", *peaks[:2], "", peaks[2])
        return rows

    def models(self):
        print_row("Other steps, ms", "Tessera", "PyTorch at its best", "ratio")
        rows = {}
        for name, (batch, flags) in {
            "ResNet-18 at 160 x 160, batch 8": (8, ["--model", "resnet18", "--size", "160"]),
            "ResNeXt-50 32x4d, batch 8": (8, ["--model", "resnext50_32x4d"]),
            "3-D U-Net at 64 x 64 x 64, batch 2": (2, ["--model", "unet3d", "--size", "64"]),
            "ResNet-50 inference, batch 1": (1, ["--inference"]),
            "ResNet-50 inference, batch 8": (8, ["--inference"]),
        }.items():
            rows[name] = row = self.step_times(1, batch, flags, stock=False)
            print_row(name, cell(row, "tessera"), cell(row, "best"), ratio(row, "best"))
        return rows

    def beside_pytorch(self, program, *peer_flags):
        sides = {"tessera": ([self.programs / program], None)}
        if self.torch:
            sides["best"] = ([self.args.python, HERE / f"{program}.py", *peer_flags], BEST)
        rows = timed_cases(sides, min(self.args.rounds, 3))
        print_row(f"{program}, ms", "Tessera", "PyTorch", "ratio")
        for name, row in rows.items():
            print_row(name, cell(row, "tessera"), cell(row, "best"), ratio(row, "best"))
        return rows

    def operators(self):
        return self.beside_pytorch("operators", "--rounds", "5")

    def dispatch(self):
        return self.beside_pytorch("dispatch")

    def gemm(self):
        print(table := output_of(self.programs / "gemm"))
        return table.splitlines()

    def all_reduce(self):
        if not (self.programs / "all_reduce").exists():
            return print("all_reduce is skipped: it needs MPI.")
        mpirun = ["mpirun", "-n", "2", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        transports = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
        print(table := output_of(*mpirun, *transports, self.programs / "all_reduce"))
        return table.splitlines()

    def fashion_mnist(self):
        sides = {"Tessera": ([self.args.build / "bin" / "fashion_mnist", "--ranks", "2"], None)}
        if self.torch:
            sides["PyTorch"] = ([self.args.python, HERE / "fashion_mnist.py"], BEST)
        rows = {}
        for side, (command, env) in sides.items():
            start = time.perf_counter()
            result = output_of(*command, env=env).splitlines()[-1]
            rows[side] = {"seconds": time.perf_counter() - start, "result": result}
            print(f"Fashion-MNIST, {side}: {rows[side]['seconds']:.1f} s, {result}", flush=True)
        return rows


SECTIONS = ["gemm", "fashion_mnist", "training", "models", "operators", "dispatch", "all_reduce"]


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch and torchvision")
    parser.add_argument("--rounds", type=int, choices=range(1, 1000), metavar="N", default=5, help="timed turns a side")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="images a rank")
    parser.add_argument("--compile", action="store_true", help="add torch.compile to PyTorch at its best")
    parser.add_argument("--build", type=pathlib.Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()

    benchmarks = Benchmarks(args)
    results = {"machine": benchmarks.machine()}
    caption = ", ".join(f"{name}: {value}" for name, value in results["machine"].items() if value)
    print(caption)
    for section in args.only:
        print()
        results[section] = getattr(benchmarks, section)()
    (args.build / "benchmark.json").write_text(json.dumps(results, indent=2) + "\n")
    if "training" in results:
        (args.build / "resnet50.svg").write_text(chart.draw(results["training"], caption))
    print(f"\nThe figures are in {args.build / 'benchmark.json'}, and the training chart beside it.")


main()
