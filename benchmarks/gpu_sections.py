"""The sections of `--device cuda`, the most telling first. Each prints its own table, with its targets, and none is
written into the manual."""

import tempfile

from harness import BEST, STOCK, Harness, check_same_losses, output_of

SECTIONS = ["training", "large", "bandwidth", "operators"]
BANDWIDTH_TARGET = 0.8

# PyTorch's ways to take a step. Those but the first have channels_last, a fused optimizer and cudnn.benchmark.
PEERS = {
    "stock": [],
    "eager": ["--best"],
    "graphs": ["--best", "--capture"],
    "compiled": ["--best", "--compile"],
    "compiled, graphs": ["--best", "--compile", "--capture"],
}


def print_row(*cells):
    print(f"{cells[0]:<32}" + "".join(f"{cell:>22}" for cell in cells[1:]), flush=True)


def cell(row, side):
    if side not in row:
        return "-"
    ratio = f" {row[side]['ratio']:.2f}x" if "ratio" in row[side] else ""
    return f"{row[side]['ms']:.4g} ±{row[side]['spread']:.0%}{ratio}"


def verdict(row, sides, target):
    """Against the fastest of `sides`."""
    ratios = [row[side]["ratio"] for side in sides if side in row]
    return f"{target:g}x: " + ("no peer" if not ratios else "met" if min(ratios) >= target else "MISSED")


class GpuBenchmarks(Harness):
    suffix = "_cuda"

    def machine(self):
        gpus = output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()
        return {"gpus": ", ".join(gpus), **super().machine()}

    def steps(self, program, flags, peers, dtype="float", ranks=1, uncaptured=False, check=None):
        """Our captured step, beside `peers`. With `check`, both sides start from the same weights."""
        flags = ["--device", "cuda", "--dtype", dtype, "--ranks", str(ranks), *flags]
        ours = [self.programs / f"{program}_cuda{'' if dtype == 'float' else '_' + dtype}", *flags]
        with tempfile.TemporaryDirectory() as folder:
            state = ["--state", f"{folder}/state"] if check and self.torch else []
            sides = {}
            for side in peers if self.torch else []:
                own = [flag for flag in PEERS[side] if program != "gpt" or flag != "--best"]  # gpt.py is always so.
                commands = self.peer_ranks(f"{program}.py", ranks, [*flags, *own, *state], f"{folder}/{len(sides)}")
                sides[side] = (commands, STOCK if side == "stock" else BEST)
            sides["tessera"] = ([[*ours, "--capture", *state]], None)
            if uncaptured:
                sides["uncaptured"] = ([ours], None)
            return self.take_turns(sides, check or (lambda ours, theirs: None))

    def training(self):
        """Both sides are timed with TF32, as PyTorch convolves by default. Its rounding would hide a wrong loss, so the
        losses are first compared without it."""
        self.steps("training", ["--batch", "4"], ["eager"], check=lambda *losses: check_same_losses(*losses, ["ResNet-50"]))
        peers = ["stock", "eager", "graphs", *(["compiled", "compiled, graphs"] if self.args.compile else [])]
        print("A ratio is PyTorch's time over that of our captured step.")
        print_row("ResNet-50 in TF32, ms", "Tessera", "uncaptured", *peers, "target over eager", "over graphs")
        rows = []
        for ranks in self.args.ranks:
            for batch in self.args.batches:
                # DistributedDataParallel is not recorded as simply.
                sides = [side for side in peers if ranks == 1 or "graphs" not in side]
                row = self.steps("training", ["--tf32", "--batch", str(batch)], sides, ranks=ranks, uncaptured=True)
                targets = verdict(row, ["stock", "eager"], 2), verdict(row, ["graphs", "compiled, graphs"], 1)
                print_row(f"{ranks} x batch {batch}", *(cell(row, side) for side in ["tessera", "uncaptured", *peers]), *targets)
                rows.append({"ranks": ranks, "batch": batch, **row})
        return rows

    def large(self):
        """Steps that keep the GPU busy, beside PyTorch at its best. All sides stay up, which takes an 80 GB GPU."""

        def check(ours, theirs):
            if not all(abs(a - b) <= 1e-4 for a, b in zip(ours, theirs)):
                raise SystemExit(f"From the same weights, our GPT's losses are {ours} and PyTorch's {theirs}.")

        self.steps("gpt", [], ["eager"], check=check)
        peers = ["compiled", "compiled, graphs"]
        print_row("Step in bfloat16, ms", "Tessera", *peers, "target")
        rows = {}
        for name, (program, flags) in {
            "GPT-2, 16 x 1,024 tokens": ("gpt", ["--model", "gpt2", "--batch", "16"]),
            "ResNet-50, batch 256": ("training", ["--batch", "256"]),
        }.items():
            rows[name] = row = self.steps(program, ["--tf32", *flags], peers, "bfloat16")
            print_row(name, *(cell(row, side) for side in ["tessera", *peers]), verdict(row, peers, 1.1))
        return rows

    def bandwidth(self):
        lines = output_of(self.programs / "bandwidth_cuda").splitlines()
        rows = {name: float(rate) for name, rate in (line.split("\t") for line in lines)}
        print_row("Memory-bound op in bfloat16", "GB/s", "of a copy's", "target")
        for name, rate in rows.items():
            share = rate / rows["copy"]
            target = f"{BANDWIDTH_TARGET:.0%}: {'met' if share >= BANDWIDTH_TARGET else 'MISSED'}"
            print_row(name, f"{rate:.4g}", f"{share:.0%}", "-" if name == "copy" else target)
        return rows

    def operators(self):
        rows = self.beside_pytorch("operators", "--device", "cuda")
        print_row("operators, ms", "Tessera", "PyTorch, best")
        for name, row in rows.items():
            print_row(name, cell(row, "tessera"), cell(row, "best"))
        return rows
