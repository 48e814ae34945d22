"""Errors that a user is meant to read, without a traceback. This file needs no torch."""

import difflib
import importlib.util


class Failure(Exception):
    """The run cannot go on, for a known reason."""

    exit_code = 1


class BadInput(Failure):
    """The user can fix this. The message says what is wrong, where, and what to do."""

    exit_code = 2


class Problems:
    """Collects what is wrong with a data source, so that one pass reports all of it."""

    SHOWN = 20

    def __init__(self) -> None:
        self.first: list[str] = []
        self.count = 0

    def add(self, where: object, what: object) -> None:
        self.count += 1
        if self.count <= self.SHOWN:
            self.first.append(f"  {where}: {what}")

    def refuse_if_any(self, source: object) -> None:
        if not self.count:
            return
        lines = [f"{source} has {self.count} problem(s). Mend or remove these, then run again:"]
        lines += self.first
        if self.count > self.SHOWN:
            lines.append(f"  ... and {self.count - self.SHOWN} more")
        raise BadInput("\n".join(lines))


def suggest(name: str, known: list[str]) -> str:
    """A sentence to follow "unknown name"."""
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known)}"


def require(module: str, needed_by: str, package: str = "") -> None:
    """Refuse clearly if an optional package is absent."""
    try:
        found = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        found = False
    if not found:
        raise BadInput(f"{needed_by} needs {module}: pip install {package or module}")
