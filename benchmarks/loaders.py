"""Batches a second from our loaders, against torchvision's usual way to the same batches."""

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

import common
from benchmarks.harness import cifar, race, run
from common.images import Images


def per_sample(*crops: Any) -> Any:
    return transforms.Compose(
        [
            *crops,
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )


class InMemory(Dataset[Any]):
    """As torchvision's CIFAR10 holds and serves its images."""

    def __init__(self, workload: Images) -> None:
        self.pixels = workload.source.squares(32)["train"].copy()
        self.transform = per_sample(transforms.RandomCrop(32, padding=2))

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), 0


def rate(batches: Iterable[Any], size: int, timed: int) -> float:
    stream = iter(batches)
    for _ in islice(stream, 6):  # past whatever was read ahead during start-up
        began = time.perf_counter()
    return sum(size for _ in islice(stream, timed)) / (time.perf_counter() - began)


def ours(workload: Images, timed: int) -> float:
    sampler = workload.sampler()
    picks = (pick for step in count(1) for pick in sampler.training(step))
    return rate(workload.load("train", picks), workload.cfg.batch_size, timed)


def race_from_memory() -> None:
    small = Images(common.Settings(data=cifar(), precision="fp32", loader="memory"), common.World())
    usual = DataLoader(InMemory(small), 128, shuffle=True)
    rivals = {
        "torchvision, per sample": partial(rate, usual, 128, 100),
        "memory": partial(ours, small, 2000),
    }
    race("CIFAR images/s, one core", "40 x", rivals, rounds=5)


def streaming(data: Path, loader: str, augment: str) -> Callable[[], float]:
    cfg = common.Settings(data=str(data), precision="fp32", image_size=224, batch_size=32)
    cfg.loader, cfg.workers, cfg.augment = loader, 2, augment
    with redirect_stdout(None):
        return partial(ours, Images(cfg, common.World()), 50)


def image_folder(data: Path, transform: Any) -> Callable[[], float]:
    dataset = datasets.ImageFolder(data / "train", transform)
    return partial(rate, DataLoader(dataset, 32, shuffle=True, num_workers=2), 32, 50)


def race_from_files(files: Path) -> None:
    shift = per_sample(
        transforms.Resize(224), transforms.CenterCrop(224), transforms.RandomCrop(224, 14)
    )
    rivals = {"ImageFolder + DataLoader": image_folder(files, shift)}
    for loader in "torch", "dali":
        rivals[loader] = streaming(files, loader, "shift")
    race("400-pixel JPEG files to 224 x 224, images/s, two workers", "1.3 x", rivals)


def race_crops(files: Path, shards: Path) -> None:
    crop = per_sample(transforms.RandomResizedCrop(224))
    rivals = {"ImageFolder + RandomResizedCrop": image_folder(files, crop)}
    for loader in "torch", "dali":
        rivals[f"{loader}, files"] = streaming(files, loader, "crop")
        rivals[f"{loader}, shards"] = streaming(shards, loader, "crop")
    race("The same with --augment crop", "1.3 x, and shards no slower", rivals, rounds=5)


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    race_from_memory()
    files, shards, ladder = folder / "files", folder / "shards", [sys.executable, "-m", "ladder"]
    run([*ladder, "data", "pseudo", "--num-images=2400", "--image-size=400", "--out", str(files)])
    run([*ladder, "pack", str(files), "--out", str(shards)])
    race_from_files(files)
    race_crops(files, shards)
