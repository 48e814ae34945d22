"""From the judges' outcomes to one verdict, as text or as JSON."""

import linecache
import textwrap
from dataclasses import dataclass
from typing import Any

from ladder.check import collectives, files, group, samples, weights
from ladder.check.trace import Outcome, Trace, short

CHAPTERS = {
    group.ID: "04_ddp/README.md#2-meet-the-others",
    collectives.ID: "04_ddp/README.md#collectives",
    weights.ID: "04_ddp/README.md#4-wrap-the-model",
    samples.SAME: "04_ddp/README.md#3-take-your-own-samples",
    samples.MISSED: "04_ddp/README.md#3-take-your-own-samples",
    samples.ORDER: "04_ddp/README.md#3-take-your-own-samples",
    files.ID: "04_ddp/README.md#5-add-up-the-scores-and-let-rank-0-speak",
}
# A root cause, and the checks that mean nothing until it is mended.
HIDES = {
    group.ID: [collectives.ID, weights.ID, samples.SAME, samples.MISSED, samples.ORDER, files.ID],
    collectives.ID: [weights.ID],
    samples.SAME: [samples.MISSED],
}


@dataclass
class Verdict:
    outcomes: list[Outcome]
    watched: list[str]  # Sentences on what was run, and what was not.
    trouble: str  # Why the run proves nothing beyond its findings, if that is so.

    def having(self, status: str) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    @property
    def exit_code(self) -> int:
        return 1 if self.having("finding") else 2 if self.trouble else 0

    def as_json(self) -> dict[str, Any]:
        findings = [
            {
                "id": finding.id,
                "evidence": finding.evidence,
                "lines": _places(finding),
                "fix": finding.fix,
                "chapter": CHAPTERS[finding.id],
            }
            for finding in self.having("finding")
        ]
        return {
            "verdict": ["sound", "findings", "unproved"][self.exit_code],
            "findings": findings,
            "passed": [outcome.id for outcome in self.having("passed")],
            "unchecked": [outcome.id for outcome in self.having("unchecked")],
            "reasons": {outcome.id: outcome.evidence for outcome in self.having("unchecked")},
            "watched": " ".join(self.watched),
            "error": self.trouble or None,
        }

    def as_text(self) -> str:
        lines = [*map(_wrapped, self.watched), ""]
        for outcome in self.having("passed") + self.having("unchecked"):
            lines.append(_wrapped(outcome.evidence, f"{outcome.status:<11}{outcome.id:<21}"))
        for finding in self.having("finding"):
            lines += ["", f"FINDING    {finding.id}"]
            lines += [_wrapped(sentence, "  ") for sentence in finding.evidence.splitlines()]
            for place in _places(finding):
                file, _, number = place.rpartition(":")
                lines.append(f"  {place}:  {linecache.getline(file, int(number)).strip()}")
            lines += [_wrapped(finding.fix, "  Fix: "), f"  Read: {CHAPTERS[finding.id]}"]
        return "\n".join([*lines, "", self.last_words()])

    def last_words(self) -> str:
        unchecked = ", ".join(outcome.id for outcome in self.having("unchecked"))
        rest = f" Not checked: {unchecked}." if unchecked else ""
        if findings := ", ".join(outcome.id for outcome in self.having("finding")):
            also = f"Also, {self.trouble}\n\n" if self.trouble else ""
            return also + _wrapped(f"Found: {findings}.{rest}")
        if self.trouble:
            return f"Nothing was proved: {self.trouble}"
        return _wrapped(f"No finding.{rest}" if unchecked else "No finding. Every check passed.")


def _places(finding: Outcome) -> list[str]:
    return [short(place) for place in dict.fromkeys(finding.places) if place]


def _wrapped(text: str, label: str = "") -> str:
    indent = " " * len(label)
    return textwrap.fill(
        text,
        100,
        initial_indent=label,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def judge(trace: Trace) -> Verdict:
    judged = [group.judge(trace), collectives.judge(trace), weights.judge(trace)]
    outcomes = {
        outcome.id: outcome for outcome in [*judged, *samples.judge(trace), files.judge(trace)]
    }
    for cause, consequences in HIDES.items():
        if outcomes[cause].status == "finding":
            outcomes |= {
                id: Outcome(id, "unchecked", f"Mend {cause} first.") for id in consequences
            }
    if samples.twins(trace) and outcomes[weights.ID].status == "passed":
        reason = f"Equal batches give equal weights in any case. Mend {samples.SAME} first."
        outcomes[weights.ID] = Outcome(weights.ID, "unchecked", reason)

    voids = [outcome.evidence for outcome in outcomes.values() if outcome.voids_the_run]
    trouble = trace.trouble or (voids[0][0].lower() + voids[0][1:] if voids else "")
    return Verdict(list(outcomes.values()), _what_was_watched(trace), trouble)


def _what_was_watched(trace: Trace) -> list[str]:
    loops = [loop for record in trace.ranks.values() for loop in samples.loops(record).values()]
    epochs = f" in {max(map(len, loops))} epoch(s)" if loops else ""
    end = "to the script's end" if trace.finished else "but not to the script's end"
    sentences = [f"Watched {len(trace.ranks)} ranks for {trace.steps} steps{epochs}, {end}."]
    if cuts := sorted({short(cut["place"]) for cut in trace.everyone["cut"]}):
        sentences.append(f"Shortened the loop at {' and at '.join(cuts)}.")
    skipped = {event["place"]: event["command"] for event in trace.everyone["skipped"]}
    for place, command in skipped.items():
        sentences.append(f"Did not run `{command}` at {short(place)}: it could change your files.")
    return sentences
