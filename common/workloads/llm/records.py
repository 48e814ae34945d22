"""Reading text records from .jsonl, .json, .csv, .parquet and .txt files."""

import csv
import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import BadInput, Problems, require
from common.runtime.text_file import MAX_RECORD, NOT_TEXT, read_lines, read_text

MAX_JSON = 256 << 20  # characters: an array is parsed whole, where the other formats stream
KEYS = "`text`; `prompt` + `completion`; or `instruction` + `output`, with an optional `input`"

Rows = Iterator[tuple[str, Any]]  # where in the file, and what stands there or what went wrong


class Record(NamedTuple):
    prompt: str  # the model reads this, but is not trained to write it
    text: str


def read_records(path: Path, problems: Problems) -> Iterator[Record]:
    try:
        for where, row in READERS[path.suffix.lower()](path):
            try:
                yield _as_record(row)
            except ValueError as error:
                problems.add(f"{path}, {where}", error)
    except BadInput as error:
        problems.add("unreadable", error)


def instruction_prompt(instruction: str, given: str = "") -> str:
    middle = f"### Input:\n{given}\n\n" if given else ""
    return f"### Instruction:\n{instruction}\n\n{middle}### Response:\n"


def _as_record(row: Any) -> Record:
    if isinstance(row, ValueError):
        raise row
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with the keys {KEYS}")
    named = {key.strip().lower(): value for key, value in row.items()}
    if len(named) < len(row):
        raise ValueError(f"two of the keys {list(row)} differ only in case or spaces")

    def field(name: str) -> str:
        value = named[name]
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError(f"`{name}` must be text, not {json.dumps(value, default=str)[:40]}")
        if NOT_TEXT.search(str(value).replace("\0", "")):
            raise ValueError(f"`{name}` holds half of a Unicode surrogate pair")
        return str(value)

    if "instruction" in named and "output" in named:
        given = "" if named.get("input") is None else field("input")
        record = Record(instruction_prompt(field("instruction"), given), field("output"))
    elif "prompt" in named and "completion" in named:
        record = Record(field("prompt"), field("completion"))
    elif "text" in named:
        record = Record("", field("text"))
    else:
        raise ValueError(f"found the keys {list(row)}; accepted are {KEYS}")
    if len(record.prompt) + len(record.text) > MAX_RECORD:
        raise ValueError(f"over the limit of {MAX_RECORD} characters")
    return record


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        return ValueError(f"not valid JSON: {error.msg} ({line}column {error.colno})")
    except (RecursionError, ValueError):
        return ValueError("JSON that is nested too deeply, or has too long a number")


def _jsonl(path: Path) -> Rows:
    for number, line in enumerate(read_lines(path), start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
            yield f"line {number}", _parse_json(line)


def _json(path: Path) -> Rows:
    first = next((line for line in read_lines(path, MAX_JSON) if line.strip()), "")
    if first.lstrip().startswith("{") and isinstance(_parse_json(first), dict):
        yield from _jsonl(path)  # often saved under this suffix
        return
    rows = _parse_json(read_text(path, MAX_JSON))
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], start=1):
        yield f"record {number}", row


def _csv(path: Path) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    lines, skipped = read_lines(path), 0
    for first in lines:
        if first.strip(" ,;\t\n") and not first.lower().startswith("sep="):  # Excel's hint
            break
        skipped += 1
    else:
        return
    delimiter = max(",;\t|", key=first.count)
    typed = f"{delimiter} " in first  # as by hand. Otherwise a space that begins a text is meant.
    table = csv.reader(
        chain([first], lines), delimiter=delimiter, skipinitialspace=typed, strict=True
    )
    try:
        header = next(table)
        names = [name for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise csv.Error(f"the header {header} names a column twice")
        try:
            _as_record(dict.fromkeys(names, ""))
        except ValueError as error:
            raise csv.Error(f"the first line must name the columns: {error}") from None
        for cells in table:
            if not any(cell.strip() for cell in cells):
                continue
            row: Any = {name: cell for name, cell in zip(header, cells) if name.strip()}
            if any(name.strip() for name in header[len(cells) :]) or any(cells[len(header) :]):
                row = ValueError(
                    f"{len(cells)} cells under {len(header)} columns. Quote text that holds "
                    f"{delimiter!r} or a line break"
                )
            yield f"line {skipped + table.line_num}", row
    except csv.Error as error:
        yield f"line {skipped + table.line_num}", ValueError(f"not valid CSV: {error}")


def _parquet(path: Path) -> Rows:
    require("pyarrow", f"reading {path.name}")
    from pyarrow import ArrowException, parquet

    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, start=1):
            yield f"row {number}", row
    except (ArrowException, OSError) as error:
        raise BadInput(f"{path}: {error}") from None


def _txt(path: Path) -> Rows:
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            yield f"line {number}", {"text": line.removesuffix("\n")}


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _jsonl,
    ".json": _json,
    ".csv": _csv,
    ".parquet": _parquet,
    ".txt": _txt,
}
