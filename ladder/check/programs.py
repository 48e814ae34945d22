"""Watching what reaches beyond the process: other programs, and Weights & Biases."""

import os
import re
import shlex
import subprocess
from typing import Any

from ladder.check.events import Process, emit, place
from ladder.check.patching import Function, when_imported, wrap

# Another program's writes cannot be redirected. So these, which exist to make changes, do not run.
CHANGES = re.compile(
    r"(^|[\s;&|(/'\"])(rm|rmdir|mv|cp|ln|mkdir|touch|tee|rsync|scp|sbatch|scancel)\s"
    r"|scontrol requeue|\s-delete\b|>(?!>?\s*(/dev/null|&))"
)


def stand_in(command: Any, is_shell: bool) -> str | None:
    """A shell command to run in place of this one, if it must not run."""
    if isinstance(command, str | bytes | os.PathLike):
        command = [command]
    words = [os.fsdecode(word) for word in command]
    text = " ".join(words) if is_shell else shlex.join(words)
    if Process.setup.slurm and "scontrol show hostname" in text:
        return "echo 127.0.0.1"
    if CHANGES.search(text):
        emit("skipped", command=text, place=place())
        return "true"
    return None


def watch() -> None:
    @wrap(os, "system")
    def system(original: Function, command: Any) -> Any:
        return original(stand_in(command, is_shell=True) or command)

    @wrap(subprocess.Popen, "__init__")
    def start(original: Function, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        if other := stand_in(args, kwargs.get("shell", False)):
            args, kwargs["shell"] = other, True
        kwargs.pop("start_new_session", None)  # In a session of its own, it would outlive us.
        kwargs.pop("process_group", None)
        original(process, args, *more, **kwargs)

    def keep_offline(wandb: Any) -> None:
        @wrap(wandb, "init")
        def init(original: Function, *args: Any, **kwargs: Any) -> Any:
            # These arguments would win over the environment's variables.
            kwargs["mode"] = "disabled" if kwargs.get("mode") == "disabled" else "offline"
            kwargs["dir"] = os.environ["TMPDIR"]
            return original(*args, **kwargs)

    when_imported("wandb", keep_offline)
