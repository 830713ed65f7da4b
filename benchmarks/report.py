"""Turns each section's figures into Markdown: a table for docs/performance.md, and for some a sentence for the README."""

import math

PEERS = {"best": "PyTorch at its best", "stock": "Stock PyTorch", "MKL": "PyTorch on MKL", "oneDNN": "PyTorch on oneDNN",
         "compiled": "`torch.compile`", "float": "Tessera in `float`", "autocast": "PyTorch's autocast"}
CASES = {
    "batch_norm/channels_last": "Batch norm, channels-last",
    "batch_norm/contiguous": "Batch norm, contiguous",
    "batch_norm/channels_last/2_ranks": "Batch norm, channels-last on 2 ranks",
    "roi_align/channels_last": "RoiAlign, channels-last",
    "roi_align/contiguous": "RoiAlign, contiguous",
    "trunc_normal": "`trunc_normal_`",
}


def number(value):
    """At least three digits, and never an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def timed(side, scale=1):
    return f"{number(side['ms'] * scale)} ±{side['spread']:.0%}" if side else ""


def span(ratios):
    low, high = f"{min(ratios):.1f}", f"{max(ratios):.1f}"
    return low if low == high else f"{low} to {high}"


def table(head, rows):
    """Its columns are padded, since the terminal shows it too."""
    widths = [max(map(len, column)) for column in zip(head, *rows)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def beside_peers(cases, title="Case", unit="ms", scale=1, more=None, names=PEERS):
    """`cases` are {name: {side: summary}}, and `more` is {a further heading: the function that gives a case's cell}."""
    peers = [side for side in PEERS if any(side in row for row in cases.values())]
    more = more or {}
    head = [title, f"Tessera, {unit}", *(each for side in peers for each in [f"{names[side]}, {unit}", "Ratio"]), *more]

    def cells(row):
        yield timed(row["tessera"], scale)
        for side in peers:
            yield from [timed(row[side], scale), number(row[side]["ratio"])] if side in row else ["", ""]
        yield from (cell(row) for cell in more.values())

    return table(head, [[CASES.get(name, name), *cells(row)] for name, row in cases.items()])


def largest_case(rows):
    return max(rows, key=lambda row: (row["batch"], -row["ranks"]))


def training(rows):
    more = {"Tessera synchronised, ms": lambda row: timed(row.get("synchronised")),
            "Share of peak": lambda row: f"{row['share_of_peak']:.0%}"}
    times = beside_peers({f"{row['ranks']} x {row['batch']}": row for row in rows}, "Ranks x batch", more=more)
    largest = largest_case(rows)
    memory = table([f"Resident memory at {largest['ranks']} x {largest['batch']}", "Peak, MB", "Growth after the third step, MB"],
                   [[name, f"{largest[side]['peak_mb']:,}", f"{largest[side]['growth_mb']:,}"]
                    for side, name in {"tessera": "Tessera", **PEERS}.items() if side in largest])
    return f"{times}\n\nThe peak of these cores is {rows[0]['peak_gflops']:.0f} GFLOP/s.\n\n{memory}"


def gpt(cases, names=PEERS):
    def memory(row):
        return " / ".join(f"{row[side]['peak_mb']:,}" for side in ["tessera", *PEERS] if side in row)

    return beside_peers(cases, more={"Peak MB, in that order": memory}, names=names)


def decoding(cases):
    more = {"llama.cpp, ms": lambda row: timed(row.get("llama.cpp")),
            "Its ratio": lambda row: number(row["llama.cpp"]["ratio"]) if "llama.cpp" in row else "",
            "Only reading, ms": lambda row: timed(row["reading"]),
            "Share of bandwidth": lambda row: f"{row['reading']['ratio']:.0%}"}
    return beside_peers(cases, "A token", more=more, names={"best": "`transformers`"})


def division(rows):
    return table(["Batch", "Threads", "CPU time, ms", "Serial share", "Longest path, ms", "Speed-up allowed"],
                 [[str(row["batch"]), str(row["threads"]), number(row["work"]),
                   f"{row['serial'] / row['work']:.1%}", number(row["path"]), f"{row['work'] / row['path']:.1f}"] for row in rows])


def gemm(rows):
    return table(["Product", "ms", "GFLOP/s", "Share of peak"],
                 [[f"`{row['product']}`", number(row["ms"]), number(row["gflops"]), f"{row['gflops'] / row['peak']:.0%}"] for row in rows])


def all_reduce(rows):
    return table(["KB", "Tessera on threads, µs", "Tessera on MPI, µs", "`MPI_Allreduce`, µs", "On MPI / bare"],
                 [[f"{row['kb']:,.0f}", *(number(row[side]) for side in ["threads", "mpi", "bare"]),
                   f"{row['mpi'] / row['bare']:.2f}"] for row in rows])


def checkpoints(rows):
    return table(["Tensors", "Size, MB", "Save, s", "Plain write, s", "Load, s", "Extra memory of both ranks, MB"],
                 [[f"{row['tensors']:,}", f"{row['mb']:,.0f}", *(f"{row[key]:.2f}" for key in ["save", "plain", "load"]),
                   f"{row['extra_mb']:.0f}"] for row in rows])


def background_save(rows):
    return table(["Weights", "Shard, MB", "Copying it, ms", "`save_async`, ms", "Stall over copy", "`save`, ms"],
                 [[row["layout"], f"{row['mb']:,.0f}", f"{row['copy']:.1f}", f"{row['stall']:.1f}",
                   f"{row['stall'] / row['copy']:.2f}", f"{row['save']:,.0f}"] for row in rows])


def split_sample(rows):
    def cells(sample, times, mb):
        (alone, halved), (whole, _, quartered) = times.values(), mb.values()
        return [sample.capitalize(), timed(alone), timed(halved), f"{halved['ms'] / alone['ms']:.2f}", f"{whole:,.0f}",
                f"{quartered:,.0f}", f"{quartered / whole:.1%}"]

    return table(["Sample", "1 rank, ms", "2 ranks, ms", "2 over 1", "1 rank, MB", "Each of 4, MB", "4 over 1"],
                 [cells(**row) for row in rows])


TABLES = {
    "training": training,
    "gpt": gpt,
    "bfloat16": gpt,
    "division": division,
    "decoding": decoding,
    "lora": lambda cases: gpt(cases, {"best": "PyTorch with PEFT"}),
    "models": beside_peers,
    "swin": gpt,
    "operators": beside_peers,
    "everyday": beside_peers,
    "attention": gpt,
    "loader": lambda cases: beside_peers(cases, names={"best": "PyTorch with timm"}),
    "tokenize": lambda cases: gpt(cases, {"best": "`tokenizers`"}),
    "dispatch": lambda cases: beside_peers(cases, unit="µs", scale=1e3, names={"best": "PyTorch's DTensor"}),
    "construction": beside_peers,
    "checkpoints": checkpoints,
    "background_save": background_save,
    "split_sample": split_sample,
    "gemm": gemm,
    "all_reduce": all_reduce,
    "fashion_mnist": lambda sides: table(["Side", "Seconds", "Test accuracy"],
                                         [[side, number(row["seconds"]), row["result"].split()[-1]] for side, row in sides.items()]),
    "build_time": lambda rows: table(["Program", "Seconds"], [[f"`{name}`", timed(row, 1e-3)] for name, row in rows.items()]),
}


def lead(rows):
    """The ratios to whichever peer is the fastest in each case."""
    return span([min(row[side]["ratio"] for side in PEERS if side in row) for row in rows])


def training_headline(rows):
    largest = largest_case(rows)
    share = largest["tessera"]["peak_mb"] / largest["stock"]["peak_mb"]
    return (f"A ResNet-50 trains **{lead(rows)} times as fast** as in PyTorch at its best, and at batch {largest['batch']} "
            f"in {share:.0%} of stock PyTorch's memory.")


HEADLINES = {
    "training": training_headline,
    "gpt": lambda cases: f"A small GPT trains **{lead(cases.values())} times as fast** as in PyTorch.",
}
