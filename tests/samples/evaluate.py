"""Runs the program made of evaluate.cpp on five images, with a ResNet-50 whose weights always choose class 1."""

import json
import math
import pathlib
import shutil
import struct
import subprocess
import sys
import tempfile

IMAGES = pathlib.Path(__file__).resolve().parents[1] / "data" / "images"


def resnet50():
    """PyTorch's names and shapes."""

    def layer(conv, norm, *shape):
        yield f"{conv}.weight", shape
        yield from ((f"{norm}.{name}", shape[:1]) for name in ("weight", "bias", "running_mean", "running_var"))
        yield f"{norm}.num_batches_tracked", ()

    yield from layer("conv1", "bn1", inputs := 64, 3, 7, 7)
    for stage, blocks in enumerate([3, 4, 6, 3]):
        width = 64 << stage
        for block in range(blocks):
            at = f"layer{stage + 1}.{block}"
            for i, shape in enumerate([(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)], 1):
                yield from layer(f"{at}.conv{i}", f"{at}.bn{i}", *shape)
            if block == 0:
                yield from layer(f"{at}.downsample.0", f"{at}.downsample.1", 4 * width, inputs, 1, 1)
            inputs = 4 * width
    yield from [("fc.weight", (1000, inputs)), ("fc.bias", (1000,))]


def write_weights(path, bias):
    """All is zero but the last tensor, which is the classifier's bias."""
    header, end = {}, 0
    for name, shape in resnet50():
        dtype, size = ("F32", 4 * math.prod(shape)) if shape else ("I64", 8)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(end - len(bias), 1)
        file.write(bias)


with tempfile.TemporaryDirectory() as name:
    folder = pathlib.Path(name)
    write_weights(folder / "weights", bias := struct.pack("<1000f", 0, 1, *[0] * 998))
    for label, files in {"a": ["cmyk.jpg", "rgba.png"], "b": ["grey.jpg", "exif_6.jpg", "png.JPEG"]}.items():
        (folder / "photos" / label).mkdir(parents=True)
        for file in files:
            shutil.copy(IMAGES / file, folder / "photos" / label)
    print(output := subprocess.check_output([sys.argv[1], "weights", "photos", "copy"], cwd=folder, text=True))
    if not output.startswith("3 right of 5, "):
        sys.exit("Three of the five images are of class 1.")
    if bias not in (folder / "copy").read_bytes():
        sys.exit("The copy lacks the classifier's bias.")
