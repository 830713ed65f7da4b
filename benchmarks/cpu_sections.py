"""The sections on the CPU. Each measures and returns figures, which report.py turns into tables."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import tokenizing
from harness import BEST, HERE, Harness, output_of
from language_model_sections import LanguageModelSections
from workers import summary

LARGE_PHOTOS = pathlib.Path("/usr/share/backgrounds/mate/nature")
GFLOP_AN_IMAGE = 24.3  # A ResNet-50 training step, by direct convolution.
SECTIONS = ["training", "gpt", "bfloat16", "division", "decoding", "lora", "loader", "tokenize", "dispatch", "construction", "checkpoints",
            "background_save", "split_sample", "gemm", "all_reduce",
            "models", "operators", "everyday", "swin", "attention", "fashion_mnist", "build_time"]


def plain_write_seconds(path, megabytes):
    """What the disk itself takes for a file of that size, with a flush."""
    block = os.urandom(1_000_000)
    start = time.perf_counter()
    with open(path, "wb") as file:
        for _ in range(megabytes):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - start


class CpuBenchmarks(LanguageModelSections, Harness):
    def gemm(self, *flags):
        lines = output_of(self.programs / "gemm", *flags).splitlines()[2:]
        return [{"product": f"{a} {b}", "ms": float(ms), "gflops": float(speed), "peak": float(peak)}
                for *_, a, b, ms, speed, peak, _share in map(str.split, lines)]

    def training(self):
        # The best of several measurements: a busy host can only lower one.
        peak = max(row["peak"] for row in self.gemm("--size", "256", "--rounds", "31"))
        rows = [self.step_times(ranks, batch) for ranks in self.args.ranks for batch in self.args.batches]
        for row in rows:
            row["peak_gflops"] = peak
            row["share_of_peak"] = GFLOP_AN_IMAGE * row["images"] / (row["tessera"]["ms"] / 1e3) / peak
        return rows

    def gpt(self):
        def check(ours, theirs):
            if not all(abs(a - b) <= 1e-4 for a, b in zip(ours, theirs)):
                sys.exit(f"From the same weights, our GPT's losses are {ours} and PyTorch's {theirs}.")

        peers = ["MKL", "oneDNN", *(["compiled"] if self.args.compile else [])]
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
                rows[name] = self.take_turns(sides, check)
        return rows

    def bfloat16(self):
        """Without 16-bit products in the processor, PyTorch's autocast is too slow to be a peer."""
        def check(ours, theirs):
            if not abs(ours[0] - theirs[0]) <= 0.02 * theirs[0]:
                sys.exit(f"From the same weights, our first loss in BFloat16 is {ours[0]}, and another side's {theirs[0]}.")

        cpu = pathlib.Path("/proc/cpuinfo")
        has_peer = self.torch and cpu.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", cpu.read_text())
        cases = {"ResNet-50, batch 1": ("training", ["--batch", "1"], ["--best"]),
                 "ResNet-50, batch 8": ("training", ["--batch", "8"], ["--best"]), "GPT": ("gpt", [], [])}
        rows = {}
        for name, (program, flags, peer_flags) in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                flags = [*flags, *(["--state", f"{folder}/state"] if has_peer else [])]
                peer = [self.args.python, HERE / f"{program}.py", *flags, *peer_flags, "--dtype", "bfloat16"]
                sides = {"autocast": ([peer], BEST)} if has_peer else {}
                sides["float"] = ([[self.programs / program, *flags]], None)
                sides["tessera"] = ([[self.programs / program, *flags, "--dtype", "bfloat16"]], None)
                rows[name] = self.take_turns(sides, check)
        return rows

    def division(self):
        rows = []
        for batch, threads in [(batch, threads) for batch in [16, 1] for threads in [1, 16, 64]]:
            flags = ["--batch", str(batch), "--threads", str(threads), "--division", str(self.args.rounds)]
            work, serial, path, _ = map(float, output_of(self.programs / "training", *flags).split()[-4:])
            rows.append({"batch": batch, "threads": threads, "work": work, "serial": serial, "path": path})
        return rows

    def models(self):
        cases = {
            "ResNet-18 at 160 x 160, batch 8": (8, ["--model", "resnet18", "--size", "160"]),
            "ResNeXt-50 32x4d, batch 8": (8, ["--model", "resnext50_32x4d"]),
            "3-D U-Net at 64 x 64 x 64, batch 2": (2, ["--model", "unet3d", "--size", "64"]),
            "ResNet-50 inference, batch 1": (1, ["--inference"]),
            "ResNet-50 inference, batch 8": (8, ["--inference"]),
        }
        return {name: self.step_times(1, batch, flags, stock=False) for name, (batch, flags) in cases.items()}

    def swin(self):
        def check(ours, theirs):
            if not all(abs(a - b) <= 1e-3 for a, b in zip(ours, theirs)):
                sys.exit(f"From the same weights, our Swin's losses are {ours} and timm's {theirs}.")

        with tempfile.TemporaryDirectory() as folder:
            state = ["--state", f"{folder}/state"] if self.has_timm() else []
            peers = {"MKL": state, "oneDNN": ["--onednn"], **({"compiled": ["--compile"]} if self.args.compile else {})}
            sides = {side: ([[self.args.python, HERE / "swin.py", *flags]], BEST) for side, flags in peers.items() if state}
            sides["tessera"] = ([[self.programs / "swin", *state]], None)
            return {"Swin-T, batch 8": self.take_turns(sides, check)}

    def has_timm(self):
        found = self.torch and subprocess.run([self.args.python, "-c", "import timm"], capture_output=True).returncode == 0
        if self.torch and not found:
            print("timm was not found, so only Tessera is timed.")
        return found

    def operators(self):
        return self.beside_pytorch("operators", "--rounds", "7")

    def everyday(self):
        return self.beside_pytorch("everyday")

    def attention(self):
        def check(ours, theirs):
            if not abs(ours[0] - theirs[0]) <= 0.01 * theirs[0] + 1e-6:
                sys.exit(f"The mean square of our attention is {ours[0]}, and that of PyTorch's {theirs[0]}")

        def row(case):
            sides = {"tessera": ([[self.programs / "attention", case]], None)}
            if self.torch:
                sides["best"] = ([[self.args.python, HERE / "attention.py", case]], BEST)
            return self.take_turns(sides, check)

        names = {"masked": "A boolean mask", "padded": "Causal, with key lengths", "windows": "Swin's windows", "decode": "Decoding"}
        return {name: row(case) for case, name in names.items()}

    def dispatch(self):
        return self.beside_pytorch("dispatch")

    def loader(self):
        if not self.args.photos and not LARGE_PHOTOS.is_dir():
            return print("loader is skipped: pass --photos, or install Debian's mate-backgrounds.")
        with tempfile.TemporaryDirectory() as folder:
            if not self.args.photos:
                output_of(self.programs / "loader", folder, "--cut-from", LARGE_PHOTOS)
            return self.beside_pytorch("loader", self.args.photos or folder, peer=self.has_timm())

    def tokenize(self):
        return tokenizing.tokenize(self)

    def construction(self):
        with tempfile.TemporaryDirectory(dir=self.args.build) as folder:
            return self.beside_pytorch("construction", f"{folder}/model.safetensors", peer=False)

    def checkpoints(self):
        rows = []
        for tensors, size in [(10, 1000), (10, 10000), (10000, 1)]:
            with tempfile.TemporaryDirectory(dir=self.args.build) as folder:  # /tmp may be no disk.
                flags = ["--file", f"{folder}/model.safetensors", "--tensors", str(tensors), "--rows", str(size)]
                megabytes, save, load, extra = map(float, re.findall(r"[\d.]+", output_of(self.programs / "checkpoints", *flags)))
                plain = plain_write_seconds(f"{folder}/plain", int(megabytes))
            rows.append({"tensors": tensors, "mb": megabytes, "save": save, "load": load, "plain": plain, "extra_mb": extra})
        return rows

    def background_save(self):
        with tempfile.TemporaryDirectory(dir=self.args.build) as folder:
            lines = output_of(self.programs / "background_save", "--file", f"{folder}/run.safetensors").splitlines()
        return [{"layout": layout, **dict(zip(["mb", "copy", "stall", "save"], map(float, figures)))}
                for layout, *figures in map(str.split, lines)]

    def split_sample(self):
        """One rank and two take turns. Four only show their memory."""
        rows = []
        for sample in ["volume", "sequence"]:
            steps = {1: [], 2: [], 4: []}
            for ranks in [1, 2] * self.args.rounds + [4]:
                line = output_of(self.programs / "split_sample", sample, "--ranks", str(ranks))
                steps[ranks].append(dict(zip(["ms", "loss", "mb"], map(float, line.split()))))
                if abs(steps[ranks][-1]["loss"] - steps[1][0]["loss"]) > 1e-3:
                    sys.exit(f"The second step on a {sample} has another loss on {ranks} ranks than on one: {steps}")
            rows.append({"sample": sample, "mb": {ranks: each[0]["mb"] for ranks, each in steps.items()},
                         "times": {ranks: summary([step["ms"] for step in steps[ranks]]) for ranks in [1, 2]}})
        return rows

    def all_reduce(self):
        if not (self.programs / "all_reduce").exists():
            return print("all_reduce is skipped: it needs MPI.")
        mpirun = ["mpirun", "-n", "2", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        transports = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
        lines = output_of(*mpirun, *transports, self.programs / "all_reduce").splitlines()[1:]
        return [dict(zip(["kb", "threads", "mpi", "bare"], map(float, line.split()))) for line in lines]

    def build_time(self):
        """Compiles each program in turn, header-only and with no cache."""
        root = HERE.parent
        programs = {name: [f"-I{root}/include", root / name] for name in ["tests/samples/basics.cpp", "tests/samples/training.cpp"]}
        if self.torch:
            folders = output_of(self.args.python, "-c", "from torch.utils import cpp_extension as e; print(*e.include_paths(), sep='\\n')")
            programs["benchmarks/libtorch.cxx"] = [*(f"-I{folder}" for folder in folders.splitlines()), HERE / "libtorch.cxx"]
        times = {name: [] for name in programs}
        for _ in range(self.runs()):
            for name, arguments in programs.items():
                start = time.perf_counter()
                output_of(self.compiler(), "-std=c++20", "-O2", "-c", *arguments, "-o", os.devnull, env={**os.environ, "CCACHE_DISABLE": "1"})
                times[name].append(1e3 * (time.perf_counter() - start))
        return {name: summary(each) for name, each in times.items()}

    def fashion_mnist(self):
        sides = {"Tessera": ([self.args.build / "bin" / "fashion_mnist", "--ranks", "2"], None)}
        if self.torch:
            sides["PyTorch"] = ([self.args.python, HERE / "fashion_mnist.py"], BEST)
        rows = {}
        for side, (command, env) in sides.items():
            start = time.perf_counter()
            result = output_of(*command, env=env).splitlines()[-1]
            rows[side] = {"seconds": time.perf_counter() - start, "result": result}
        return rows
