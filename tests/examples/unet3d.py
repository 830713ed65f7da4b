"""Runs the U-Net on NIfTI scans as a user would: python unet3d.py UNET3D."""

import gzip
import itertools
import json
import pathlib
import random
import re
import struct
import subprocess
import sys
import tempfile

UNET = sys.argv[1]
DATATYPES = {"B": 2, "h": 4, "i": 8, "f": 16, "d": 64, "b": 256, "H": 512, "I": 768, "q": 1024, "Q": 1280}


def write_nifti(path, dims, values, kind, order="<", slope=0.0, intercept=0.0):
    """A NIfTI-1 file. `dims` start with x, which runs fastest in `values`."""
    header = bytearray(352)
    struct.pack_into(f"{order}i", header, 0, 348)
    struct.pack_into(f"{order}8h", header, 40, len(dims), *dims, *[1] * (7 - len(dims)))
    struct.pack_into(f"{order}2h", header, 70, DATATYPES[kind], 8 * struct.calcsize(kind))
    struct.pack_into(f"{order}11f", header, 76, *[1] * 8, 352, slope, intercept)
    header[344:348] = b"n+1\0"
    data = bytes(header) + struct.pack(f"{order}{len(values)}{kind}", *values)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def write_task(folder):
    """A scan in each stored type, with two channels and a box that is bright in the second. Returns their values."""
    entries, scans = [], []
    for index, kind in enumerate(DATATYPES):
        dims = [random.randint(9, 14) for _ in range(3)]
        corner = [random.randint(0, extent - 6) for extent in dims]
        labels = [int(all(0 <= at - start < 6 for at, start in zip(voxel[::-1], corner)))
                  for voxel in itertools.product(*map(range, dims[::-1]))]
        stored = [random.randint(0, 30) for _ in labels] + [random.randint(0, 30) + 90 * label for label in labels]
        slope, intercept = [(0.0, 7.0), (0.5, -1024.0), (float("nan"), 0.0)][index % 3]
        name = f"scan_{index}.nii" + ".gz" * (index % 4 != 3)
        write_nifti(folder / "imagesTr" / name, [*dims, 2], stored, kind, "<>"[index % 2], slope, intercept)
        write_nifti(folder / "labelsTr" / name, dims, labels, "Bf"[index % 2])
        entries.append({"image": f"./imagesTr/{name}", "label": f"./labelsTr/{name}"})
        scans.append((dims, [value * slope + intercept if slope > 0 else value for value in stored]))
    (folder / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "box"}, "training": entries}))
    return scans


def run(*flags, status=0):
    done = subprocess.run([UNET, *map(str, flags)], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def numbers(pattern, output):
    return [float(number) for number in re.findall(pattern + r" ([-+.\de]+)", output)]


random.seed(0)
with tempfile.TemporaryDirectory() as temporary:
    root = pathlib.Path(temporary)
    scans = write_task(root)
    for line, (dims, values) in zip(run("--data", root, "--check", "--ranks", 11).splitlines(), scans, strict=True):
        assert str([1, 2, *dims[::-1]]) in line, line
        wanted = [min(values), sum(values) / len(values), max(values)]
        assert all(abs(a - b) < 1e-3 for a, b in zip(numbers("(?:least|mean|most)", line), wanted, strict=True)), line

    alone, split = (run("--data", root, "--split", "depth", "--ranks", ranks, "--steps", 40) for ranks in [1, 3])
    assert all(abs(a - b) < 1e-3 for a, b in zip(numbers("loss", alone), numbers("loss", split), strict=True)), (alone, split)
    for output in [split, run("--data", root, "--patch", 12, "--steps", 40)]:
        assert len(numbers("loss", output)) == 4 and numbers("volumes:", output)[0] > 0.9, output

    for name, missing in [("scan_0.nii.gz", 100), ("scan_0.nii.gz", 3), ("scan_3.nii", 1)]:
        path = root / "imagesTr" / name
        whole = path.read_bytes()
        path.write_bytes(whole[:-missing])
        assert f"{path} is cut off" in run("--data", root, "--split", "depth", "--ranks", 3, status=1)
        path.write_bytes(whole)
    labels = root / "labelsTr" / "scan_1.nii.gz"
    write_nifti(labels, scans[1][0], [2] * (len(scans[1][1]) // 2), "B")
    assert f"{labels} has the label 2" in run("--data", root, "--check", status=1)
    write_nifti(labels, [2, 3, 4], [0] * 24, "B")
    assert f"{labels} is [1, 4, 3, 2]" in run("--data", root, status=1)
