"""Runs finetune and classify as a user would. usage: finetune.py FINETUNE CLASSIFY"""

import json
import pathlib
import random
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import zlib

FINETUNE, CLASSIFY = sys.argv[1:]
COLOURS = {"blue": (30, 30, 200), "green grass": (30, 200, 30), "red": (200, 30, 30)}
MODELS = pathlib.Path(__file__).resolve().parents[1] / "models/timm"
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

    def finetune(out, *flags, ranks=2, epochs=4):  # 27 photos to train on: 4 steps an epoch, the last with 3.
        common = "--size", 40, "--batch", 8, "--epochs", epochs, "--save-every", 3, "--ranks", ranks, "--out", root / out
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

    finish(finetune("other", "--model", "resnet10", "--lr", 1e-4, "--seed", 1, epochs=1), 0)

    # From weights, with another number of classes, and on to another number of ranks.
    write_png(root / "photos/white/0.png", (220, 220, 220))
    finish(finetune("broken"), 1, "classes: 3 names", "then, 4 names")
    weights = "--weights", root / "broken/model.safetensors"
    finish(interrupt(finetune("next", *weights), "next", signal.SIGINT, logged(1)), 130)
    finish(interrupt(finetune("next", *weights, ranks=3), "next", signal.SIGTERM, logged(5), "resuming"), 143)
    finish(finetune("next", "--weights", root / "other/model.safetensors"), 1, "--weights: a file with checksum")
    finish(finetune("next", "--model", "resnet10"), 1, "then, none now")

    write_png(root / "divided/train/red/0.png", COLOURS["red"])
    for name in "validation", "valid", "val":  # Each is read, as the error shows, and hides those before.
        write_png(root / "divided" / name / "stray/0.png", COLOURS["red"])
        finish(start(FINETUNE, root / "divided", "--out", root / "unused"), 1, f'/{name} has images of "stray"')


def forget_recipe(path):
    """Leaves a checkpoint with only what finetune 0.1 wrote."""
    content = path.read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.loads(content[8:end])
    kept = "format", "tessera.checkpoint", "tessera.value."
    header["__metadata__"] = {
        key: text for key, text in header["__metadata__"].items() if key.startswith(kept) and ".loader.data." not in key
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + content[end:])


def check_other_runs(root):
    photos, out = root / "photos", root / "out"
    for name, colour in COLOURS.items():
        for i in range(3):
            write_png(photos / name / f"{i}.png", colour)

    def finetune(photos=photos, **changes):  # 8 photos to train on: 2 steps an epoch.
        flags = {"model": "resnet10", "size": 33, "batch": 4, "epochs": 2, "lr": 0.001, "out": out, **changes}
        return start(FINETUNE, photos, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()))

    def refused(*words, **changes):
        before = {path: path.read_bytes() for path in out.iterdir()}
        finish(finetune(**changes), 1, *words)
        assert before == {path: path.read_bytes() for path in out.iterdir()}, words

    finish(finetune(), 0)
    refused("--batch: 4 then, 8 now", "--size: 33 then, 40 now", "--seed: 0 then, 1 now", batch=8, size=40, seed=1)
    refused("--model: resnet10 then, resnet18 now", model="resnet18")
    refused("has trained for 4 steps, and --epochs 1 makes 2", epochs=1)
    refused("has finished 2 epochs with --lr 0.001", lr=0.002)
    renamed = shutil.copytree(photos, root / "renamed")
    (renamed / "red").rename(renamed / "rose")
    refused("classes: 3 names", photos=renamed)
    changed = shutil.copytree(photos, root / "changed")
    (changed / "red/0.png").write_bytes((photos / "red/0.png").read_bytes()[::-1])
    refused("training photos: 8 with", photos=changed)
    refused("would count as a class", out=photos / "out")
    finish(finetune(shutil.copytree(photos, root / "moved"), epochs=3, lr=0.002), 0, "resuming after step 4 of 6")

    forget_recipe(out / "checkpoint.safetensors")
    refused("the classes in its labels.txt", photos=renamed, epochs=4)
    refused("another --batch", batch=2, epochs=4)
    finish(finetune(epochs=4), 0, "resuming after step 6 of 8")
    (out / "checkpoint.safetensors").unlink()
    refused("this run would replace it")

    # Only the clock can save within the one long epoch. A second job is refused, but not once the first is killed.
    for i in range(2000):
        (photos / "red" / f"link{i}.png").symlink_to("0.png")
    long = {"out": root / "long", "epochs": 1, "save_every": 10**6, "save_seconds": 0.01}
    first = finetune(**long)
    try:
        while not (root / "long/checkpoint.safetensors").exists():
            assert first.poll() is None, first.communicate()[0]
            time.sleep(0.001)
        first.send_signal(signal.SIGSTOP)
        finish(finetune(**long), 1, "another job is running in")
    finally:
        first.kill()
    assert "validation:" not in finish(first, -9)
    second = finetune(**long)
    line = second.stdout.readline()
    second.kill()
    finish(second, -9)
    assert "resuming after step" in line, line


def check_transformers(root):
    """From timm's Swin and Hugging Face's ViT, with all of timm's recipe. A run that is stopped ends with the same bytes."""
    for name, colour in COLOURS.items():
        for i in range(10):
            write_png(root / "photos" / name / f"{i}.png", colour)
    photos = [root / "photos" / name / "5.png" for name in COLOURS]
    recipe = "--mixup", 0.8, "--cutmix", 1, "--smoothing", 0.1, "--drop-path", 0.1, "--ema", 0.9
    for name, size in ("swin.safetensors", 28), ("hugging_face", 12):
        def finetune(out, *flags):
            return start(FINETUNE, root / "photos", "--weights", MODELS / name, "--size", size, "--batch", 9, "--epochs", 12,
                         "--lr", 0.01, "--ranks", 2, "--out", root / name / out, *flags)

        finish(finetune("unbroken", *recipe), 0, "accuracy 100.0%")
        lines = finish(start(CLASSIFY, root / name / "unbroken", *photos, "--size", size, "--ranks", 3), 0).splitlines()
        assert [line.split("%  ")[1] for line in lines[1::4]] == list(COLOURS), lines
        finish(finetune("unbroken", "--rand-augment"), 1, "--ema: 0.9 then, 0 now", "--rand-augment: off then, on now")
        stopped = finetune("broken", *recipe)
        stopped.stdout.readline()
        stopped.terminate()
        stopped.communicate()
        finish(finetune("broken", *recipe), 0, "resuming after step")
        for file in RESULTS:
            assert (root / name / "broken" / file).read_bytes() == (root / name / "unbroken" / file).read_bytes(), file
    finish(finetune("augmented", "--rand-augment"), 0)
    finish(start(CLASSIFY, MODELS / "hugging_face", photos[0], "--size", 12, "--mean", "0.4,0.5,0.6", "--std", "1,1,1"), 0, "class 4")
    finish(start(CLASSIFY, MODELS / "hugging_face", photos[0]), 1, "takes images of [12, 12]. Give that --size")


def check_layouts(root):
    def first_line(*folders):
        photos = pathlib.Path(tempfile.mkdtemp(dir=root))
        for folder in folders:
            for i in range(6):
                write_png(photos / folder / f"{i}.png", COLOURS["red"], side=4)
        job = start(FINETUNE, photos, "--model", "resnet10", "--size", 33, "--out", f"{photos}-out")
        line = job.stdout.readline()
        job.kill()
        job.communicate()
        return line.replace(str(photos), "ROOT")

    for train, val in ("Train", "Val"), ("training", "validation"), ("seg_train", "VAL2017"), ("TrainSet", "dev"):
        line = first_line(*(f"{part}/{name}" for part in (train, val, "Test") for name in "abc"))
        assert f"18 photos of 3 classes in ROOT/{train}, and validating on 18 in ROOT/{val}" in line, line
    for folders, words in {
        ("training_set/a", "training_set/b", "training_set/c", "test_set/a"): "3 classes in ROOT/training_set,",
        ("car", "train", "test tube"): "3 classes in ROOT,",
        ("car", "bullet train/old", "bullet train/new"): "2 classes in ROOT,",
        ("car", "train/old", "train/new"): "may be one class, or hold them all",
        ("Train", "Val"): "no training folder with class folders",
        ("val/a", "test/a"): "no training folder with class folders",
    }.items():
        line = first_line(*folders)
        assert words in line, (folders, line)


for each in check, check_other_runs, check_transformers, check_layouts:
    with tempfile.TemporaryDirectory() as folder:
        each(pathlib.Path(folder))
