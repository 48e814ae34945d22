"""A sound DDP script. The tests of `ladder check` change a few of its lines at a time."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world, local_rank = dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"])
inputs = torch.randn(101, 4, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True))
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler)
model = nn.Linear(4, 1)
ddp = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# before training
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = (ddp(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # after an epoch
# after training
dist.barrier()
dist.destroy_process_group()
