"""Case 6: a script that learned to report the loss of all ranks, and now stops after one epoch.

torchrun --standalone --nproc-per-node 2 case_6.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toy import build_model, points


def main() -> None:
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    train_set = points(512, seed=1)
    sampler: DistributedSampler[int] = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)

    model = build_model()
    ddp_model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for epoch in range(4):
        sampler.set_epoch(epoch)
        loss_sum = torch.zeros(())
        for inputs, labels in loader:
            loss = F.cross_entropy(ddp_model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss_sum += loss.detach()
        if rank == 0:
            dist.all_reduce(loss_sum)
            print(f"epoch {epoch}  loss {loss_sum / (len(loader) * world_size):.3f}")

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
