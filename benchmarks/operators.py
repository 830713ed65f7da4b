"""PyTorch's times for the work of operators.cpp, on two threads or a GPU. Prints "case<TAB>median milliseconds".

PyTorch is fastest when freed memory is reused, as Tessera's is. With glibc, run this with
MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000.
"""

import argparse
import statistics
import time

import torch
from torchvision.ops import roi_align


def batch_norm_job(memory_format):
    norm = torch.nn.BatchNorm3d(32)
    x, dy = (torch.rand(2, 32, 64, 64, 64).contiguous(memory_format=memory_format) for _ in range(2))
    x.requires_grad_()
    return lambda: torch.autograd.grad(norm(x), [x, norm.weight, norm.bias], dy)


def box_rows():
    for k in range(512):
        width, height = 4 + k * 37 % 61, 4 + k * 23 % 61
        x, y = k * 101 % (152 - width), k * 67 % (100 - height)
        yield k // 256, x, y, x + width, y + height


def roi_align_job(memory_format):
    x = torch.rand(2, 256, 100, 152).contiguous(memory_format=memory_format).requires_grad_()
    boxes = torch.tensor(list(box_rows()), dtype=torch.float32)
    dy = torch.rand(512, 256, 7, 7).contiguous(memory_format=memory_format)
    return lambda: torch.autograd.grad(roi_align(x, boxes, 7, sampling_ratio=2, aligned=True), x, dy)


def trunc_normal_job():
    x = torch.zeros(1 << 24)
    return lambda: torch.nn.init.trunc_normal_(x)


def copy_job():
    to, source = torch.zeros(1 << 24), torch.rand(1 << 24)
    return lambda: to.copy_(source)


def median_milliseconds(job, rounds, on_gpu):
    repeats = 20 if on_gpu else 1
    samples = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(repeats):
            job()
        if on_gpu:
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples[1:]) / repeats


CASES = {
    "batch_norm/channels_last": lambda: batch_norm_job(torch.channels_last_3d),
    "batch_norm/contiguous": lambda: batch_norm_job(torch.contiguous_format),
    "roi_align/channels_last": lambda: roi_align_job(torch.channels_last),
    "roi_align/contiguous": lambda: roi_align_job(torch.contiguous_format),
    "trunc_normal": trunc_normal_job,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="timed runs of each case")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if on_gpu:
        CASES["copy"] = copy_job
    torch.set_num_threads(2)
    for name, make_job in CASES.items():
        if arguments.only in name:
            with torch.device(arguments.device):
                job = make_job()
            print(f"{name}\t{median_milliseconds(job, arguments.rounds, on_gpu):.4f}", flush=True)
