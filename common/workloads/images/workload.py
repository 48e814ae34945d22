"""The `images` workload: classify pictures."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import TensorDataset

from common.errors import BadInput
from common.runtime.console import say
from common.sampling import Pick
from common.workload import Batch, Workload
from common.workloads.images import airbench
from common.workloads.images.loaders import choose_loader, make_loader
from common.workloads.images.models import SMALL_RESNET, build_classifier
from common.workloads.images.sources import open_images


class Images(Workload):
    defaults: ClassVar[dict[str, Any]] = {
        "data": "shapes",
        "model": SMALL_RESNET,
        "epochs": 4,
        "batch_size": 128,
        "lr": 0.2,
    }
    score_names = ("val_loss", "val_accuracy")
    max_grad_norm = 5.0
    warmup = 0.2

    def prepare(self) -> None:
        cfg = self.cfg
        if cfg.lora_rank or cfg.seq_len:
            raise BadInput("--lora-rank and --seq-len are for text: add --workload llm")
        if cfg.model in airbench.WIDTHS:
            self.warmup = airbench.WARMUP
        self.source = open_images(cfg.data)
        cfg.data = self.source.name
        self.train_size, self.val_size = (len(self.source.labels(s)) for s in ("train", "val"))
        self.identity = {
            "data": self.source.fingerprint,
            "model": cfg.model,
            "image_size": cfg.image_size,
        }
        cfg.loader = choose_loader(cfg, self.train_size + self.val_size)
        self.loader = make_loader(self.source, cfg, self.world)
        say(
            f"{cfg.data}: {self.train_size} images to train on, {self.val_size} held out, "
            f"{len(self.source.classes)} classes, {cfg.loader} loader"
        )

    def load(self, split: str, picks: Iterable[Pick]) -> Iterator[Batch]:
        for pixels, labels in self.loader(split, picks):
            yield {"images": normalise(pixels, self.cfg.weight_dtype), "labels": labels}

    def _some_images(self) -> torch.Tensor:
        size, chosen = self.cfg.image_size, range(0, self.train_size, 1 + self.train_size // 500)
        squares = [self.source.square("train", n, size, self.source.folder) for n in chosen]
        return normalise(torch.from_numpy(np.stack(squares)), torch.float32)

    def build(self) -> nn.Module:
        cfg, classes = self.cfg, len(self.source.classes)
        if cfg.model in airbench.WIDTHS:
            return airbench.FastNet(cfg.model, classes, self._some_images()).to(cfg.weight_dtype)
        shape = (cfg.micro_batch_size, 3, cfg.image_size, cfg.image_size)
        return build_classifier(cfg.model, classes, shape).to(cfg.weight_dtype)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        weights = list(model.parameters())
        if self.cfg.model in airbench.WIDTHS:
            return airbench.Muon(weights, self.cfg.lr)
        # SGD has no fused kernel for sharded weights.
        fused = not isinstance(weights[0], DTensor) and not weights[0].is_meta
        optimizer = torch.optim.SGD(
            weights,
            self.cfg.lr,
            momentum=0.9,
            weight_decay=5e-4,
            nesterov=True,
            fused=fused or None,
        )
        # Left to itself, fused SGD starts from uninitialised memory if fp16 skips the first step.
        for weight in weights:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return optimizer

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        smoothing = airbench.LABEL_SMOOTHING if self.cfg.model in airbench.WIDTHS else 0.0
        logits = model(batch["images"])
        return F.cross_entropy(logits, batch["labels"], reduction="sum", label_smoothing=smoothing)

    def scores(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        logits, labels = model(batch["images"]).double(), batch["labels"]
        losses = F.cross_entropy(logits, labels, reduction="none")
        correct = (logits.argmax(dim=1) == labels).double()
        return torch.stack([losses, correct, torch.ones_like(losses)]).sum(dim=1)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"classes": self.source.classes}


def image_datasets(data: str) -> tuple[TensorDataset, TensorDataset, list[str]]:
    """For plain PyTorch: the training and held-out images, whole in memory, and the class names."""
    source = open_images(data)
    train, val = (
        TensorDataset(
            normalise(torch.tensor(pixels), torch.float32), torch.tensor(source.labels(split))
        )
        for split, pixels in source.squares(32).items()
    )
    return train, val, source.classes


def normalise(pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes, N x H x W x 3, to numbers from -2 to 2, N x 3 x H x W. The layout is channels-last."""
    return pixels.permute(0, 3, 1, 2).to(dtype).sub_(128).mul_(1 / 64)
