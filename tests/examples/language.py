"""Runs the programs for language models as a user would: python language.py FINETUNE_TEXT GENERATE LANGUAGE."""

import json
import math
import pathlib
import random
import re
import shutil
import struct
import subprocess
import sys
import tempfile

FINETUNE, GENERATE, SAMPLE = sys.argv[1:]
TOKENIZER = pathlib.Path(__file__).resolve().parents[1] / "text" / "tokenizers" / "smollm2" / "tokenizer.json"
TEXT = "one, two, three: déjà vu"


def write_model(folder):
    """A random Llama with 2 blocks, for the tokenizer of the tests."""
    folder.mkdir()
    shutil.copy(TOKENIZER, folder)
    config = {"vocab_size": 600, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4,
              "max_position_embeddings": 64, "eos_token_id": 594}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"model.embed_tokens": [600, 16], "model.norm": [16], "lm_head": [600, 16]}
    for block in ["model.layers.0.", "model.layers.1."]:
        shapes |= {f"{block}{name}_layernorm": [16] for name in ["input", "post_attention"]}
        shapes |= {f"{block}self_attn.{name}_proj": [16, 16] for name in "qkvo"}
        shapes |= {f"{block}mlp.{name}_proj": [16, 16] for name in ["gate", "up", "down"]}
    header, data = {}, b""
    for name, shape in shapes.items():
        values = [random.gauss(len(shape) == 1, 0.2) for _ in range(math.prod(shape))]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(values)]}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def run(*command, given=""):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 1, done.stderr
    return done.stdout + done.stderr


def validation_losses(output):
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", output)]


def close(ours, theirs):
    return len(ours) == len(theirs) and all(abs(a - b) < 1e-3 for a, b in zip(ours, theirs))


random.seed(0)
with tempfile.TemporaryDirectory() as temporary:
    root = pathlib.Path(temporary)
    write_model(root / "model")
    (root / "texts.txt").write_text(f"{TEXT}\nfour\n" * 20, encoding="utf-8")
    job = [FINETUNE, "--model", root / "model", "--train", root / "texts.txt", "--batch", 4, "--lr", 0.03]

    # The whole model learns the text by heart, and stops where that ends.
    run(*job, "--out", root / "full", "--epochs", 6, "--strategy", "zero3", "--ranks", 2)
    for ranks in [1, 3]:
        assert run(GENERATE, "--model", root / "full", "--ranks", ranks, given="one,") == TEXT[4:] + "\n"
    prompt, more, text = run(SAMPLE, root / "full", 2, 4, given="one,").splitlines()
    assert prompt and len(more.split()) == 4 and text and TEXT[4:].startswith(text), (prompt, more, text)

    (root / "full" / "checkpoint.safetensors").unlink()
    assert "holds a model" in refusal(*job, "--out", root / "full")
    short = refusal(*job, "--out", root / "short", "--length", 1)
    assert "texts cut off after 1 tokens: 38" in short and "no validation row has two tokens" in short, short

    lora = [*job, "--lora", 2, "--pack", "--length", 16, "--micro-batches", 2]
    alone = validation_losses(run(*lora, "--out", root / "lora"))
    assert len(alone) == 2 and alone[1] < alone[0] - 0.3, alone
    for strategy, ranks in {"data": 3, "zero1": 2, "zero3": 2, "tensor": 3, "pipeline": 2, "hybrid": 4, "context": 3}.items():
        losses = validation_losses(run(*lora, "--out", root / strategy, "--strategy", strategy, "--ranks", ranks))
        assert close(losses, alone), (strategy, losses, alone)
    write = [GENERATE, "--model", root / "model", "--prompt", "one", "--tokens", 8]
    assert run(*write, "--adapter", root / "lora") != run(*write)

    # A job that is killed goes on under another strategy, and ends as if it had not been.
    lora += ["--epochs", 5, "--save-every", 3]
    whole = validation_losses(run(*lora, "--out", root / "whole"))
    with subprocess.Popen(list(map(str, [*lora, "--out", root / "killed"])), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("epoch 2/5"))
        process.kill()
    resumed = run(*lora, "--out", root / "killed", "--strategy", "tensor", "--ranks", 2)
    assert "resuming after step" in resumed and close(validation_losses(resumed)[-1:], whole[-1:]), (resumed, whole)

    # Adapters mean nothing on other weights, so those are no way to go on.
    write_model(root / "other")
    other = [root / "other" if word == root / "model" else word for word in lora]
    assert re.search("--model: .* then, .* now", refusal(*other, "--out", root / "killed"))
