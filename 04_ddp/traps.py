"""Six bugs that raise no error. Each runs on two CPU ranks, with the bug and without.

python 04_ddp/traps.py
"""

import tempfile
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, TensorDataset

RANKS = 2
DATA = TensorDataset(torch.arange(100))
LOSSES = torch.tensor([9.0, 1.0, 2.0, 1.0, 2.0])  # of five held-out samples


def summed(numbers: Sequence[float | torch.Tensor]) -> torch.Tensor:
    totals = torch.tensor(numbers)
    dist.all_reduce(totals)
    return totals


def no_set_epoch(bug: bool) -> float:
    """different orders in 5 epochs"""
    sampler, orders = DistributedSampler[int](DATA), set()
    for epoch in range(5):
        if not bug:
            sampler.set_epoch(epoch)  # the shuffle's seed is seed + epoch, and nothing else
        orders.add(tuple(sampler))
    return len(orders)


def local_rank_to_the_sampler(bug: bool) -> float:
    """of 100 samples, seen in an epoch"""
    local_rank = 0  # as on two nodes with a GPU each. On one node this bug hides.
    sampler = DistributedSampler[int](DATA, RANKS, local_rank if bug else dist.get_rank())
    seen = torch.zeros(len(DATA))
    seen[list(sampler)] = 1
    dist.all_reduce(seen)
    return seen.count_nonzero().item()


def padded_validation(bug: bool) -> float:
    """held-out loss"""
    # Five samples do not divide by two, so the sampler repeats the first.
    padded = DistributedSampler[int](TensorDataset(LOSSES), shuffle=False)
    mine = LOSSES[list(padded)] if bug else LOSSES[dist.get_rank() :: RANKS]
    total, count = summed([mine.sum(), len(mine)])
    return (total / count).item()


def mean_of_means(bug: bool) -> float:
    """held-out loss"""
    mine = LOSSES[dist.get_rank() :: RANKS]  # three samples here, two there
    total, count = summed([mine.mean(), 1] if bug else [mine.sum(), len(mine)])
    return (total / count).item()


def clipping_before_unscaling(bug: bool) -> float:
    """length of a step, clipped to 1"""
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False))
    weight = next(model.parameters())
    before = weight.detach().clone()
    optimizer, scaler = torch.optim.SGD([weight], lr=1.0), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(4)).sum()).backward()  # 65,536 times too large
    if not bug:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(weight, 1.0)
    scaler.step(optimizer)  # unscales, if that has not been done
    return (weight - before).norm().item()


def score_of_one_rank(bug: bool) -> float:
    """held-out loss"""
    mine = LOSSES[dist.get_rank() :: RANKS]
    total, count = (mine.sum(), len(mine)) if bug else summed([mine.sum(), len(mine)])
    return (total / count).item()


TRAPS = [
    no_set_epoch,
    local_rank_to_the_sampler,
    padded_validation,
    mean_of_means,
    clipping_before_unscaling,
    score_of_one_rank,
]


def each_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=RANKS)
    lines = [f"{'trap':28}{'wrong':>9}{'right':>7}  what is measured"]
    for trap in TRAPS:
        name = trap.__name__.replace("_", " ")
        lines.append(f"{name:28}{trap(True):9.3g}{trap(False):7.3g}  {trap.__doc__}")
    if rank == 0:
        print("\n".join(lines))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(each_rank, (folder,), RANKS)
