"""`stdlib`: the functions of Python's own library, one to a record. It needs no download."""

import ast
import json
import sysconfig
import textwrap
import tokenize
from collections.abc import Iterator
from pathlib import Path

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3"}


def write_stdlib(target: Path) -> None:
    """One function in a hundred is held out: enough to judge by, and quick on a CPU."""
    with (target / "train.jsonl").open("w") as train, (target / "val.jsonl").open("w") as val:
        for number, text in enumerate(dict.fromkeys(_functions()), start=1):
            print(json.dumps({"text": text}), file=train if number % 100 else val)


def _functions() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in sorted(library.iterdir()) if path.name not in LEFT_OUT]
    for path in (path for top in tops for path in [top, *sorted(top.rglob("*.py"))]):
        if path.suffix != ".py" or LEFT_OUT & set(path.relative_to(library).parts):
            continue
        with tokenize.open(path) as file:
            lines = file.readlines()
        for node in ast.parse("".join(lines)).body:
            for inner in node.body if isinstance(node, ast.ClassDef) else [node]:
                if isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield textwrap.dedent("".join(lines[inner.lineno - 1 : inner.end_lineno]))
