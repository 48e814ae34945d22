"""Who trains on what. A step's samples follow from the seed and the step, and nothing else.

A batch is dealt into K micro-batches like a hand of cards, and the micro-batches are dealt to the
ranks. One rank with four micro-batches therefore does the very work of four ranks with one each.
And since nothing is carried from step to step, a run resumes anywhere without replaying its data.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from common.errors import BadInput


@dataclass(frozen=True)
class Pick:
    """The samples of one forward pass."""

    indices: np.ndarray
    dice: np.ndarray | None = None  # a random integer for each, to augment by; None in evaluation


@dataclass(frozen=True)
class Sampler:
    size: int
    batch_size: int
    micro_batch_size: int
    seed: int
    rank: int = 0
    ranks: int = 1
    devices: int = 1  # of this rank; a forward pass has one micro-batch for each

    def __post_init__(self) -> None:
        batch, micro, lanes = self.batch_size, self.micro_batch_size, self.ranks * self.devices
        if batch > self.size:
            fits = self.size // lanes * lanes
            advice = f"Use --batch-size {fits} or less" if fits else "Use fewer ranks"
            raise BadInput(
                f"a batch of {batch} is more than the {self.size} training samples (for llm, "
                f"packed rows). {advice}, or more data."
            )
        if batch % lanes:
            below = batch // lanes * lanes
            raise BadInput(
                f"--batch-size {batch} does not divide among {lanes} ranks or GPUs. "
                f"Use {f'{below} or ' if below else ''}{below + lanes}."
            )
        share = batch // lanes
        if share % micro:
            sizes = [str(size) for size in range(1, share + 1) if share % size == 0]
            raise BadInput(
                f"--micro-batch-size {micro} does not divide the {share} samples that each of "
                f"{lanes} rank(s) or GPU(s) takes from a batch of {batch}. Use {', '.join(sizes)}."
            )

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size  # the last, short batch is dropped

    def batch(self, step: int) -> np.ndarray:
        """The whole batch of a step, counted from 1."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        start = place * self.batch_size
        return _shuffled(self.size, self.seed + epoch)[start : start + self.batch_size]

    def passes(self) -> np.ndarray:
        """This rank's micro-batches by number: a row for each pass, a column for each device."""
        numbers = np.arange(self.batch_size // self.micro_batch_size)
        return numbers[self.rank :: self.ranks].reshape(-1, self.devices)

    def training(self, step: int) -> list[Pick]:
        dice = np.random.default_rng([self.seed, step]).integers(2**62, size=self.batch_size)
        places = np.arange(self.batch_size).reshape(self.micro_batch_size, -1).T
        mine = [places[numbers].ravel() for numbers in self.passes()]
        return [Pick(self.batch(step)[chosen], dice[chosen]) for chosen in mine]

    def dropout_seed(self, step: int, micro_batch: int) -> int:
        return int(np.random.SeedSequence([self.seed, step, micro_batch, 1]).generate_state(1)[0])

    def evaluation(self, size: int) -> list[tuple[Pick, int]]:
        """This rank's share of the held-out samples, each pass with its weight.

        FSDP hangs unless all ranks run equally many passes, so a rank that runs out takes a filler,
        which weighs 0. DistributedSampler pads with repeats that do count, and skews the score.
        """
        micro = self.micro_batch_size
        return [
            (Pick(np.arange(start, min(start + micro, size))), 1)
            if (start := first + self.rank * micro) < size
            else (Pick(np.arange(1)), 0)
            for first in range(0, size, micro * self.ranks)
        ]


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int) -> np.ndarray:
    """The order that DistributedSampler draws after set_epoch."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed)).numpy()
