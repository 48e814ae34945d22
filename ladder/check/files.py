"""Watching which files the ranks write: `same-file`."""

import os
from pathlib import Path

from ladder.check.events import Process, emit, place
from ladder.check.overlay import Overlay
from ladder.check.redirect import Redirection
from ladder.check.trace import Event, Outcome, Trace, listed, short

ID = "same-file"


def watch() -> None:
    scratch = Process.setup.scratch
    # `datasets` reads its cache back through Arrow, which would not find it in the layer.
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    cache = Path(os.environ.get("HF_HOME", cache), "datasets")
    cache = Path(os.environ.get("HF_DATASETS_CACHE", cache)).expanduser().resolve()
    overlay = Overlay(str(scratch / "files"), [str(scratch), str(cache), "/dev", "/proc"])

    def on_write(path: str, appends: bool, is_binary: bool) -> None:
        if not overlay.is_exempt(path) and not path.endswith(".lock") and "/.cache/" not in path:
            facts = {"appends": appends, "is_binary": is_binary, "moment": Process.collectives}
            emit("write", path=path, place=place(), is_training=Process.steps > 0, **facts)

    Redirection(overlay, on_write).install()


def judge(trace: Trace) -> Outcome:
    writers: dict[tuple[str, int | None], dict[int, Event]] = {}
    for rank, record in trace.ranks.items():
        for write in record["write"]:
            # Ranks that append in turn, with a barrier between them, do each other no harm.
            key = write["path"], write["moment"] if write["appends"] else None
            writers.setdefault(key, {}).setdefault(rank, write)
    shared = {path: writes for (path, _), writes in writers.items() if len(writes) > 1}

    if shared:
        by_line: dict[str, str] = {}  # One line of a script may write a file in every epoch.
        for path, writes in shared.items():
            line = next(iter(writes.values()))["place"]
            by_line.setdefault(line, f"{listed(list(writes)).capitalize()} write {short(path)}.")
        harm = "Writes at the same time can leave a damaged file, or one rank's numbers alone."
        fix = (
            "Write under `if rank == 0:`, or put the rank into the file's name. Test the rank, and "
            "not the local rank, which is 0 once on every node."
        )
        return Outcome(ID, "finding", " ".join([*by_line.values(), harm]), list(by_line), fix)

    has_saved = any(
        write["is_binary"] and write["is_training"] for write in trace.everyone["write"]
    )
    if not trace.finished and (trace.trouble or not has_saved):
        reason = "The script had not ended, and may yet save. Give it fewer steps or epochs."
        return Outcome(ID, "unchecked", reason)
    if not writers:
        return Outcome(ID, "passed", "The script wrote no file.")
    count = len({path for path, _ in writers})
    return Outcome(ID, "passed", f"The script wrote {count} file(s), each from one rank.")
