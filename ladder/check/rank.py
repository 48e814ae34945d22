"""Inside a watched process: set the watchers up, and run the user's script as __main__."""

import multiprocessing
import multiprocessing.process
import multiprocessing.spawn
import os
import pickle
import random
import runpy
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ladder import book
from ladder.check import collectives, cpu, files, group, loaders, programs, steps
from ladder.check.events import OURS, Process, Setup, emit, is_users
from ladder.check.patching import Function, update_aliases, wrap


def main(setup: Setup, rank: int, env: dict[str, str]) -> None:
    """This process was forked, with torch imported. Make it look like a new Python."""
    os.setsid()  # One signal then reaches all that the script starts.
    log = os.open(setup.scratch / f"output-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    # With the seeds that the fork has copied, a script that forgets to seed would look right.
    torch.default_generator.seed()
    np.random.seed()
    random.seed()

    Process.started_pid = os.getpid()
    watch(setup)
    emit("start", rank=rank)
    group.start_pulse()
    words = [word.replace("{rank}", str(rank)) for word in setup.command]
    words = [word.replace("{local_rank}", env.get("LOCAL_RANK", "0")) for word in words]
    with reporting_the_end():
        run_the_users_script(words)


def run_the_users_script(words: list[str]) -> None:
    """events.users_frames() knows this function by its name."""
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], str(Path.cwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, str(Path(words[0]).resolve().parent)
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")


def watch(setup: Setup) -> None:
    Process.setup = setup
    Process.descriptor = os.open(setup.scratch / "events", os.O_WRONLY | os.O_APPEND)
    sys.dont_write_bytecode = True
    torch.compiler.set_stance("force_eager")  # Compiling takes minutes, and changes no finding.
    if setup.cpu:
        cpu.pretend()
    for watcher in group, collectives, steps, loaders, programs, files:
        watcher.watch()
    follow_children()
    update_aliases()
    # The user may have a `common` of their own.
    for name in [name for name in sys.modules if name.partition(".")[0] == "common"]:
        del sys.modules[name]


@contextmanager
def reporting_the_end() -> Iterator[None]:
    try:
        yield
    except SystemExit as leaving:
        said = leaving.code if isinstance(leaving.code, str) else ""
        cause = leaving.__context__  # mp.spawn turns an exception into an exit.
        is_spawned = os.getpid() != Process.started_pid
        error = described(cause) if cause and is_spawned else said
        emit("end", failed=bool(leaving.code), error=error)
        raise
    except BaseException as error:
        emit("end", failed=True, error=described(error))
        raise
    emit("end", failed=False)


def described(error: BaseException) -> str:
    """The traceback, from the user's first line on, and without our wrappers."""
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(OURS)]
    first = next((n for n, frame in enumerate(frames) if is_users(frame.filename)), len(frames))
    report.stack[:] = frames[first:]
    return "".join(report.format())


def follow_children() -> None:
    """A forked child inherits the watchers. A spawned one is a new Python, and must be told."""

    @wrap(multiprocessing.spawn, "get_preparation_data")
    def with_watchers(original: Function, name: str) -> dict[str, Any]:
        return {"ladder_check": _WatchOnArrival(), **original(name)}

    @wrap(multiprocessing.process.BaseProcess, "run")
    def run(original: Function, process: Any) -> None:
        with reporting_the_end():
            original(process)


class _WatchOnArrival:
    """Unpickling this is the first thing that a spawned child does, before it loads the script."""

    def __reduce__(self) -> tuple[Any, ...]:
        code = (
            f"import pickle, sys; sys.path[0] = {str(book.PACKAGES)!r}\n"
            "from ladder.check import rank\n"
            f"rank.watch(pickle.loads({pickle.dumps(Process.setup)!r}))"
        )
        return exec, (code, {})
