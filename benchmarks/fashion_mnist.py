"""PyTorch's side of examples/fashion_mnist.cpp: the same network and recipe, in one process on all cores."""

import gzip

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock


def read(name, header):
    with gzip.open(f"/usr/share/datasets/fashion-mnist/{name}-ubyte.gz") as file:
        return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8, offset=header)


def dataset(prefix):
    images = (read(f"{prefix}-images-idx3", 16).reshape(-1, 1, 28, 28) - 72.9) / 90
    return images.contiguous(memory_format=torch.channels_last), read(f"{prefix}-labels-idx1", 8).long()


def halving_block(channels):
    shortcut = nn.Sequential(nn.Conv2d(channels, 2 * channels, 1, 2, bias=False), nn.BatchNorm2d(2 * channels))
    return BasicBlock(channels, 2 * channels, 2, shortcut)


torch.manual_seed(1)
stem = [nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
blocks = nn.Sequential(BasicBlock(16, 16), halving_block(16), halving_block(32))
for weight in (each for each in blocks.parameters() if each.dim() == 4):
    nn.init.kaiming_normal_(weight, mode="fan_out")
model = nn.Sequential(*stem, blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
model.to(memory_format=torch.channels_last)

images, labels = dataset("train")
batches = [batch for _ in range(2) for batch in torch.randperm(len(labels)).split(128)]
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=len(batches), cycle_momentum=False)
for batch in batches:
    nn.functional.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.05).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()

images, labels = dataset("t10k")
with torch.inference_mode():
    predictions = torch.cat([model.eval()(part).argmax(1) for part in images.split(256)])
print(f"test accuracy: {(predictions == labels).double().mean():.1%}")
