"""The steps of a run, each with its learning rate and this rank's micro-batches."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from common.layers import running_statistics, unchanged
from common.performance.stopwatch import Stopwatch
from common.workload import Batch, Workload


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    lr: float
    count: int  # samples or target tokens in the whole batch, over all ranks
    passes: int  # how many micro-batches this rank has
    micro_batches: Iterator[Batch]
    evaluate: bool  # is an evaluation due after this step?


def total_steps(workload: Workload) -> int:
    return workload.cfg.steps or workload.cfg.epochs * workload.sampler().steps_per_epoch


def make_steps(
    workload: Workload, model: nn.Module, numbers: range, clock: Stopwatch
) -> Generator[Step, None, None]:
    sampler, total = workload.sampler(), total_steps(workload)
    passes, statistics = sampler.passes(), running_statistics(model)
    eval_every = workload.cfg.eval_every or sampler.steps_per_epoch
    batches = workload.load("train", (pick for n in numbers for pick in sampler.training(n)))

    def micro_batches(step: int) -> Iterator[Batch]:
        for on_each_device in passes:
            began = time.perf_counter()
            batch = next(batches)
            clock.data_seconds += time.perf_counter() - began
            # A micro-batch gets the same dropout on whichever rank it lands.
            for device, number in zip(workload.world.devices, on_each_device):
                _generator(device).manual_seed(sampler.dropout_seed(step, number))
            # Only the first micro-batch may update BatchNorm's statistics, or they would depend
            # on the number of ranks.
            with unchanged(statistics if on_each_device[0] != passes[0, 0] else []):
                yield batch

    for n in numbers:
        yield Step(
            number=n,
            lr=workload.learning_rate(n, total),
            count=workload.count(sampler.batch(n)),
            passes=len(passes),
            micro_batches=micro_batches(n),
            evaluate=n % eval_every == 0 or n == total,
        )


def _generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
