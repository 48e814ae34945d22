"""Checkpoint folders on disk: each is whole or absent, and is checked before it is trusted."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import BadInput
from common.runtime import files
from common.runtime.console import say
from common.runtime.team import Team

FORMAT_VERSION = 1
KEPT = 2


class CheckpointStore:
    def __init__(self, folder: Path, team: Team) -> None:
        self.folder, self.team = folder, team

    def add(self, state: dict[str, Any], write_tensors: Callable[[Path], None]) -> None:
        """Write aside, checksum, flush, rename. Only then is an older checkpoint let go."""
        aside = self.folder / ".partial"

        def make_room() -> None:
            shutil.rmtree(aside, ignore_errors=True)
            aside.mkdir(parents=True)
            text = json.dumps({"format_version": FORMAT_VERSION, **state}, indent=2)
            (aside / "state.json").write_text(text + "\n")

        def publish() -> None:
            lines = [f"{digest}  {name}\n" for name, digest in sorted(sums.items())]
            (aside / "SHA256SUMS").write_text("".join(lines))
            files.publish(aside, self.folder / f"step-{state['step']:08d}")
            for old in self._newest_first()[KEPT:]:
                shutil.rmtree(old.rename(aside))  # never half deleted under its real name

        try:
            self.team.on_first(make_room)
            write_tensors(aside)
            sums = self._checksums(aside)
            self.team.on_first(publish)
        except OSError:
            if self.team.rank == 0:
                shutil.rmtree(aside, ignore_errors=True)
            raise

    def newest_whole(self) -> tuple[Path, dict[str, Any]] | None:
        found, damaged = self.team.on_first(self._newest_first), []
        for path in found:
            if damage := self._damage(path):
                say(f"Checkpoint {path} is damaged ({damage}): falling back to the one before")
                damaged.append(path)
                continue
            state = json.loads((path / "state.json").read_text())
            if state["format_version"] > FORMAT_VERSION:
                raise BadInput(
                    f"{path} was written by a later torch-ladder. Upgrade, to resume it."
                )
            self.team.on_first(lambda: _set_aside(damaged))
            return path, state
        if found:
            raise BadInput(
                f"every checkpoint in {self.folder} is damaged. Restore one from a copy, or start "
                "again with another --out."
            )
        return None

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-" + "[0-9]" * 8), reverse=True)

    def _checksums(self, path: Path) -> dict[str, str]:
        """Ranks share the reading, as they did the writing."""
        patterns = ("state.json", ".metadata", "__*.distcp")
        found = self.team.on_first(lambda: sorted(f for p in patterns for f in path.glob(p)))
        mine = found[self.team.rank :: self.team.size]
        shares = self.team.on_each(lambda: {file.name: files.sha256(file) for file in mine})
        return {name: digest for share in shares for name, digest in share.items()}

    def _damage(self, path: Path) -> str:
        try:
            text = self.team.on_first(lambda: (path / "SHA256SUMS").read_text(errors="replace"))
        except FileNotFoundError:
            return "SHA256SUMS is missing"
        listed = {line[66:]: line[:64] for line in text.splitlines()}
        actual = self._checksums(path)
        names = {"state.json", *listed, *actual}
        wrong = [name for name in sorted(names) if listed.get(name, "?") != actual.get(name)]
        return f"wrong checksum for {', '.join(wrong)}" if wrong else ""


def _set_aside(damaged: list[Path]) -> None:
    for path in damaged:
        path.rename(path.with_name(f"damaged-{path.name}-{os.urandom(2).hex()}"))
