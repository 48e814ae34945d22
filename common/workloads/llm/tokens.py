"""Text, tokenized and packed once, and kept until the source or the tokenizer changes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from common.errors import BadInput, Problems
from common.runtime import cache
from common.runtime.files import digest, sha256
from common.runtime.listing import visible_files
from common.workloads.llm.packing import Rows, RowWriter
from common.workloads.llm.records import Record
from common.workloads.llm.sources import TextSource
from common.workloads.splitting import SPLITS

NOTES = {
    "empty": "skipped {} empty record(s)",
    "dropped": "dropped {} record(s) whose prompt is longer than --seq-len",
    "cut": "cut {} answer(s) short at --seq-len",
}


class Tokens:
    def __init__(self, name: str, folder: Path, seq_len: int, ignored: int) -> None:
        about = json.loads((folder / "about.json").read_text())
        self.name, self.ignored = name, ignored
        self.fingerprint: str = about["fingerprint"]
        self.counts = Counter[str](about["counts"])
        self.rows = {split: Rows(folder / split, seq_len) for split in SPLITS}

    def facts(self) -> dict[str, int]:
        return {
            "train_samples": self.counts["train"],
            "val_samples": self.counts["val"],
            "dropped_samples": self.counts["dropped"],
            "cut_samples": self.counts["cut"],
        }

    def describe(self) -> str:
        parts = [
            f"{self.name}: {self.counts['train']} records to train on, in "
            f"{len(self.rows['train'])} rows; {self.counts['val']} held out"
        ]
        parts += [note.format(self.counts[key]) for key, note in NOTES.items() if self.counts[key]]
        if self.ignored:
            parts.append(f"ignored {self.ignored} hidden, binary or unused file(s)")
        return "; ".join(parts)


def open_tokens(name: str, tokenizer: Any, seq_len: int) -> Tokens:
    if tokenizer.eos_token_id is None:
        raise BadInput("the model's tokenizer has no EOS token: set one in tokenizer_config.json")
    source = TextSource(name)
    rules = (tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id, seq_len)
    key = digest([*rules, *cache.stamp(source.path, source.train + source.val)])
    folder = cache.prepared(
        f"cache/tokens-1-{key}", lambda target: _pack(source, tokenizer, seq_len, target)
    )
    return Tokens(source.name, cache.staged(folder), seq_len, len(source.ignored))


def _pack(source: TextSource, tokenizer: Any, seq_len: int, target: Path) -> None:
    problems, counts = Problems(), Counter[str]()
    writers = {split: RowWriter(target / split, seq_len) for split in SPLITS}
    for chunk in _chunks(source.records(problems)):
        if problems.count:
            continue  # only look for the other problems
        encoded = encode([record for _, record in chunk], tokenizer)
        for (split, record), (tokens, prompt_length) in zip(chunk, encoded):
            if not record.text.strip() or len(tokens) < 2:
                counts["empty"] += 1
            elif prompt_length > seq_len:
                counts["dropped"] += 1
            else:
                if record.prompt and len(tokens) > seq_len + 1:
                    counts["cut"] += 1  # split off, the rest of an answer would have no question
                    tokens = tokens[: seq_len + 1]
                counts[split] += 1
                writers[split].add(tokens, prompt_length)
    for writer in writers.values():
        writer.close()

    problems.refuse_if_any(source.name)
    if not counts["train"] or not counts["val"]:
        advice = (
            f"{counts['dropped']} prompt(s) are longer than --seq-len {seq_len}: raise it"
            if counts["dropped"]
            else "Give ten records or more, or a folder with train.* and val.*"
        )
        raise BadInput(
            f"{source.name} leaves {counts['train']} record(s) to train on and {counts['val']} to "
            f"hold out. {advice}."
        )
    fingerprint = digest(sha256(path) for path in visible_files(target))
    (target / "about.json").write_text(json.dumps({"fingerprint": fingerprint, "counts": counts}))


def encode(records: list[Record], tokenizer: Any) -> Iterator[tuple[list[int], int]]:
    """Each record's tokens, ending in EOS, and how many of them are its prompt.

    Prompt and answer are encoded as one text. Apart, they would be cut into other tokens.
    """
    options = {"return_attention_mask": False, "verbose": False}
    wholes = tokenizer([record.prompt + record.text for record in records], **options).input_ids
    prompts = tokenizer([record.prompt for record in records], **options).input_ids
    for record, tokens, prompt in zip(records, wholes, prompts):
        if tokens[-1:] != [tokenizer.eos_token_id]:
            tokens.append(tokenizer.eos_token_id)
        shared = next((n for n, (a, b) in enumerate(zip(prompt, tokens)) if a != b), len(prompt))
        yield tokens, min(shared, len(tokens) - 1) if record.prompt else 0


def _chunks(records: Iterable[tuple[str, Record]]) -> Iterator[list[tuple[str, Record]]]:
    """About half a megabyte at a time, which the tokenizer spreads over the cores."""
    chunk, size = [], 0
    for split, record in records:
        chunk.append((split, record))
        size += len(record.prompt) + len(record.text) + 100
        if size > 1 << 19:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
