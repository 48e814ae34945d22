"""The run folder: its lock, config.yaml, metrics.jsonl and summary.json. Rank 0 writes them."""

import json
import math
import os
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from common.errors import BadInput, Failure
from common.runtime import files
from common.runtime.console import say
from common.runtime.container import check_mounted


def runs_root() -> Path:
    return Path(os.environ.get("LADDER_RUNS") or "runs")


def default_path(ranks: int) -> Path:
    """A new folder, but the same one again when Slurm requeues this job."""
    runs, chapter = runs_root(), Path(sys.argv[0]).resolve().parent.name
    if os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_JOB_ID" in os.environ:
        # By the command, since a job may train several times. Not by the settings or the data:
        # if those change under a waiting job, it must find its run and object, not start anew.
        which = files.digest([ranks, sys.argv])[:6]
        return runs / f"{chapter}-job{os.environ['SLURM_JOB_ID']}-{which}"
    return runs / f"{chapter}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"

    def claim(self) -> None:
        """Make the folder ours for as long as this process lives."""
        check_mounted(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            copied_run = any(self.path.glob("checkpoints/step-*/SHA256SUMS"))
            if not (self.path / ".lock").exists() and not copied_run:
                self._check_nothing_to_lose()
            self.lock = (self.path / ".lock").open("a+")
            if not files.lock(self.lock, wait=False):
                say(f"{self.path} cannot be locked: take care that no other job writes there")
        except BlockingIOError:
            raise BadInput(
                f"another live run is writing to {self.path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise BadInput(f"cannot write to {self.path}: {error}. Choose another --out.") from None

    def _check_nothing_to_lose(self) -> None:
        ours = {"config.yaml", "metrics.jsonl", "summary.json", "model"}
        taken = ours & {path.name for path in self.path.iterdir()}
        if taken:
            raise BadInput(
                f"{self.path} is no run to resume, and a new one would overwrite its "
                f"{', '.join(sorted(taken))}. Choose another --out."
            )

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Failure(
                f"the run cannot write {what} to {self.path}: {error}. Earlier checkpoints are "
                "intact. If the disk is full or read-only, mend that and run the command again."
            ) from None

    def release(self) -> None:
        self.lock.close()

    def summary(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return json.loads((self.path / "summary.json").read_text())
        return {}

    def begin(self, step: int, config: dict[str, Any]) -> None:
        """Forget the metrics after `step`: those steps will be done, and logged, again."""
        kept = []
        if self.metrics.exists():
            for line in self.metrics.read_text(errors="replace").splitlines():
                with suppress(ValueError, KeyError, TypeError):  # a line that a kill cut short
                    if step and json.loads(line)["step"] <= step:
                        kept.append(line + "\n")
        files.write_text(self.metrics, "".join(kept))
        files.write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False))

    def append(self, line: dict[str, float]) -> None:
        valid_json = {name: value if math.isfinite(value) else None for name, value in line.items()}
        with self.metrics.open("a") as file:
            file.write(json.dumps(valid_json) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")


def provenance() -> dict[str, Any]:
    """What made this run, for whoever reads its results next year."""
    used = ("torch", "torchvision", "numpy", "transformers", "peft", "nvidia.dali")
    versions = {name: str(sys.modules[name].__version__) for name in used if sys.modules.get(name)}
    script, commit = Path(sys.argv[0]).resolve(), None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = subprocess.run(
            command, cwd=script.parent, capture_output=True, text=True, timeout=5
        )
        commit = found.stdout.strip() or None
    return {
        "script": f"{script.parent.name}/{script.name}",
        "host": socket.gethostname(),
        "versions": {"python": platform.python_version(), **versions},
        "git_commit": commit,
    }
