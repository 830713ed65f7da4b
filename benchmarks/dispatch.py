"""PyTorch's side of dispatch.cpp: adding and flattening DTensors that are split over 2 ranks."""

import os
import statistics
import tempfile
import timeit

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh


def run(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    a = distribute_tensor(torch.ones(8, 8), init_device_mesh("cpu", (2,)), [Shard(0)])
    if rank == 0:
        seconds = statistics.median(timeit.repeat(lambda: a + a, number=2000, repeat=16)[1:])
        print(f"add, 2 ranks\t{seconds / 2000 * 1e3:.6f}", flush=True)
        for side in (8, 4096):
            b = DTensor.from_local(torch.ones(side // 2, side), a.device_mesh, [Shard(0)])
            seconds = statistics.median(timeit.repeat(b.flatten, number=2000, repeat=16)[1:])
            print(f"flatten, {side} x {side}\t{seconds / 2000 * 1e3:.6f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(f"{folder}/rendezvous",), nprocs=2)
