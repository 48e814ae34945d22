"""A workload is what is trained: data, model and loss. The chapters are how."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from common.errors import BadInput
from common.layers import repeated_blocks
from common.runtime.shards import save_state_dict
from common.sampling import Pick, Sampler
from common.settings import Settings
from common.world import World

Batch = dict[str, torch.Tensor]  # on the device, with a row for each sample


class Workload(ABC):
    """Subclass this in a file of your own, and pass that file as --workload."""

    defaults: ClassVar[dict[str, Any]] = {"batch_size": 64, "lr": 1e-3, "epochs": 1}
    score_names: ClassVar[tuple[str, ...]] = ("val_loss",)
    max_grad_norm = 1.0
    warmup = 0.05  # share of the steps over which the learning rate rises
    pretrained = False

    # prepare() sets these.
    train_size: int
    val_size: int
    identity: dict[str, Any]  # what a resume may not change; name data by its content
    # How this data is read differently from the first release, in a sentence for each difference.
    # A run of that release then resumes only with --corrected-data.
    data_corrections: Sequence[str] = ()

    def __init__(self, cfg: Settings, world: World) -> None:
        self.cfg, self.world = cfg, world
        self._settle(self.defaults)
        self.prepare()
        self._settle(Workload.defaults)  # what a subclass did not speak of
        if cfg.reuse is None and min(self.train_size, self.val_size) < 1:
            raise BadInput("the workload needs a sample to train on, and one to hold out")
        lanes = world.size * len(world.devices)
        cfg.micro_batch_size = cfg.micro_batch_size or max(1, cfg.batch_size // lanes)

    def _settle(self, defaults: dict[str, Any]) -> None:
        """Fill in what the command line left to the workload."""
        unset = Settings().as_config()
        has_length = self.cfg.steps or self.cfg.epochs
        for name, value in defaults.items():
            if name not in unset or unset[name] not in (None, ""):
                raise BadInput(f"{name} cannot be in a workload's defaults. Use --config for it.")
            given = self.cfg.as_config()[name] != unset[name]
            if not given and not (has_length and name in ("steps", "epochs")):
                setattr(self.cfg, name, value)

    @abstractmethod
    def prepare(self) -> None:
        """Find and check the data."""

    @abstractmethod
    def load(self, split: str, picks: Iterable[Pick]) -> Iterator[Batch]:
        """A batch for each pick, in order, from the "train" or the "val" split."""

    @abstractmethod
    def build(self) -> nn.Module:
        """The model on the CPU, or on `meta` if its weights are yet to be read. torch is seeded."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The loss of a batch: a sum, never a mean."""

    def count(self, indices: np.ndarray) -> int:
        """What the summed loss of these training samples is divided by."""
        return len(indices)

    def scores(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """A sum for each of `score_names`, then the count that they are divided by."""
        loss = self.loss(model, batch).double()
        return torch.stack([loss, torch.full_like(loss, len(next(iter(batch.values()))))])

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The units that FSDP gathers, and activation checkpointing recomputes, one at a time."""
        return repeated_blocks(model)

    def fill(self, model: nn.Module) -> None:
        """Give the model, sharded or whole, its weights on the device."""
        if not self.cfg.cpu_offload:
            model.to(self.world.device)

    def reloaded_weights(self, model: nn.Module) -> set[str]:
        """Names of frozen weights that `fill` reads from files. Checkpoints leave them out."""
        return set()

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        fused = self.world.device.type != "meta"  # one kernel for all weights
        return torch.optim.AdamW(trained, self.cfg.lr, (0.9, 0.95), weight_decay=0.01, fused=fused)

    def learning_rate(self, step: int, total: int) -> float:
        """Up in a straight line, then down in one. A function of the step has no state to save."""
        rise = max(1, round(self.warmup * total))
        return self.cfg.lr * min(step / rise, (total + 1 - step) / (total + 1 - rise))

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the final weights. Every rank calls this, since each may hold a shard."""
        save_state_dict(model, folder / "model.pt", write=self.world.rank == 0)

    def facts(self) -> dict[str, Any]:
        """Fields for summary.json."""
        return {"train_samples": self.train_size, "val_samples": self.val_size}

    def sampler(self) -> Sampler:
        cfg, world = self.cfg, self.world
        sizes = (self.train_size, cfg.batch_size, cfg.micro_batch_size)
        return Sampler(*sizes, cfg.seed, world.rank, world.size, len(world.devices))

    def validation(self) -> Iterator[tuple[Batch, int]]:
        """This rank's held-out batches, each with its weight: 1, or 0 for a filler."""
        picks, weights = zip(*self.sampler().evaluation(self.val_size))
        return zip(self.load("val", picks), weights)
