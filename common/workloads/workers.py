"""Reading batches ahead of the training loop, in worker processes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from common.runtime import signals
from common.sampling import Pick
from common.settings import Settings
from common.world import World

T = TypeVar("T")


class _Batches(Dataset[Any]):
    def __init__(self, read: Callable[[Pick], Any]) -> None:
        self.read = read

    def __getitem__(self, pick: Pick) -> Any:
        return self.read(pick)


def count_workers(cfg: Settings, world: World) -> int:
    """By default, the rank's cores but one, which the training loop needs."""
    return cfg.workers if cfg.workers >= 0 else min(world.cores - 1, 8)


def in_workers(
    read: Callable[[Pick], T], picks: Iterable[Pick], cfg: Settings, world: World
) -> Iterator[T]:
    """`read(pick)` for each pick, in order. Workers are forked, so `read` must not touch CUDA."""
    workers = count_workers(cfg, world)
    loader = DataLoader(
        _Batches(read),
        sampler=picks,
        batch_size=None,  # a pick is a whole batch already
        num_workers=workers,
        pin_memory=world.gpu is not None,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # leave the global one, which dropout draws from, alone
    )
    with signals.blocked():
        return iter(loader)
