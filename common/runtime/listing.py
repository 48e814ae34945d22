"""The files of a user's folder, without the clutter that systems leave in it."""

import os
from collections.abc import Iterator
from pathlib import Path

from common.errors import BadInput


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def visible_files(folder: Path, ignored: list[Path] | None = None) -> Iterator[Path]:
    """The files below a folder, in the same order on every machine. Clutter goes to `ignored`."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise BadInput(f"cannot read {folder}: {error.strerror}") from None
    for entry in entries:
        path = folder / entry.name
        loops = entry.is_symlink() and folder.resolve().is_relative_to(os.path.realpath(path))
        if is_clutter(entry.name) or loops:
            if ignored is not None:
                ignored.append(path)
        elif entry.is_dir():
            yield from visible_files(path, ignored)
        else:
            yield path
