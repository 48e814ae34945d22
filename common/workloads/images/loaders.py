"""Three ways to the same batches: N x size x size x 3 bytes and N labels, on the device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import tee

import numpy as np
import torch

from common.errors import require
from common.sampling import Pick
from common.settings import Settings
from common.workloads.images.augment import moves, shift
from common.workloads.images.sources import ImageSource
from common.workloads.workers import in_workers
from common.world import World

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]
Loader = Callable[[str, Iterable[Pick]], Batches]

MEMORY_BYTES = 1 << 30


def choose_loader(cfg: Settings, images: int) -> str:
    """`auto` goes by size. It never picks DALI: no result may depend on what is installed."""
    if cfg.loader != "auto":
        return cfg.loader
    return "memory" if images * 3 * cfg.image_size**2 <= MEMORY_BYTES else "torch"


def make_loader(source: ImageSource, cfg: Settings, world: World) -> Loader:
    if cfg.loader == "dali":
        require("nvidia.dali", "--loader dali", "nvidia-dali-cuda120")
        from common.workloads.images.dali import dali_loader

        return dali_loader(source, cfg, world)
    return (memory_loader if cfg.loader == "memory" else torch_loader)(source, cfg, world)


def memory_loader(source: ImageSource, cfg: Settings, world: World) -> Loader:
    """All images are decoded once and live on the device. A batch is a lookup."""
    squares = source.squares(cfg.image_size)
    pixels = {split: torch.tensor(array).to(world.device) for split, array in squares.items()}
    # Mirroring is the slowest part of augmentation, so both forms of each image are kept.
    pixels["train"] = torch.cat([pixels["train"], pixels["train"].flip(2)])

    def load(split: str, picks: Iterable[Pick]) -> Batches:
        labels = source.labels(split)
        for pick in picks:
            mirror, corner = moves(pick, cfg.image_size)
            places = world.put(torch.from_numpy(pick.indices + mirror * len(labels)))
            chosen = shift(pixels[split].index_select(0, places), corner, world)
            yield chosen, world.put(torch.from_numpy(labels[pick.indices]))

    return load


def torch_loader(source: ImageSource, cfg: Settings, world: World) -> Loader:
    """DataLoader workers decode files as they are needed. Bytes cross to the device, not floats."""
    files, size = source.files, cfg.image_size

    def load(split: str, picks: Iterable[Pick]) -> Batches:
        def read(pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
            squares = [
                source.square(split, index, size, files, mirror=mirror)
                for index, mirror in zip(pick.indices, moves(pick, size).mirror)
            ]
            labels = source.labels(split)[pick.indices]
            return torch.from_numpy(np.stack(squares)), torch.from_numpy(labels)

        ahead, now = tee(picks)
        for (pixels, labels), pick in zip(in_workers(read, ahead, cfg, world), now):
            yield shift(world.put(pixels), moves(pick, size).corner, world), world.put(labels)

    return load
