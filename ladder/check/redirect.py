"""Sending Python's file functions through the overlay, and refusing a write that gets past it."""

# ruff: noqa: PTH100, PTH112, PTH116, PTH118, PTH208
# pathlib calls the very functions that are replaced here.
import builtins
import errno
import functools
import os
import posix
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ladder.check.overlay import Overlay, error
from ladder.check.patching import Function, when_imported, wrap

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events for a change on disk, and which of their arguments are changed.
AUDITED = {
    "os.remove": [0],
    "os.rmdir": [0],
    "os.rename": [0, 1],
    "os.truncate": [0],
    "os.link": [0, 1],
}


def is_path(thing: Any) -> bool:
    return isinstance(thing, str | bytes | os.PathLike) and bool(os.fspath(thing))


def _is_same_on_disk(given: Any, path: str) -> bool:
    """It is not, if the way there leads through a link or a folder that only the layer has."""

    def identity(name: Any) -> tuple[int, int] | None:
        try:
            status = posix.stat(name)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    return identity(given) == identity(path)


class Redirection:
    def __init__(self, overlay: Overlay, on_write: Callable[[str, bool, bool], None]) -> None:
        self.overlay = overlay
        self.on_write = on_write  # It gets the path, whether it is appended to, and if in binary.

    def reading(self, given: Any, follow: bool = True) -> Any:
        path = self.overlay.resolve(given, follow)
        kept = self.overlay.find(path)
        # An untouched file keeps the name that it was given, which error messages then show.
        return given if kept == path and _is_same_on_disk(given, path) else kept

    def changing(self, given: Any, follow: bool = True) -> str:
        return self.overlay.for_writing(self.overlay.resolve(given, follow), keep=True)

    def creating(self, given: Any, follow: bool = False) -> str:
        path = self.overlay.resolve(given, follow=False)
        if self.overlay.mode(path):
            raise error(errno.EEXIST, os.fsdecode(given))
        return self.overlay.for_writing(path, keep=False)

    def replacing(self, given: Any, follow: bool = True, is_binary: bool = True) -> str:
        path = self.overlay.resolve(given)
        kept = self.overlay.for_writing(path, keep=False)
        self.on_write(path, False, is_binary)
        return kept

    def route(self, owner: Any, name: str, where: Function, index: int, keyword: str) -> None:
        """Pass one argument of a function through `where`, if it is a path."""
        if not hasattr(owner, name):
            return

        @wrap(owner, name)
        def routed(original: Function, *args: Any, **kwargs: Any) -> Any:
            follow = name not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True)
            if kwargs.get("dir_fd") is None:
                if len(args) > index and is_path(args[index]):
                    args = (*args[:index], where(args[index], follow), *args[index + 1 :])
                elif is_path(kwargs.get(keyword)):
                    kwargs[keyword] = where(kwargs[keyword], follow)
            return original(*args, **kwargs)

    def open(
        self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if not is_path(file) or (kwargs.get("opener") and os.path.isdir(file)):
            return original(file, mode, *args, **kwargs)  # tempfile opens a folder, in name only.
        if "w" in mode:
            kept = self.replacing(file, is_binary="b" in mode)
        elif "x" in mode:
            kept = self.creating(file)
        else:
            kept = self.changing(file) if "a" in mode or "+" in mode else self.reading(file)
        opened = original(kept, mode, *args, **kwargs)
        if "a" in mode:  # Often all ranks open a log, and only one writes to it.
            path = self.overlay.resolve(file)

            @wrap(opened, "write")
            def first_write(write: Function, data: Any) -> Any:
                del opened.write
                self.on_write(path, True, False)
                return write(data)

        return opened

    def os_open(self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            if flags & os.O_EXCL and flags & os.O_CREAT:
                path = self.creating(path)
            elif flags & os.O_TRUNC and flags & os.O_CREAT:
                path = self.overlay.for_writing(self.overlay.resolve(path), keep=False)
            else:
                path = self.changing(path) if flags & WRITING else self.reading(path)
        return original(path, flags, *args, **kwargs)

    def listdir(self, original: Function, path: Any = ".") -> Any:
        if is_path(path) and self.overlay.find(folder := self.overlay.resolve(path)) != folder:
            return self.overlay.names(folder)
        return original(self.reading(path) if is_path(path) else path)

    def scandir(self, original: Function, path: Any = ".") -> Any:
        if is_path(path) and self.reading(path) is not path:
            return _Entries(os.fsdecode(path))
        return original(path)

    def delete(self, kind: str, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None:
            return original(path, *args, **kwargs)  # `refuse` stops it.
        resolved = self.overlay.resolve(path, follow=False)
        mode, problem = self.overlay.mode(resolved), 0
        if not mode:
            problem = errno.ENOENT
        elif stat.S_ISDIR(mode) == (kind == "file"):
            problem = errno.EISDIR if kind == "file" else errno.ENOTDIR
        elif kind == "empty folder" and self.overlay.names(resolved):
            problem = errno.ENOTEMPTY
        if not problem:
            self.overlay.delete(resolved)
        elif not (any(args) or any(kwargs.values())):  # rmtree may be told to ignore errors.
            raise error(problem, os.fsdecode(path))

    def rename(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        if any(descriptor is not None for descriptor in kwargs.values()):
            return original(src, dst, **kwargs)  # `refuse` stops it.
        source, target = (self.overlay.resolve(path, follow=False) for path in (src, dst))
        self.on_write(target, False, False)
        self.overlay.rename(source, target)

    def link(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        original(self.changing(src), self.creating(dst), **kwargs)

    def refuse(self, event: str, args: tuple[Any, ...]) -> None:
        """Python calls this just before it touches the disk, by whatever name it was asked to."""
        changed = [0] if event == "open" and args[2] & WRITING else AUDITED.get(event, [])
        for path in (args[index] for index in changed if is_path(args[index])):
            whole = os.path.abspath(os.fsdecode(path))
            is_opener = event == "open" and stat.S_ISDIR(self.overlay.mode(whole))
            if not self.overlay.is_exempt(whole) and not is_opener:
                raise PermissionError(f"ladder check cannot redirect this change to {whole}")

    def install(self) -> None:
        wrap(builtins, "open")(self.open)
        wrap(os, "open")(self.os_open)
        wrap(os, "listdir")(self.listdir)
        wrap(os, "scandir")(self.scandir)
        wrap(os, "link")(self.link)
        wrap(os, "rmdir")(functools.partial(self.delete, "empty folder"))
        wrap(shutil, "rmtree")(functools.partial(self.delete, "folder"))
        for name in "remove", "unlink":
            wrap(os, name)(functools.partial(self.delete, "file"))
        for name in "rename", "replace":
            wrap(os, name)(self.rename)
        for name in "stat", "lstat", "access", "readlink", "chdir", "statvfs":
            self.route(os, name, self.reading, 0, "path")
        for name in "listxattr", "getxattr":
            self.route(os, name, self.reading, 0, "path")
        for name in "chmod", "chown", "utime", "truncate", "setxattr":
            self.route(os, name, self.changing, 0, "path")
        self.route(os, "mkdir", self.creating, 0, "path")
        self.route(os, "symlink", self.creating, 1, "dst")
        self.install_in_compiled_libraries()
        sys.addaudithook(self.refuse)

    def install_in_compiled_libraries(self) -> None:
        """These open their files in C++ or Rust, where Python's functions play no part."""
        self.route(torch, "save", self.replacing, 1, "f")
        self.route(torch, "load", self.reading, 0, "f")
        self.route(torch.jit.RecursiveScriptModule, "save", self.replacing, 1, "f")
        self.route(torch.jit, "save", self.replacing, 1, "f")
        self.route(torch.jit, "load", self.reading, 0, "f")

        def safetensors(module: Any) -> None:
            self.route(module, "serialize_file", self.replacing, 1, "filename")
            self.route(module, "safe_open", self.reading, 0, "filename")

        def tokenizers(module: Any) -> None:
            self.route(module.Tokenizer, "save", self.replacing, 1, "path")
            self.route(module.Tokenizer, "from_file", self.reading, 0, "path")

        when_imported("safetensors", safetensors)
        when_imported("tokenizers", tokenizers)


class _Entry:
    """Stands in for an os.DirEntry, which cannot be made by hand."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return Path(self.path).is_symlink()

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return Path(self.path).is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return Path(self.path).is_file() and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry]):
    """What os.scandir returns."""

    def __init__(self, folder: str) -> None:
        self.entries = iter([_Entry(folder, name) for name in os.listdir(folder)])

    def __next__(self) -> _Entry:
        return next(self.entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.entries = iter([])
