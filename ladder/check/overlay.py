"""A layer over the disk: changes go into a scratch folder, and the script reads them back from it.

The changed /home/me/a.pt is kept as LAYER/home/me/a.pt. A marker beside that name says that the
real one counts as deleted. All of this is on disk, so every rank sees what the others have done.
Here `posix` is the real disk: the functions of `os` are the ones that files.py replaces.
"""

# ruff: noqa: PTH118, PTH120
# pathlib would call back into this file.
import errno
import os
import posix
import shutil
import stat
from _io import FileIO
from contextlib import suppress
from typing import Any

GONE = ".ladder-gone."


def mode_of(path: str) -> int:
    """0 if there is no such file."""
    try:
        return posix.lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Overlay:
    def __init__(self, layer: str, exempt: list[str]) -> None:
        self.layer = layer
        self.exempt = tuple(f"{folder}/" for folder in exempt)

    def is_exempt(self, path: str) -> bool:
        return f"{path}/".startswith(self.exempt) and not path.startswith("/dev/shm/")

    def resolve(self, given: Any, follow: bool = True) -> str:
        """The one absolute name of a file, with links followed as the script would see them."""
        path = os.path.join(posix.getcwd(), os.fsdecode(given))
        if path.startswith(f"{self.layer}/"):
            path = path.removeprefix(self.layer)
        parent, name = os.path.split(path.rstrip("/"))
        if not name or path.startswith(("/dev/", "/proc/")):
            return os.path.normpath(path)
        path = os.path.normpath(os.path.join(self.resolve(parent), name))
        if follow and stat.S_ISLNK(mode_of(kept := self.find(path))):
            return self.resolve(os.path.join(os.path.dirname(path), posix.readlink(kept)))
        return path

    def find(self, path: str) -> str:
        """Where to read it."""
        if self.is_exempt(path):
            return path
        return self.layer + path if mode_of(self.layer + path) or self.is_gone(path) else path

    def is_gone(self, path: str) -> bool:
        while path != "/":
            if mode_of(self.marker(path)):
                return True
            path = os.path.dirname(path)
        return False

    def marker(self, path: str) -> str:
        parent, _, name = path.rpartition("/")
        return f"{self.layer}{parent}/{GONE}{name}"

    def mode(self, path: str) -> int:
        return mode_of(self.find(path))

    def names(self, folder: str) -> list[str]:
        found = set(posix.listdir(self.find(folder)))
        if stat.S_ISDIR(mode_of(folder)) and not self.is_gone(folder):
            found |= {name for name in posix.listdir(folder) if GONE + name not in found}
        return sorted(name for name in found if not name.startswith(GONE))

    def for_writing(self, path: str, keep: bool) -> str:
        """Where to write it. With `keep`, what it holds is copied there first."""
        if self.is_exempt(path):
            return path
        if not stat.S_ISDIR(self.mode(os.path.dirname(path))):
            raise error(errno.ENOENT, path)
        copy, folder = self.layer + path, self.layer
        for name in path.split("/")[1:-1]:
            folder += f"/{name}"
            with suppress(FileExistsError):
                posix.mkdir(folder)
        mode = mode_of(path) if self.find(path) == path else 0
        with suppress(FileExistsError):  # Another rank may be doing the same.
            if stat.S_ISDIR(mode):
                posix.mkdir(copy)
            elif keep and stat.S_ISLNK(mode):
                posix.symlink(posix.readlink(path), copy)
            elif keep and stat.S_ISREG(mode):
                with FileIO(path) as source, FileIO(copy, "x") as target:
                    shutil.copyfileobj(source, target)
        return copy

    def delete(self, path: str) -> None:
        """A file, or a folder with all that it holds."""
        kept = self.for_writing(path, keep=False)
        if not self.is_exempt(path) and mode_of(path):
            FileIO(self.marker(path), "w").close()
        _delete_really(kept)

    def rename(self, source: str, target: str) -> None:
        if not self.mode(source):
            raise error(errno.ENOENT, source)
        if source == target:
            return
        is_folder = stat.S_ISDIR(self.mode(source))
        if stat.S_ISDIR(self.mode(target)):
            if not is_folder or self.names(target):
                raise error(errno.ENOTEMPTY if is_folder else errno.EISDIR, target)
            self.delete(target)
        posix.replace(self.copy_up(source), self.for_writing(target, keep=False))
        self.delete(source)

    def copy_up(self, path: str) -> str:
        copy = self.for_writing(path, keep=True)
        if stat.S_ISDIR(mode_of(copy)):
            for name in self.names(path):
                self.copy_up(f"{path}/{name}")
        return copy


def _delete_really(path: str) -> None:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(mode_of(path)):
            for name in posix.listdir(path):
                _delete_really(f"{path}/{name}")
            posix.rmdir(path)
        else:
            posix.unlink(path)
