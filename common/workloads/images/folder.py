"""A folder of class folders: listed, checked file by file, and indexed once."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import UnidentifiedImageError

from common.errors import BadInput, Problems
from common.runtime import cache
from common.runtime.files import digest
from common.runtime.launcher import Launch, cores_per_rank
from common.runtime.listing import is_clutter, visible_files
from common.workloads.images import pictures
from common.workloads.splitting import VAL_NAMES, hold_out

A = TypeVar("A")
B = TypeVar("B")


def index_folder(folder: Path) -> Path:
    """A prepared folder with about.json, and the names and labels of each split."""
    key = digest(cache.stamp(folder, visible_files(folder)))
    return cache.prepared(f"cache/images-1-{key}", lambda target: _index(folder, target))


def in_threads(work: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map` on all our cores, in order, with few items in flight. Pillow lets go of the GIL."""
    rest, threads = iter(items), min(16, cores_per_rank(os.environ, Launch()))
    with ThreadPoolExecutor(threads) as pool:
        while chunks := [chunk for _ in range(threads) if (chunk := list(islice(rest, 128)))]:
            for results in pool.map(lambda chunk: [work(item) for item in chunk], chunks):
                yield from results


def _index(folder: Path, target: Path) -> None:
    ignored: list[Path] = []
    problems = Problems()
    splits = _list_images(folder, ignored, problems)
    classes = sorted({label for label, _ in splits["train"]})
    for label in sorted({label for label, _ in splits["val"]} - set(classes)):
        problems.add(f"class {label!r}", "is held out, but has no image to train on")
    numbers = {label: number for number, label in enumerate(classes)}

    content = hashlib.sha256()
    for split, images in splits.items():
        checked = in_threads(lambda image: _check(folder / image[1]), images)
        for (label, name), result in zip(images, checked):
            if isinstance(result, str):
                problems.add(folder / name, result)
            else:
                content.update(ascii((split, label)).encode() + result)
    problems.refuse_if_any(folder)
    if len(classes) < 2 or not splits["val"]:
        raise BadInput(
            f"{folder} has {len(classes)} class(es), {len(splits['train'])} training and "
            f"{len(splits['val'])} held-out images. Lay out two classes or more as "
            "train/CLASS/*.jpg beside val/CLASS/*.jpg, or at least ten images as CLASS/*.jpg."
        )

    for split, images in splits.items():
        np.save(target / f"{split}-names.npy", np.array([os.fsencode(name) for _, name in images]))
        np.save(target / f"{split}-labels.npy", np.array([numbers[label] for label, _ in images]))
    about = {"classes": classes, "fingerprint": content.hexdigest()[:16], "ignored": len(ignored)}
    (target / "about.json").write_text(json.dumps(about))


def _list_images(
    folder: Path, ignored: list[Path], problems: Problems
) -> dict[str, list[tuple[str, str]]]:
    """(class, path within the folder) for each image of each split."""
    below = {path.name.lower(): path.name for path in sorted(folder.iterdir()) if path.is_dir()}
    train = below.get("train")
    val = next((below[name] for name in VAL_NAMES if name in below), None)
    if train and not val and len([name for name in below if not is_clutter(name)]) > 1:
        inside = visible_files(folder / train)
        if all(path.parent.name == train for path in inside):
            train = None  # a class of trains, beside cars and boats

    found: dict[str | None, list[tuple[str, str]]] = {top: [] for top in (train, train and val)}
    for path in visible_files(folder, ignored):
        parts = path.parts[len(folder.parts) :]
        top, inner = (parts[0], parts[1:]) if train else (None, parts)
        if path.is_symlink() and not path.exists():  # perhaps to a whole class or split
            problems.add(path, f"is a link to {path.readlink()}, which is absent or not mounted")
        elif top not in found or path.suffix.lower() not in pictures.SUFFIXES or len(parts) == 1:
            ignored.append(path)
        elif len(inner) == 1:
            problems.add(path, "is in no class folder")
        else:
            found[top].append((inner[0], "/".join(parts)))

    if train and val:
        return {"train": found[train], "val": found[val]}
    drawn = list(hold_out(found[train]))
    trained_on = {label for split, (label, _) in drawn if split == "train"}
    splits: dict[str, list[tuple[str, str]]] = {"train": [], "val": []}
    for split, image in drawn:  # a class's only image is not held out
        splits[split if image[0] in trained_on else "train"].append(image)
    return splits


def _check(path: Path) -> bytes | str:
    """The file's digest, or what is wrong with it."""
    try:
        data = path.read_bytes()
        pictures.decode(io.BytesIO(data), at_least=8)
    except UnidentifiedImageError:
        return "is not an image" if data else "is empty"
    except Exception as error:  # decoders fail in many ways
        return str(error)
    return hashlib.sha256(data).digest()
