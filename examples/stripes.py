"""A workload around an ordinary Dataset: tell wide stripes from narrow ones.

    python 02_single_gpu/train.py --workload examples/stripes.py --hidden 32

To make it yours, change the Dataset, the model and the loss.
"""

from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate
from torchvision.transforms import v2

import common

CLASSES = 3


class Stripes(Dataset[tuple[Tensor, int]]):
    """An ordinary Dataset, which knows nothing of ranks or seeds."""

    def __init__(self, numbers: range, transform: nn.Module) -> None:
        self.numbers = numbers
        self.transform = transform

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        number = self.numbers[index]
        label, angle = number % CLASSES, number * 2.4
        y, x = np.mgrid[:16, :16]
        waves = np.sin((x * np.cos(angle) + y * np.sin(angle)) * 0.7 * (label + 1) + number)
        return self.transform(torch.from_numpy(waves).float()[None]), label


class Mine(common.DatasetWorkload):
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32, "lr": 1e-2, "epochs": 3}
    options: ClassVar[dict[str, Any]] = {"hidden": 16}  # gives --hidden, and self.cfg.hidden

    def datasets(self) -> tuple[Stripes, Stripes]:
        augment = v2.Compose([v2.RandomCrop(16, padding=2), v2.RandomHorizontalFlip()])
        return Stripes(range(1000), augment), Stripes(range(1000, 1200), nn.Identity())

    def collate(self, samples: list[tuple[Tensor, int]]) -> Any:
        """This is optional. Here it blends pairs of training images, and their labels."""
        batch = default_collate(samples)
        return v2.MixUp(alpha=0.2, num_classes=CLASSES)(batch) if self.training else batch

    def build(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, self.cfg.hidden, kernel_size=5),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(self.cfg.hidden, CLASSES),
        )

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(model(images), labels, reduction="sum")  # a sum, never a mean
