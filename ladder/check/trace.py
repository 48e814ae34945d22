"""The events of a run, read back rank by rank, and what a judge can conclude from them."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ladder.check.events import Setup

Event = dict[str, Any]


@dataclass
class Outcome:
    id: str
    status: Literal["passed", "finding", "unchecked"]
    evidence: str
    places: list[str] = field(default_factory=list)  # FILE:LINE
    fix: str = ""
    voids_the_run: bool = False  # Unchecked, and in such a way that nothing has been proved.


class Record(defaultdict[str, list[Event]]):
    """The events of one process, by their kind."""

    def __init__(self) -> None:
        super().__init__(list)

    @property
    def finished(self) -> bool:
        return any(not event["failed"] for event in self["end"])

    @property
    def place(self) -> str:
        return self["pulse"][-1]["place"] if self["pulse"] else ""


class Trace:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.processes: defaultdict[int, Record] = defaultdict(Record)
        self.everyone = Record()
        self.trouble = ""  # Why the run was cut short, if it was.
        self.offset = 0

    def read(self) -> None:
        """Take in the whole lines that have been written since the last call."""
        with (self.setup.scratch / "events").open("rb") as file:
            file.seek(self.offset)
            for line in file.read().split(b"\n")[:-1]:
                self.offset += len(line) + 1
                event = json.loads(line)
                self.processes[event["pid"]][event["kind"]].append(event)
                self.everyone[event["kind"]].append(event)

    @property
    def ranks(self) -> dict[int, Record]:
        """The processes that train. Loader workers and a script's own launcher are left out."""
        if self.setup.spawns:
            records = [r for r in self.processes.values() if r["join"] or r["step"]]
        else:
            started = sorted(self.everyone["start"], key=lambda event: event["rank"])
            records = [self.processes[event["pid"]] for event in started]
        claimed = {record["join"][0]["rank"]: record for record in records if record["join"]}
        if len(claimed) == len(records):
            return dict(sorted(claimed.items()))
        return dict(enumerate(records))

    @property
    def steps(self) -> int:
        """That every rank has taken."""
        return min((len(record["step"]) for record in self.ranks.values()), default=0)

    @property
    def finished(self) -> bool:
        return bool(self.ranks) and all(record.finished for record in self.ranks.values())


def short(path: str) -> str:
    """A path, or a FILE:LINE, from the working folder if it lies below that."""
    return path.removeprefix(f"{Path.cwd()}/") or "a line outside your code"


def listed(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
