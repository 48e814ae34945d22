"""What `--data` can name for text, as one stream of records."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from common.errors import BadInput, Problems, require
from common.runtime import cache
from common.runtime.listing import visible_files
from common.runtime.text_file import encoding_of, read_text
from common.workloads.llm.hub import HUB_ID
from common.workloads.llm.records import READERS, Record, read_records
from common.workloads.llm.stdlib import write_stdlib
from common.workloads.splitting import VAL_NAMES, hold_out


class TextSource:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name).expanduser().resolve()
        if name == "stdlib":
            self.path = cache.prepared(name, write_stdlib)
        elif self.path.exists():
            self.name = str(self.path)
        elif HUB_ID.fullmatch(name) and self.path.suffix.lower() not in READERS:
            folder = f"datasets/{name.replace('/', '--')}"
            self.path = cache.prepared(folder, lambda target: _download(name, target))
        else:
            raise BadInput(f"--data {name}: there is no such file or folder")

        self.ignored: list[Path] = []
        self.val: list[Path] = []
        self.whole_files = False  # is each file one record?
        if self.path.is_dir():
            self._list_folder()
        elif self.path.suffix.lower() in READERS:
            self.train = [self.path]
        else:
            raise BadInput(f"--data {name} must be a folder, or end in {', '.join(READERS)}")

    def _list_folder(self) -> None:
        found = list(visible_files(self.path, self.ignored))
        tables = [path for path in found if path.suffix.lower() in READERS]

        def named(stem: str) -> list[Path]:
            return [p for p in tables if p.parent == self.path and p.stem.lower() == stem]

        if named("train"):
            self.train = named("train")
            self.val = next((named(stem) for stem in VAL_NAMES if named(stem)), [])
            if len(self.train) > 1 or len(self.val) > 1:
                names = ", ".join(path.name for path in self.train + self.val)
                raise BadInput(f"{self.path} holds {names}: keep one file for each split")
        elif any(path.suffix.lower() in (".jsonl", ".parquet") for path in tables):
            raise BadInput(
                f"{self.path} holds record files, but none is named train.*. Name one file as "
                "--data, or call them train.jsonl and val.jsonl."
            )
        else:
            self.whole_files = True
            self.train = [path for path in found if not _is_binary(path)]
            by_top: dict[str, list[Path]] = {}
            for path in self.train:
                by_top.setdefault(path.relative_to(self.path).parts[0].lower(), []).append(path)
            if "train" in by_top and (held_out := [name for name in VAL_NAMES if name in by_top]):
                self.train, self.val = by_top["train"], by_top[held_out[0]]
        self.ignored += set(found) - {*self.train, *self.val}

    def records(self, problems: Problems) -> Iterator[tuple[str, Record]]:
        """Every record that can be read, with its split."""
        if not self.val:
            yield from hold_out(self._read(self.train, problems))
            return
        for split, paths in ("train", self.train), ("val", self.val):
            yield from ((split, record) for record in self._read(paths, problems))

    def _read(self, paths: list[Path], problems: Problems) -> Iterator[Record]:
        for path in paths:
            if not self.whole_files:
                yield from read_records(path, problems)
                continue
            try:
                yield Record("", read_text(path))
            except BadInput as error:
                problems.add("unreadable", error)


def _is_binary(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(8192)
        return b"\0" in start and encoding_of(start) == "utf-8-sig"
    except OSError:
        return False  # reading it will name the problem


def _download(name: str, target: Path) -> None:
    cache.refuse_download_in_job(f"--data {name}", f"{shlex.quote(name)} --workload llm")
    require("datasets", f"--data {name}, which is no file here and so is taken for a hub id,")
    import datasets

    try:
        splits = datasets.load_dataset(name)
    except Exception as error:
        raise BadInput(
            f"--data {name} is no file or folder, and the hub did not supply it: "
            f"{str(error).splitlines()[0]} If it is a hub dataset, run "
            f"`ladder data {name} --workload llm` where there is a network."
        ) from None
    if "train" not in splits:
        raise BadInput(f"{name} has the splits {', '.join(splits)}, but none named train")
    splits["train"].to_parquet(target / "train.parquet")
    if held_out := [split for split in VAL_NAMES if split in splits]:
        splits[held_out[0]].to_parquet(target / "val.parquet")
