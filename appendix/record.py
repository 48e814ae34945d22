"""A run folder for engines that keep their own checkpoints, as `ladder compare` and `report` read.

Horovod's environment is Python 3.9 without `common`, so this needs only the standard library.
"""

from __future__ import annotations

import json
import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(2)  # an orderly exit would wait for ranks that are waiting for this one


def default_folder(engine: str) -> str:
    """The name holds no time and no random part, because every rank works it out for itself."""
    job = os.environ.get("LADDER_JOB_ID") or os.environ.get("SLURM_JOB_ID")
    name = f"{engine}-job{job}" if job else engine
    return str(Path(os.environ.get("LADDER_RUNS") or "runs", name))


class Record:
    """Every rank may call these methods; only rank 0 writes.

    `identity` is what a resume may not change. Without one, the folder must be new.
    """

    def __init__(self, out: str, rank: int, identity: dict[str, Any] | None, **facts: Any) -> None:
        self.folder = Path(out)
        self.writes = rank == 0
        self.summary = {"identity": identity, **facts}
        self.before: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self.before = json.loads((self.folder / "summary.json").read_text())
        if identity and (then := self.before.get("identity")):
            if changed := [name for name in then if identity.get(name) != then[name]]:
                refuse(f"{out} is a run with another {', '.join(changed)}. Choose another --out.")
            if self.before["status"] == "finished":
                print(f"{out} has finished already. Nothing to do.")
                sys.exit(0)
        elif self.writes and self.folder.is_dir() and any(self.folder.iterdir()):
            refuse(f"{out} is not empty, and this script cannot resume it. Choose another --out.")

    def begin(self, done: int, batch_size: int) -> None:
        """Forget what was logged after the `done` steps that a checkpoint holds."""
        self.batch_size = batch_size
        self.logged_step, self.logged_at = done, time.perf_counter()
        if not self.writes:
            return
        if done < self.before.get("step", 0) and self.before["status"] != "failed":
            refuse(f"the checkpoints in {self.folder} are gone. Restore them, or change --out.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write_summary("running", done)
        kept = []
        with suppress(FileNotFoundError, ValueError):  # a kill may have cut the last line short
            for line in (self.folder / "metrics.jsonl").read_text().splitlines(keepends=True):
                if json.loads(line)["step"] <= done:
                    kept.append(line)
        self._replace("metrics.jsonl", "".join(kept))
        print(f"Run folder: {self.folder}", flush=True)
        if done:
            print(f"Resuming at step {done}", flush=True)

    def log(self, step: int, **values: SupportsFloat) -> None:
        line = {name: float(value) for name, value in values.items()}
        if not all(math.isfinite(line.get(name, 0)) for name in ("loss", "val_loss")):
            self._write_summary("failed", step)
            print(f"error: training has diverged by step {step}. Lower --lr.", file=sys.stderr)
            os._exit(1)
        if "loss" in line:
            now = time.perf_counter()
            samples = (step - self.logged_step) * self.batch_size
            line["samples_per_s"] = samples / (now - self.logged_at)
            self.logged_step, self.logged_at = step, now
        self.summary.update(line)
        if self.writes:
            valid = {name: value if math.isfinite(value) else None for name, value in line.items()}
            with (self.folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"step": step, **valid}) + "\n")
            print(f"step {step}", *(f"{k} {v:.5g}" for k, v in line.items()), sep="  ", flush=True)

    def close(self, step: int, total: int) -> None:
        self._write_summary("finished" if step == total else "stopped", step)

    def _write_summary(self, status: str, step: int) -> None:
        if self.writes:
            summary = {"status": status, "step": step, **self.summary}
            summary.pop("grad_norm", None)
            self._replace("summary.json", json.dumps(summary, indent=2) + "\n")

    def _replace(self, name: str, text: str) -> None:
        partial = self.folder / f".{name}.partial"
        partial.write_text(text)
        partial.replace(self.folder / name)
