"""The sections on a Llama of SmolLM2-135M's sizes."""

import contextlib
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

from harness import BEST, HERE, output_of, with_ratios
from workers import summary, timed_cases

CONTEXTS = [16, 2048]


class LanguageModelSections:
    """Methods for a `Harness`."""

    def has_peft(self, section):
        found = self.torch and subprocess.run([self.args.python, "-c", "import peft"], capture_output=True).returncode == 0
        if not found:
            print(f"{section} is skipped: its model is written by a --python that has transformers and peft.")
        return found

    @contextlib.contextmanager
    def language_model(self):
        """Gives the flags that name the model, and the folder with what else the sides need."""
        with tempfile.TemporaryDirectory(dir=self.args.build) as folder:
            model = ["--model", self.args.language_model or f"{folder}/model"]
            output_of(self.args.python, HERE / "language_model.py", "prepare", *model, "--state", folder)
            yield model, pathlib.Path(folder)

    def llama_cpp(self, state):
        """{case: summary}, in whichever 16-bit dtype and with whichever attention it is the fastest after a short prompt."""
        def times(*flags):
            command = [self.args.llama_bench, "-p", "0", "-t", str(len(os.sched_getaffinity(0))), "-o", "json", *flags]
            return json.loads(output_of(*command))

        files = ",".join(map(str, sorted(state.glob("*.gguf"))))
        fastest = max(times("-m", files, "-n", "16", "-r", "2"), key=lambda run: run["avg_ts"])["model_filename"]
        cases = {}
        for run in times("-m", fastest, "-n", "64", "-fa", "0,1", "-d", ",".join(map(str, CONTEXTS)), "-r", str(self.runs())):
            cases.setdefault(f"After {run['n_depth']} tokens", []).append(summary([1e3 / each for each in run["samples_ts"]]))
        return {case: min(tried, key=lambda side: side["ms"]) for case, tried in cases.items()}

    def decoding(self):
        if not self.has_peft("decoding"):
            return None
        with self.language_model() as (model, state):
            flags = [*model, "--contexts", *map(str, CONTEXTS)]
            sides = {"tessera": ([self.programs / "decoding", *flags], None),
                     "best": ([self.args.python, HERE / "language_model.py", "decoding", *flags], BEST)}
            cases = timed_cases(sides, self.runs())
            if shutil.which(self.args.llama_bench):
                for case, side in self.llama_cpp(state).items():
                    cases[case]["llama.cpp"] = side
            else:
                print("llama.cpp was not found. Install conda-forge's, and pass --llama-bench.")
        return {case: with_ratios({**row, "reading": cases[f"{case}, reading"]["tessera"]}) for case, row in cases.items() if "best" in row}

    def lora(self):
        def check(ours, theirs):
            if not all(abs(a - b) <= 1e-3 for a, b in zip(ours, theirs)):
                sys.exit(f"From the same adapters, our losses are {ours} and PEFT's {theirs}.")

        if not self.has_peft("lora"):
            return None
        with self.language_model() as (model, state):
            peer = [self.args.python, HERE / "language_model.py", "lora", *model, "--state", state]
            sides = {"best": ([peer], BEST), "tessera": ([[self.programs / "lora", *model, "--state", state]], None)}
            return {"4 x 512 tokens": self.take_turns(sides, check)}
