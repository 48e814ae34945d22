"""Reading a --config file: one flat YAML mapping of names to values."""

import difflib
from pathlib import Path

import yaml

from common.errors import BadInput
from common.runtime.text_file import read_text

MAX_CONFIG = 64 << 10  # characters


def suggest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known)}"


def read_config(path: Path, known: list[str]) -> dict[str, str]:
    """Values as text, as flags are: YAML's own typing takes 1e-3 for a word and 010 for eight."""
    values: dict[str, str | None] = {}
    scalars = _scalars(path)
    for key, value in zip(scalars[::2], scalars[1::2]):
        name = key.value.strip().lower().replace("-", "_")
        if name not in known:
            raise BadInput(
                f"{_at(path, key)}: unknown setting {key.value!r}. {suggest(name, known)}"
            )
        if name in values:
            raise BadInput(f"{_at(path, key)}: {name} is set twice. Keep one.")
        unset = not value.style and value.value.lower() in ("", "~", "null")
        values[name] = None if unset else value.value
    return {name: value for name, value in values.items() if value is not None}


def _scalars(path: Path) -> list[yaml.ScalarEvent]:
    """Keys and values in turn. Parser events build no objects, so no tag or alias can do harm."""
    scalars: list[yaml.ScalarEvent] = []
    depth = 0
    try:
        for event in yaml.parse(read_text(path, MAX_CONFIG), yaml.SafeLoader):
            if not isinstance(event, yaml.NodeEvent):
                depth -= isinstance(event, yaml.MappingEndEvent)
            elif depth == 0 and isinstance(event, yaml.MappingStartEvent):
                depth = 1
            elif depth == 1 and isinstance(event, yaml.ScalarEvent) and not event.tag:
                scalars.append(event)
            elif depth or getattr(event, "value", None) != "":
                raise BadInput(
                    f"{_at(path, event)}: expected `name: value`, one setting a line, "
                    "with no nesting, lists, aliases or tags"
                )
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return scalars


def _at(path: Path, event: yaml.Event) -> str:
    return f"{path}, line {event.start_mark.line + 1}" if event.start_mark else str(path)
