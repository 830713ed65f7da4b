"""Checks Tessera against Python's safetensors and PyTorch. The tests need only the files that it has written.

  python_check.py files                   writes files/theirs*, and checks that Python reads files/ours* and version1
  python_check.py logits CLASSIFY PHOTO...  checks classify's logits for timm/resnet50.a1_in1k, which it downloads

Needs torch, safetensors and huggingface_hub, and for logits timm.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import huggingface_hub
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

FILES = pathlib.Path(__file__).resolve().parent / "files"


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def files():
    common = {
        "image": torch.arange(24.0).reshape(2, 3, 2, 2),
        "f64": torch.tensor([0.1, -2, 1e300], dtype=torch.float64),
        "f16": torch.tensor([0.5, -2, 3], dtype=torch.float16),
        "bf16": torch.tensor([0.5, -2, 3], dtype=torch.bfloat16),
        "i32": torch.tensor([1, -2, 3], dtype=torch.int32),
        "u8": torch.tensor([1, 2, 255], dtype=torch.uint8),
        "bool": torch.tensor([True, False, True]),
        "scalar": torch.tensor(2**60 + 1),
        '"émpty"\n': torch.zeros(0, 3),
    }
    theirs = {**common, "foreign.f8": torch.ones(3).to(torch.float8_e4m3fn)}
    for bits in 8, 16:
        theirs[f"foreign.i{bits}"] = common["i32"].to(getattr(torch, f"int{bits}"))
    for bits in 16, 32, 64:
        theirs[f"foreign.u{bits}"] = common["u8"].to(getattr(torch, f"uint{bits}"))
    save_file(theirs, FILES / "theirs.safetensors")
    (FILES / "theirs").mkdir(exist_ok=True)
    huggingface_hub.save_torch_state_dict(theirs, FILES / "theirs", max_shard_size=140)

    assert_equal(load_file(FILES / "ours.safetensors"), common)
    assert safe_open(FILES / "ours.safetensors", "pt").metadata() == {"format": "pt", "note": 'a "quote"'}
    index = json.loads((FILES / "ours/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in common.values())
    assert_equal({name: load_file(FILES / "ours" / file)[name] for name, file in index["weight_map"].items()}, common)
    run = load_file(FILES / "version1.safetensors")
    assert_equal(run["optimizer.state.model.weight.momentum_buffer"], torch.full((3, 2), 1.25))
    print("Python reads our files")


def logits(classify, *photos):
    import timm
    from PIL import Image
    from torchvision import transforms

    weights = huggingface_hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    model = timm.create_model("resnet50").eval()
    model.load_state_dict(load_file(weights))
    crop = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    normalise = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    )
    crops = [crop(Image.open(photo).convert("RGB")) for photo in photos]
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        expected = model(torch.stack([normalise(each) for each in crops]))
        # Both sides get the same pixels, so that this compares networks and not resizing.
        paths = [f"{folder}/{i}.png" for i in range(len(crops))]
        for each, path in zip(crops, paths):
            each.save(path)
        for ranks in "1", "3":
            flags = ["--ranks", ranks, "--resize", "224", "--logits", f"{folder}/logits"]
            subprocess.run([classify, weights, *paths, *flags], check=True, stdout=subprocess.DEVNULL)
            error = (load_file(f"{folder}/logits")["logits"] - expected).abs().max().item()
            print(f"{ranks} ranks: logits differ by at most {error:.1e}")
            assert error < 1e-3


if len(sys.argv) < 2 or sys.argv[1] not in ("files", "logits"):
    sys.exit(__doc__)
globals()[sys.argv[1]](*sys.argv[2:])
