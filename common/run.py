"""What happens around a training loop: it resumes, saves, stops when asked, and exports."""

import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import nn

from common import resume
from common.checkpoint import TrainingState
from common.errors import BadInput
from common.layers import has_batchnorm
from common.metrics import Metrics, diverged
from common.runtime import files, signals
from common.runtime.checkpoint_store import CheckpointStore
from common.runtime.console import say
from common.runtime.folder import RunFolder, default_path
from common.runtime.team import Team
from common.runtime.watchdog import Watchdog
from common.steps import Step, make_steps, total_steps
from common.summary import Summary
from common.torch_compat import average_by_summing
from common.workload import Workload


class Run:
    """Use in a `with` block: entering resumes, and leaving saves, exports and sums up.

    `model` is the plain one, not its DataParallel or DDP wrapper.
    """

    def __init__(
        self,
        workload: Workload,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> None:
        self._workload, self._model, self._scaler = workload, model, scaler
        self._cfg, self._team = workload.cfg, Team()
        self._state = TrainingState(model, optimizer, self._team)
        self._identity, self._total = resume.identity(workload), total_steps(workload)
        if not self._cfg.out:
            self._cfg.out = str(self._team.on_rank_zero(lambda: default_path(self._team.size)))
        self._folder = RunFolder(Path(self._cfg.out))
        self._store = CheckpointStore(self._folder.path / "checkpoints", self._team)
        self._metrics = Metrics(workload, self._folder, self._team)
        self._signal = self._saved_step = 0
        if not workload.world.gpu:
            average_by_summing(model)

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._metrics.step

    def __enter__(self) -> "Run":
        signals.listen(*signals.STOP_SIGNALS)
        self._team.on_rank_zero(self._folder.claim)
        before = self._team.on_rank_zero(self._folder.summary)
        if "identity" in before and before["step"]:
            resume.check_same_run(self._folder.path, before["identity"], self._identity)
        self._idle = before.get("status") == "finished" and (self._folder.path / "model").is_dir()
        if self._idle:
            self._metrics.step = self._total
            say(f"{self._folder.path} has finished already. Nothing to do.")
            return self
        if found := self._store.newest_whole():
            self._resume(*found)
        elif before.get("step") and before.get("status") != "failed":
            raise BadInput(
                f"the run in {self._folder.path} reached step {before['step']}, but its "
                "checkpoints are gone. Put them back, or start again with another --out."
            )
        elif before:
            say(f"The earlier run in {self._folder.path} left no checkpoint: starting at step 0")
        self._metrics.open()
        self._summary = Summary(
            self._workload, self._metrics, self._folder, self._team, identity=self._identity
        )
        self._summary.write("running")
        timeouts = self._cfg.timeout, self._workload.world.timeout
        self._watchdog = Watchdog(self._team, *timeouts, self._summary.write_failure)
        return self

    def _resume(self, path: Path, saved: dict[str, Any]) -> None:
        resume.check_same_run(self._folder.path, saved["identity"], self._identity)
        self._state.load(path)
        if saved["scaler"] and self._scaler.is_enabled():
            self._scaler.load_state_dict(saved["scaler"])
        self._metrics.step = self._saved_step = saved["step"]
        self._metrics.scores, self._metrics.clock.train_seconds = (
            saved["scores"],
            saved["train_seconds"],
        )
        say(f"Resuming from {path}")
        was, now = saved["micro_batch_size"], self._cfg.micro_batch_size
        if was != now and has_batchnorm(self._model):
            say(
                f"BatchNorm now normalises groups of {now} samples, not {was}, so the curve will "
                f"differ a little. --micro-batch-size {was} would keep it."
            )

    def steps(self) -> Iterator[Step]:
        """The steps still to do. Between two of them, the run saves or stops if that is due."""
        cfg, clock, saved_at = self._cfg, self._metrics.clock, time.monotonic()
        numbers = range(self.step + 1, min(cfg.stop_after or self._total, self._total) + 1)
        if not numbers:
            return
        clock.lap()
        with closing(make_steps(self._workload, self._model, numbers, clock)) as todo:
            for step in todo:
                yield step
                # A signal may reach one rank only, and clocks differ: all must decide together.
                overdue = time.monotonic() - saved_at > 60 * cfg.checkpoint_minutes
                stop, save = signals.agree(self._team, overdue)
                if stop:
                    self._signal = stop
                    return
                if save or (cfg.checkpoint_every and self.step % cfg.checkpoint_every == 0):
                    self._save()
                    saved_at = time.monotonic()

    def log(self, step: Step, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        """Call after every step. Reading a tensor waits for the GPU, so most calls read none."""
        self._metrics.record_step(step, loss, grad_norm)

    def log_evaluation(self, totals: torch.Tensor) -> None:
        """Record the workload's scores, summed over all held-out samples on all ranks."""
        self._metrics.record_scores(totals)

    def _save(self) -> None:
        if self.step == self._saved_step:
            return
        with (
            self._metrics.clock.excluded(),
            self._watchdog.paused(),
            self._folder.writing("a checkpoint"),
        ):
            self._state.share_buffers()
            if not self._state.is_finite():
                raise diverged("a weight", self.step)
            state = {
                "step": self.step,
                "identity": self._identity,
                "micro_batch_size": self._cfg.micro_batch_size,
                "scaler": self._scaler.state_dict(),
                "scores": self._metrics.scores,
                "train_seconds": self._metrics.clock.train_seconds,
            }
            self._team.on_rank_zero(lambda: files.flush(self._folder.metrics))
            self._store.add(state, self._state.save)
            self._saved_step = self.step
            self._summary.write("running")

    def _export(self) -> None:
        partial, final = self._folder.path / ".model.partial", self._folder.path / "model"

        def make_room() -> None:
            for folder in partial, final:
                shutil.rmtree(folder, ignore_errors=True)
            partial.mkdir()

        with self._folder.writing("the final model"):
            self._team.on_rank_zero(make_room)
            self._workload.export(self._model, partial)
            self._team.on_rank_zero(lambda: files.publish(partial, final))

    def _finish(self) -> None:
        self._save()
        status = "finished" if self.step == self._total else "stopped"
        if self._signal in (signal.SIGINT, signal.SIGTERM):
            status, signals.exit_code = "interrupted", 128 + self._signal
        elif self._signal and status == "stopped" and self.step != self._cfg.stop_after:
            self._team.on_rank_zero(lambda: signals.ask_for_requeue(self._folder.path))
        with self._watchdog.paused():
            if status == "finished":
                self._export()
            self._metrics.close()
            self._summary.write_last(status)
        self._watchdog.close()
        if status == "finished":
            say(f"Finished. The model is in {self._folder.path / 'model'}")
        else:
            why = f" by {signal.Signals(self._signal).name}" if self._signal else ""
            say(f"Stopped{why} at step {self.step}, and saved. Resume with --out {self._cfg.out}")

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None and not self._idle:
                self._finish()
        except BaseException as late:
            error = late
            raise
        finally:
            if error is not None and not self._idle:
                self._summary.write_failure(str(error))
            if self._team.rank == 0:
                self._folder.release()
