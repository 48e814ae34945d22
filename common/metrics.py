"""What a run records and prints as it goes."""

import math
from typing import Any

import torch

from common.errors import Failure, require
from common.performance.profiler import Profiler
from common.performance.stopwatch import Stopwatch
from common.runtime.console import Progress, say
from common.runtime.folder import RunFolder
from common.runtime.team import Team
from common.steps import Step, total_steps
from common.workload import Workload

MAX_SKIPPED = 25  # fp16 steps in a row; by then the scaler has halved 65536 to far below 1


def diverged(what: str, step: int) -> Failure:
    return Failure(
        f"training has diverged: by step {step}, {what} is not finite. Nothing bad was saved. "
        "Lower --lr, with a new --out; in fp16, try --precision bf16."
    )


class Metrics:
    def __init__(self, workload: Workload, folder: RunFolder, team: Team) -> None:
        self.workload, self.cfg, self.folder, self.team = workload, workload.cfg, folder, team
        self.step, self.total = 0, total_steps(workload)
        self.scores: dict[str, float] = {}
        self.clock = Stopwatch(workload.world.gpus)
        self.communication_share: float | None = None
        self.profiler = Profiler(folder.path / "trace", team.rank) if self.cfg.profile else None
        self.skipped = torch.zeros((), device=workload.world.device)
        self.board: Any = None
        if self.cfg.tensorboard:
            require("tensorboard", "--tensorboard")

    def open(self) -> None:
        with self.folder.writing("its settings"):
            self.team.on_rank_zero(lambda: self.folder.begin(self.step, self.cfg.as_config()))
        if self.cfg.tensorboard and self.team.rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(
                str(self.folder.path / "tensorboard"), purge_step=self.step + 1
            )
        say(f"Run folder: {self.folder.path}")
        self.progress = Progress(self.step, self.total)

    def record_step(self, step: Step, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        self.step = step.number
        self.clock.count_step()
        self.progress.advance()
        self.skipped = (self.skipped + 1) * ~(grad_norm + loss).isfinite()
        if step.number % self.cfg.log_every == 0 or step.number == self.total:
            rate = self.clock.recent_rate() * self.cfg.batch_size
            line = {"loss": loss.item(), "grad_norm": grad_norm.item(), "lr": step.lr}
            self._append(line | {"samples_per_s": rate})
            figures = "loss {loss:.4f}  grad_norm {grad_norm:.2f}  lr {lr:.2e}".format(**line)
            self.progress.show(step.number, f"{figures}  {rate:,.1f} samples/s")
            if self.skipped.item() >= (MAX_SKIPPED if self.cfg.precision == "fp16" else 1):
                raise diverged("the loss or its gradient", step.number)
        if self.profiler:
            self.profiler.after_step(self.clock, evaluates=step.evaluate)
        if step.evaluate:
            self.clock.lap()

    def record_scores(self, totals: torch.Tensor) -> None:
        *sums, count = totals.tolist()
        scores = {name: value / count for name, value in zip(self.workload.score_names, sums)}
        if not all(math.isfinite(value) for value in scores.values()):
            raise diverged("the held-out loss", self.step)
        self.scores = scores
        self._append(scores)
        self.progress.note(self.step, "  ".join(f"{k} {value:.4f}" for k, value in scores.items()))
        self.clock.lap()

    def _append(self, values: dict[str, float]) -> None:
        if self.team.rank == 0:
            with self.folder.writing("its metrics"):
                self.folder.append({"step": self.step, **values})
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, self.step)

    def close(self) -> None:
        self.progress.close()
        if self.board:
            self.board.close()
        if self.profiler:
            self.communication_share = self.profiler.finish()
