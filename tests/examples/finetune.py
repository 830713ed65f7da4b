"""Runs finetune and classify as a user would. usage: finetune.py FINETUNE CLASSIFY"""

import pathlib
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
import zlib

FINETUNE, CLASSIFY = sys.argv[1:]
COLOURS = {"blue": (30, 30, 200), "green grass": (30, 200, 30), "red": (200, 30, 30)}
RESULTS = "model.safetensors", "checkpoint.safetensors", "log.csv", "labels.txt"


def write_png(path, colour, side=48):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + bytes(level + random.randrange(-30, 30) for level in colour * side) for _ in range(side))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


def start(*arguments):
    return subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, status, *words):
    output = process.communicate()[0]
    assert process.returncode == status and all(each in output for each in words), (process.returncode, words, output)
    return output


def check(root):
    random.seed(0)
    for name, colour in COLOURS.items():
        for i in range(10):
            write_png(root / "photos" / name / f"{i}.png", colour)

    def finetune(out, *flags, ranks=2):  # 27 photos to train on: 4 steps an epoch, the last with 3.
        common = "--size", 40, "--batch", 8, "--epochs", 4, "--save-every", 3, "--ranks", ranks, "--out", root / out
        return start(FINETUNE, root / "photos", *common, *(flags or ("--model", "resnet10", "--lr", 0.003)))

    def interrupt(process, out, how, ready, first_words=""):
        line = process.stdout.readline()
        assert first_words in line, line
        while not ready(root / out):
            assert process.poll() is None, process.communicate()[0]
            time.sleep(0.001)
        process.send_signal(how)
        return process

    def logged(step):
        return lambda out: (out / "log.csv").exists() and f",{step}," in (out / "log.csv").read_text()

    def saving(out):
        return (out / "checkpoint.safetensors.partial").exists()

    finish(finetune("unbroken"), 0, "epoch 4/4", "accuracy 100.0%")
    assert len((root / "unbroken/log.csv").read_text().splitlines()) == 1 + 16 + 4

    finish(interrupt(finetune("broken"), "broken", signal.SIGTERM, logged(1)), 143, "stopped after step")
    finish(interrupt(finetune("broken"), "broken", signal.SIGKILL, saving, "resuming after step"), -9)
    finish(interrupt(finetune("broken"), "broken", signal.SIGTERM, logged(8)), 143)  # About when it validates.
    finish(interrupt(finetune("broken"), "broken", signal.SIGKILL, logged(11)), -9)
    finish(finetune("broken"), 0, "resuming after step")
    for name in RESULTS:
        assert (root / "broken" / name).read_bytes() == (root / "unbroken" / name).read_bytes(), name

    photos = [root / "photos" / name / "5.png" for name in COLOURS]  # Those that were held out.
    lines = finish(start(CLASSIFY, root / "broken", *photos, "--size", 40, "--ranks", 2), 0).splitlines()
    assert [line.split("%  ")[1] for line in lines[1::4]] == list(COLOURS), lines
    for name, flags in {"bilinear": [], "bicubic": ["--bicubic"]}.items():
        finish(start(CLASSIFY, root / "broken", photos[0], "--size", 40, "--logits", root / name, *flags), 0)
    assert (root / "bilinear").read_bytes() != (root / "bicubic").read_bytes()
    finish(start(CLASSIFY, root / "broken/log.csv", photos[0]), 1, "log.csv: not a safetensors file")

    # From weights, with another number of classes, and on to another number of ranks.
    write_png(root / "photos/white/0.png", (220, 220, 220))
    finish(finetune("broken"), 1, "model.fc.bias is [3] in the file, but [4] here")
    weights = "--weights", root / "broken/model.safetensors"
    finish(interrupt(finetune("next", *weights), "next", signal.SIGINT, logged(1)), 130)
    finish(interrupt(finetune("next", *weights, ranks=3), "next", signal.SIGTERM, logged(5), "resuming"), 143)

    write_png(root / "divided/train/red/0.png", COLOURS["red"])
    for name in "validation", "valid", "val":  # Each is read, as the error shows, and hides those before.
        write_png(root / "divided" / name / "stray/0.png", COLOURS["red"])
        finish(start(FINETUNE, root / "divided", "--out", root / "unused"), 1, f'/{name} has images of "stray"')


with tempfile.TemporaryDirectory() as folder:
    check(pathlib.Path(folder))
