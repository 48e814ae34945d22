"""What a run records and prints: metrics as it goes, and a summary."""

import math
from contextlib import suppress
from typing import Any

import torch

from common.errors import Failure, require
from common.performance import diagnosis
from common.performance.profiler import Profiler
from common.performance.stopwatch import Stopwatch, peak_memory_mb
from common.runtime.console import Progress, say
from common.runtime.folder import RunFolder, provenance
from common.runtime.team import Team
from common.steps import Step, total_steps
from common.workload import Workload

MAX_SKIPPED = 25  # fp16 steps in a row; by then the scaler has halved 65536 to far below 1


def diverged(what: str, step: int) -> Failure:
    return Failure(
        f"training has diverged: by step {step}, {what} is not finite. Nothing bad was saved. "
        "Lower --lr, with a new --out; in fp16, try --precision bf16."
    )


class Logbook:
    def __init__(self, workload: Workload, folder: RunFolder, team: Team) -> None:
        self.workload, self.cfg, self.folder, self.team = workload, workload.cfg, folder, team
        self.step, self.total = 0, total_steps(workload)
        self.scores: dict[str, float] = {}
        self.clock = Stopwatch(workload.world)
        self.profiler = (
            Profiler(folder.path / "trace", workload.world) if self.cfg.profile else None
        )
        self.skipped = torch.zeros((), device=workload.world.device)
        self.board: Any = None
        if self.cfg.tensorboard:
            require("tensorboard", "--tensorboard")

    def open(self, identity: dict[str, Any]) -> None:
        with self.folder.writing("its settings"):
            self.team.on_rank_zero(lambda: self.folder.begin(self.step, self.cfg.as_config()))
            self.about = {"identity": identity, **self.team.on_rank_zero(provenance)}
            self.write_summary("running")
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
            self.profiler.after_step(self.clock, pause=step.evaluate)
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

    def write_summary(self, status: str, **more: Any) -> None:
        world = self.workload.world
        self.summary = {
            "status": status,
            "step": self.step,
            "steps": self.total,
            "workload": self.about["identity"]["workload"],
            "world_size": world.size,
            "devices": world.size * len(world.devices),
            "device": self.cfg.device,
            "gpu": torch.cuda.get_device_name(world.gpu) if world.gpu else None,
            "precision": self.cfg.precision,
            **dict.fromkeys(self.workload.score_names),
            **self.scores,
            "samples_per_s": self.clock.rate() * self.cfg.batch_size or None,
            "train_seconds": self.clock.train_seconds,
            "peak_memory_mb": max(self.team.all_gather(peak_memory_mb(world))),
            **more,
            **self.workload.facts(),
            **self.about,
        }
        self.team.on_rank_zero(lambda: self.folder.write_summary(self.summary))

    def close(self, status: str) -> None:
        self.progress.close()
        if self.board:
            self.board.close()
        talking = self.profiler.finish() if self.profiler else None
        hurried = status == "interrupted"  # Slurm kills a cancelled job within half a minute
        found = diagnosis.measure(self.workload, self.clock, self.team, talking, hurried=hurried)
        with self.folder.writing("its summary"):
            self.write_summary(status, **found)
        if found:
            say(diagnosis.describe(found))

    def record_failure(self, cause: str) -> None:
        """Without the other ranks, which may be gone."""
        self.progress.close()
        if self.team.rank == 0:
            with suppress(OSError):
                failed = {"status": "failed", "step": self.step, "error": cause}
                self.folder.write_summary(self.summary | failed)
