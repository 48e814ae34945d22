"""Case 3: a script that holds a fifth of its data out, and scores suspiciously well on it.

torchrun --standalone --nproc-per-node 2 case_3.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, random_split
from toy import build_model, points


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    torch.manual_seed(rank)  # Each rank should have its own dropout and augmentation.
    train_set, val_set = random_split(points(640, seed=1), [512, 128])
    sampler: DistributedSampler[int] = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)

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
            inputs, labels = next(iter(DataLoader(val_set, batch_size=128)))
            with torch.no_grad():
                print(f"epoch {epoch}  held-out loss {F.cross_entropy(model(inputs), labels):.3f}")

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
