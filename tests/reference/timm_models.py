"""A tiny Swin and ViT from timm, and that ViT under Hugging Face's names. Their weights go to tests/models/timm."""

import pathlib

import timm
import torch
import transformers
from safetensors.torch import save_file
from writer import Writer, pattern

FOLDER = pathlib.Path(__file__).resolve().parents[1] / "models/timm"


def randomised(model):
    """Every parameter matters to the logits, and is exact in 16 bits."""
    for name, each in model.named_parameters():
        each.data = (torch.randn_like(each) * 0.3 + ("norm" in name and "weight" in name)).bfloat16().double()
    return model


def write(name, model, shape):
    """The logits, and those after a step of SGD, which test every gradient."""
    save_file({key: each.bfloat16() for key, each in model.state_dict().items()}, FOLDER / f"{name}.safetensors")
    images = pattern(shape, 0)
    out.tensor(f"{name}.logits", model(images))
    torch.nn.functional.cross_entropy(model(images), torch.arange(len(images))).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    out.tensor(f"{name}.stepped", model(images))


with Writer(__file__) as out:
    FOLDER.mkdir(exist_ok=True)
    # 14 x 12 patches: windows are padded and shifted, odd sides merge, and the last layer has a smaller window.
    swin = timm.models.SwinTransformer(img_size=(28, 24), patch_size=2, num_classes=5, embed_dim=6, depths=(2, 2, 1),
                                       num_heads=(1, 2, 4), window_size=4, mlp_ratio=2, drop_path_rate=0)
    write("swin", randomised(swin), (4, 3, 28, 24))
    vit = timm.models.VisionTransformer(img_size=12, patch_size=4, num_classes=5, embed_dim=8, depth=3, num_heads=4, mlp_ratio=2)
    write("vit", randomised(vit), (4, 3, 12, 12))
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=5, hidden_size=8, num_hidden_layers=3,
                                    num_attention_heads=4, intermediate_size=16, layer_norm_eps=1e-3)
    theirs = randomised(transformers.ViTForImageClassification(config)).eval()
    out.tensor("hugging_face.logits", theirs(pattern((4, 3, 12, 12), 0)).logits)
    theirs.bfloat16().save_pretrained(FOLDER / "hugging_face")
