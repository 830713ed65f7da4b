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
LARGE_PHOTOS = pathlib.Path("/usr/share/backgrounds/mate/nature")
NO_PEER = """PyTorch was not found, so only Tessera is timed. To get it:
    micromamba create -p DIR -c conda-forge 'pytorch=*=cpu_mkl*' torchvision timm
and pass --python DIR/bin/python."""

GFLOP_AN_IMAGE = 24.3  # A ResNet-50 training step.
ONEFLOW_RATIOS = {16: 1.33, 8: 1.41, 4: 1.91, 2: 1.78, 1: 1.68}  # Its published lead over PyTorch on a GPU, by batch.

STOCK = {name: value for name, value in os.environ.items() if not name.startswith(("OPENBLAS_", "MALLOC_"))}
# glibc keeps its pages, and takes huge ones as our pool does.
BEST = {**STOCK, "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
OURS = {"tessera", "synchronised"}  # Any other side is a peer.


def output_of(*command, env=None):
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def print_row(*cells):
    print(f"{cells[0]:<36}" + "".join(f"{cell:>22}" for cell in cells[1:]), flush=True)


def cell(row, side):
    if side not in row:
        return "-"
    ratio = f" {row[side]['ratio']:.2f}x" if "ratio" in row[side] else ""
    return f"{row[side]['ms']:.4g} ±{row[side]['spread']:.0%}{ratio}"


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


class Benchmarks:
    """Each section is a method that prints its table and returns its figures."""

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
        cpuinfo = pathlib.Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        return {
            "processor": name[1] if name else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "compiler": output_of(self.compiler(), "--version").splitlines()[0],
            "pytorch": self.torch,
        }

    def take_turns(self, sides, check):
        """Starts `sides`, {name: (its ranks' commands, environment)}, in order. All stay up and take turns, of which
        three warm up and give the losses for `check(ours, a peer's)`."""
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

    def gpt(self):
        def check(ours, theirs):
            if not all(abs(a - b) <= 1e-4 for a, b in zip(ours, theirs)):
                sys.exit(f"From the same weights, our GPT's losses are {ours} and PyTorch's {theirs}.")

        peers = ["MKL", "oneDNN", *(["compiled"] if self.args.compile else [])]
        print_row("GPT step, ms", "Tessera", *(f"PyTorch, {side}" for side in peers))
        cases = {"1 rank": (1, "data"), "2 ranks, ZeRO-3 and FSDP": (2, "zero3"), "2 ranks, tensor parallel": (2, "tensor")}
        rows = {}
        for name, (ranks, strategy) in cases.items():
            if ranks not in self.args.ranks:
                continue
            flags = ["--ranks", str(ranks), "--strategy", strategy]
            with tempfile.TemporaryDirectory() as folder:
                state = ["--state", f"{folder}/state"] if self.torch else []
                extra = {"MKL": state, "oneDNN": ["--onednn"], "compiled": ["--compile"]}
                sides = {
                    side: (self.peer_ranks("gpt.py", ranks, [*flags, *extra[side]], f"{folder}/{side}"), BEST)
                    for side in peers if self.torch
                }
                sides["tessera"] = ([[self.programs / "gpt", *flags, *state]], None)
                rows[name] = row = self.take_turns(sides, check)
            print_row(name, *(cell(row, side) for side in ["tessera", *peers]))
        return rows

    def fma_peak(self):
        """The best of several measurements: a busy host can only lower one."""
        rows = output_of(self.programs / "gemm", "--size", "256", "--rounds", "31").splitlines()[2:]
        return max(float(row.split()[-2]) for row in rows)

    def training(self):
        peak = self.fma_peak()
        peers = ["best", "stock", *(["compiled"] if self.args.compile else [])]
        print(f"The FMA peak is {peak} GFLOP/s. Our share counts direct convolution's {GFLOP_AN_IMAGE} GFLOP an image.")
        print_row("ResNet-50 step, ms", "Tessera", "share of peak", "synchronised", *(f"PyTorch, {side}" for side in peers))
        rows = []
        for ranks in self.args.ranks:
            for batch in self.args.batches:
                rows.append(row := self.step_times(ranks, batch))
                row["peak_gflops"] = peak
                row["share_of_peak"] = GFLOP_AN_IMAGE * row["images"] / (row["tessera"]["ms"] / 1e3) / peak
                ours = [cell(row, "tessera"), f"{row['share_of_peak']:.0%}", cell(row, "synchronised")]
                print_row(f"{ranks} x batch {batch}", *ours, *(cell(row, side) for side in peers))
        largest = max(rows, key=lambda row: (row["batch"], -row["ranks"]))
        for side in (side for side in ["tessera", *peers] if side in largest):
            memory = largest[side]
            share = f", of which ours is {largest['tessera']['peak_mb'] / memory['peak_mb']:.0%}" if side in peers else ""
            print(f"Peak memory at batch {largest['batch']}, {side}: {memory['peak_mb']} MB{share}. "
                  f"It grew by {memory['growth_mb']} MB after the third step.")
        return rows

    def models(self):
        print_row("Other steps, ms", "Tessera", "PyTorch, best")
        rows = {}
        for name, (batch, flags) in {
            "ResNet-18 at 160 x 160, batch 8": (8, ["--model", "resnet18", "--size", "160"]),
            "ResNeXt-50 32x4d, batch 8": (8, ["--model", "resnext50_32x4d"]),
            "3-D U-Net at 64 x 64 x 64, batch 2": (2, ["--model", "unet3d", "--size", "64"]),
            "ResNet-50 inference, batch 1": (1, ["--inference"]),
            "ResNet-50 inference, batch 8": (8, ["--inference"]),
        }.items():
            rows[name] = row = self.step_times(1, batch, flags, stock=False)
            print_row(name, cell(row, "tessera"), cell(row, "best"))
        return rows

    def beside_pytorch(self, program, *flags, peer=True):
        sides = {"tessera": ([self.programs / f"{program}{self.suffix}", *flags], None)}
        if self.torch and peer:
            sides["best"] = ([self.args.python, HERE / f"{program}.py", *flags], BEST)
        rows = timed_cases(sides, min(self.args.rounds, 3))
        print_row(f"{program}, ms", "Tessera", "PyTorch, best")
        for name, row in rows.items():
            print_row(name, cell(row, "tessera"), cell(with_ratios(row), "best"))
        return rows

    def operators(self):
        return self.beside_pytorch("operators")

    def dispatch(self):
        return self.beside_pytorch("dispatch")

    def loader(self):
        if not self.args.photos and not LARGE_PHOTOS.is_dir():
            return print("loader is skipped: pass --photos, or install Debian's mate-backgrounds.")
        timm = self.torch and subprocess.run([self.args.python, "-c", "import timm"], capture_output=True).returncode == 0
        if self.torch and not timm:
            print("timm was not found, so only Tessera's loader is timed.")
        with tempfile.TemporaryDirectory() as folder:
            if not self.args.photos:
                output_of(self.programs / "loader", folder, "--cut-from", LARGE_PHOTOS)
            return self.beside_pytorch("loader", self.args.photos or folder, peer=timm)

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

    def build_time(self):
        """Compiles each program in turn, header-only and with no cache."""
        root = HERE.parent
        programs = {name: [f"-I{root}/include", root / "tests" / "samples" / name] for name in ["basics.cpp", "training.cpp"]}
        if self.torch:
            folders = output_of(self.args.python, "-c", "from torch.utils import cpp_extension as e; print(*e.include_paths(), sep='\\n')")
            programs["three layers in libtorch"] = [*(f"-I{folder}" for folder in folders.splitlines()), HERE / "libtorch.cxx"]
        times = {name: [] for name in programs}
        for _ in range(min(self.args.rounds, 3)):
            for name, arguments in programs.items():
                start = time.perf_counter()
                output_of(self.compiler(), "-std=c++20", "-O2", "-c", *arguments, "-o", os.devnull, env={**os.environ, "CCACHE_DISABLE": "1"})
                times[name].append(1e3 * (time.perf_counter() - start))
        print_row("Compiling at -O2", "seconds")
        rows = {name: summary(each) for name, each in times.items()}
        for name, row in rows.items():
            print_row(name, f"{row['ms'] / 1e3:.1f} ±{row['spread']:.0%}")
        return rows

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


class GpuBenchmarks(Benchmarks):
    """The sections of `--device cuda`."""

    suffix = "_cuda"

    def machine(self):
        gpus = output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()
        return {"gpus": ", ".join(gpus), **super().machine()}

    def training(self):
        """Both sides are timed with TF32, as PyTorch convolves by default. Its rounding would hide a wrong loss, so the
        losses are first compared without it."""
        self.step_times(1, 4, ["--device", "cuda"], stock=False)
        peers = ["best", "stock", *(["compiled"] if self.args.compile else [])]
        print_row("ResNet-50 step, ms", "Tessera", "synchronised", *(f"PyTorch, {side}" for side in peers), "target")
        rows = []
        for ranks in self.args.ranks:
            for batch in self.args.batches:
                rows.append(row := self.step_times(ranks, batch, ["--device", "cuda", "--tf32"], exact=False))
                target = f"{ONEFLOW_RATIOS[batch]}x" if batch in ONEFLOW_RATIOS else "-"
                print_row(f"{ranks} x batch {batch}", *(cell(row, side) for side in ["tessera", "synchronised", *peers]), target)
        return rows

    def operators(self):
        """Batch norm makes 3 passes over its tensor forward and 5 backward, where a copy makes 2."""
        rows = self.beside_pytorch("operators", "--device", "cuda")
        copy = min(side["ms"] for side in rows["copy"].values())
        for name in ["batch_norm/channels_last", "batch_norm/contiguous"]:
            rows[name]["share_of_copy"] = share = 4 * copy / rows[name]["tessera"]["ms"]
            print(f"{name} runs at {share:.0%} of the faster copy's bandwidth. The target is 80%.")
        return rows


GPU_SECTIONS = ["training", "operators"]
SECTIONS = ["gemm", "fashion_mnist", "training", "models", "gpt", "operators", "dispatch", "all_reduce", "loader", "build_time"]


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch and torchvision")
    parser.add_argument("--rounds", type=int, choices=range(1, 1000), metavar="N", help="timed turns a side: 5, or 30 on a GPU")
    parser.add_argument("--ranks", type=int, nargs="+", choices=[1, 2], help="both; on GPUs, which need one a rank, 1")
    parser.add_argument("--batches", type=int, nargs="+", choices=range(1, 65), metavar="N",
                        default=[1, 2, 4, 8, 16], help="images a rank")
    parser.add_argument("--compile", action="store_true", help="also time ResNet-50 and the GPT under torch.compile")
    parser.add_argument("--photos", type=pathlib.Path, help="a folder of class folders, for the loader")
    parser.add_argument("--build", type=pathlib.Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()

    on_gpu = args.device == "cuda"
    args.only = args.only or (GPU_SECTIONS if on_gpu else SECTIONS)
    args.rounds = args.rounds or (30 if on_gpu else 5)
    args.ranks = args.ranks or ([1] if on_gpu else [1, 2])
    if on_gpu and not set(args.only) <= set(GPU_SECTIONS):
        parser.error(f"with --device cuda, the sections are {' and '.join(GPU_SECTIONS)}")

    benchmarks = (GpuBenchmarks if on_gpu else Benchmarks)(args)
    figures = args.build / "benchmark.json"
    results = {"machine": benchmarks.machine()}
    if figures.exists() and (earlier := json.loads(figures.read_text())).get("machine") == results["machine"]:
        results = earlier  # Sections that are not run keep their last results.
    caption = ", ".join(f"{name}: {value}" for name, value in results["machine"].items() if value)
    print(caption)
    for section in args.only:
        print()
        results[section] = getattr(benchmarks, section)()
        figures.write_text(json.dumps(results, indent=2) + "\n")
    charted = "training" in args.only and not on_gpu
    if charted:
        (args.build / "resnet50.svg").write_text(chart.draw(results["training"], caption))
    print(f"\nThe figures are in {figures}{', and the training chart beside it' if charted else ''}.")


main()
