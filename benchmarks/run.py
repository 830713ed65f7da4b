"""Measures Tessera beside its peers, and writes the manual's figures. `./dev bench` builds the programs and runs this."""

import argparse
import json
import pathlib
import sys

import cpu_sections
import gpu_sections
import pages
import report

ROOT = pathlib.Path(__file__).resolve().parent.parent
BATCHES = [1, 2, 4, 8, 16]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=dict.fromkeys(cpu_sections.SECTIONS + gpu_sections.SECTIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch and torchvision")
    parser.add_argument("--rounds", type=int, choices=range(1, 1000), metavar="N", help="timed turns a side: 5, or 30 on a GPU")
    parser.add_argument("--ranks", type=int, nargs="+", choices=[1, 2], help="both; on GPUs, which need one a rank, 1")
    parser.add_argument("--batches", type=int, nargs="+", choices=range(1, 65), metavar="N", default=BATCHES, help="images a rank")
    parser.add_argument("--compile", action="store_true", help="also time ResNet-50, Swin and the GPT under torch.compile")
    parser.add_argument("--photos", type=pathlib.Path, help="a folder of class folders, for the loader")
    parser.add_argument("--language-model", type=pathlib.Path, help="SmolLM2-135M's folder; by default its sizes, with random weights")
    parser.add_argument("--llama-bench", default="llama-bench", help="that program of llama.cpp's")
    parser.add_argument("--no-write", action="store_true", help="leave README.md and docs/ as they are")
    parser.add_argument("--build", type=pathlib.Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()

    on_gpu = args.device == "cuda"
    sections = gpu_sections.SECTIONS if on_gpu else cpu_sections.SECTIONS
    args.only = args.only or sections
    args.rounds = args.rounds or (30 if on_gpu else 5)
    args.ranks = args.ranks or ([1] if on_gpu else [1, 2])
    if not set(args.only) <= set(sections):
        parser.error(f"with --device {args.device}, the sections are {', '.join(sections)}")
    return args


def command_of(section, args):
    """What repeats a section as it was run, without this machine's paths."""
    words = ["./dev bench --python PYTHON --only", section, "--rounds", args.rounds]
    if section == "training" and args.batches != BATCHES:
        words += ["--batches", *args.batches]
    if section in ["training", "gpt"]:
        words += ["--ranks", *args.ranks] * (args.ranks != [1, 2]) + ["--compile"] * args.compile
    if section == "swin" and args.compile:
        words.append("--compile")
    if section == "loader" and args.photos:
        words.append("--photos FOLDER")
    if section in ["decoding", "lora", "tokenize"] and args.language_model:
        words.append("--language-model FOLDER")
    return " ".join(map(str, words))


def main():
    args = parse_arguments()
    on_gpu = args.device == "cuda"
    benchmarks = (gpu_sections.GpuBenchmarks if on_gpu else cpu_sections.CpuBenchmarks)(args)
    writes = benchmarks.torch and not on_gpu and not args.no_write  # Without the peer, the tables would lose their point.
    figures = args.build / "benchmark.json"
    results = {"machine": benchmarks.machine()}
    if figures.exists() and (earlier := json.loads(figures.read_text())).get("machine") == results["machine"]:
        results = earlier  # Sections that are not run keep their last results.
    machine = ", ".join(value for value in results["machine"].values() if value)
    print(machine)
    for section in args.only:
        print(f"\n{section}", flush=True)
        results[section] = rows = getattr(benchmarks, section)()
        figures.write_text(json.dumps(results, indent=2) + "\n")
        if on_gpu or not rows:
            continue
        print(report.TABLES[section](rows), flush=True)
        if writes:
            pages.write(ROOT, section, rows, machine, command_of(section, args))
    print(f"\nThe figures are in {figures}{', README.md and docs/performance.md' if writes else ''}.")
    if writes and (others := pages.from_other_machines(ROOT, machine)):
        print(f"The manual's tables should be of one machine. To replace the rest, run --only {' '.join(others)}")


main()
