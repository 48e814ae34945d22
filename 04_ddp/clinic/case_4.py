"""Case 4: a script that moved to a smaller machine, where an epoch takes no longer than before.

torchrun --standalone --nproc-per-node 2 case_4.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toy import accuracy, build_model, points

GPUS = 4
GLOBAL_BATCH_SIZE = 64


def main() -> None:
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    train_set = points(512, seed=1)
    sampler: DistributedSampler[int] = DistributedSampler(train_set, GPUS, rank)
    loader = DataLoader(train_set, GLOBAL_BATCH_SIZE // world_size, sampler=sampler)

    model = build_model()
    ddp_model = DistributedDataParallel(model)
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

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
