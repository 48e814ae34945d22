"""Timing a loop whose work is queued, not done, when Python moves on."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from common.world import World

WARM_UP_STEPS = 3  # these choose kernels, compile and allocate, and say nothing about the rest


class Stopwatch:
    """The clock is read only where the loop waits for the GPU anyway: to log, save or evaluate."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.train_seconds = 0.0  # the loop, less evaluation
        self.steps = 0
        self.data_seconds = 0.0  # spent waiting for batches
        self._mark = self._read()
        self._warm_up, self._steady, self._recent = Counter[str](), Counter[str](), Counter[str]()
        self._last_rate = 0.0

    def _read(self) -> dict[str, float]:
        clocks = {"seconds": time.perf_counter(), "busy": time.thread_time()}
        return clocks | {"steps": self.steps, "data": self.data_seconds}

    def count_step(self) -> None:
        self.steps += 1
        if self.steps == WARM_UP_STEPS:
            self.recent_rate()

    def lap(self) -> float:
        """Seconds since the last lap. If steps were done in them, they count as training."""
        if self.world.gpu:
            for device in self.world.devices:
                torch.cuda.synchronize(device)
        before, self._mark = self._mark, self._read()
        lap = {name: value - before[name] for name, value in self._mark.items()}
        if lap["steps"]:
            self.train_seconds += lap["seconds"]
            self._recent.update(lap)
            (self._steady if self.steps > WARM_UP_STEPS else self._warm_up).update(lap)
        return lap["seconds"]

    @contextmanager
    def excluded(self) -> Iterator[None]:
        """Time, such as saving, that counts in train_seconds but is no part of the rate."""
        self.lap()
        yield
        seconds = self.lap()
        self.train_seconds += seconds

    def recent_rate(self) -> float:
        """Steps a second since this was last asked."""
        self.lap()
        if self._recent:
            self._last_rate = self._recent["steps"] / self._recent["seconds"]
            self._recent.clear()
        return self._last_rate

    def totals(self) -> Counter[str]:
        """Sums after the warm-up; in a run too short to have an after, within it."""
        return self._steady or self._warm_up

    def rate(self) -> float:
        return self.totals()["steps"] / self.totals()["seconds"] if self.totals() else 0.0


def peak_memory_mb(world: World) -> float:
    """Tensors on the fullest GPU; on a CPU, the whole process."""
    if world.gpu:
        return max(torch.cuda.max_memory_allocated(device) for device in world.devices) / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
