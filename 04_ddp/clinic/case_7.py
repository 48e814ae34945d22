"""Case 7: a script that also runs as one process, and is no faster as two.

torchrun --standalone --nproc-per-node 2 case_7.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toy import accuracy, build_model, points


def main() -> None:
    is_distributed = int(os.environ.get("SLURM_NTASKS", 1)) > 1
    if is_distributed:
        dist.init_process_group("gloo")
    rank = dist.get_rank() if is_distributed else 0
    world_size = dist.get_world_size() if is_distributed else 1

    train_set = points(512, seed=1)
    sampler: DistributedSampler[int] = DistributedSampler(train_set, world_size, rank)
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)

    model = build_model()
    ddp_model = DistributedDataParallel(model) if is_distributed else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for epoch in range(4):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            loss = F.cross_entropy(ddp_model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch}  accuracy {accuracy(model):.1%}")

    if is_distributed:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
