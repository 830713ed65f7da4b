"""The sections of `--device cuda`. Each prints its own table, and none is written into the manual."""

from harness import Harness, output_of

ONEFLOW_RATIOS = {16: 1.33, 8: 1.41, 4: 1.91, 2: 1.78, 1: 1.68}  # Its published lead over PyTorch on a GPU, by batch.
SECTIONS = ["training", "operators"]


def print_row(*cells):
    print(f"{cells[0]:<36}" + "".join(f"{cell:>22}" for cell in cells[1:]), flush=True)


def cell(row, side):
    if side not in row:
        return "-"
    ratio = f" {row[side]['ratio']:.2f}x" if "ratio" in row[side] else ""
    return f"{row[side]['ms']:.4g} ±{row[side]['spread']:.0%}{ratio}"


class GpuBenchmarks(Harness):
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
        print_row("operators, ms", "Tessera", "PyTorch, best")
        for name, row in rows.items():
            print_row(name, cell(row, "tessera"), cell(row, "best"))
        copy = min(side["ms"] for side in rows["copy"].values())
        for name in ["batch_norm/channels_last", "batch_norm/contiguous"]:
            rows[name]["share_of_copy"] = share = 4 * copy / rows[name]["tessera"]["ms"]
            print(f"{name} runs at {share:.0%} of the faster copy's bandwidth. The target is 80%.")
        return rows
