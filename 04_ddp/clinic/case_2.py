"""Case 2: a script with a learning-rate schedule, whose loss repeats one pattern in every epoch.

torchrun --standalone --nproc-per-node 2 case_2.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toy import accuracy, build_model, points


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    train_set = points(512, seed=1)
    sampler: DistributedSampler[int] = DistributedSampler(train_set, shuffle=True, seed=42)
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)

    model = build_model()
    ddp_model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

    for epoch in range(4):
        model.train()
        for inputs, labels in loader:
            loss = F.cross_entropy(ddp_model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        model.eval()
        if rank == 0:
            print(f"epoch {epoch}  accuracy {accuracy(model):.1%}")

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
