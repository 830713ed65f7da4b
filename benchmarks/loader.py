"""PyTorch's side of loader.cpp: timm's transform in a DataLoader, whose workers are up before the timed epoch."""

import sys
import time
import warnings

import timm.data
import torch
import torchvision

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    transform = timm.data.create_transform(224, is_training=True, color_jitter=0.4, auto_augment="rand-m9-mstd0.5-inc1",
                                           interpolation="bicubic", re_prob=0.25, re_mode="pixel")
    photos = torchvision.datasets.ImageFolder(sys.argv[1], transform)
    for workers in (1, 4, 8):
        loader = torch.utils.data.DataLoader(photos, 32, shuffle=True, num_workers=workers, persistent_workers=True)
        for _ in range(2):
            start = time.perf_counter()
            seen = sum(len(images) for images, _ in loader)
        print(f"1,000 images, workers: {workers}\t{(time.perf_counter() - start) / seen * 1e6:.3f}", flush=True)
        del loader
