"""What `--data` can name for images, behind one interface."""

import json
import os
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import BadInput
from common.runtime import cache
from common.runtime.console import say
from common.workloads.images import pictures, shapes
from common.workloads.images.folder import in_threads, index_folder
from common.workloads.splitting import SPLITS


class ImageSource:
    """Labelled images: files below `folder`, or, without one, arrays beside the index."""

    def __init__(self, name: str, index: Path, folder: Path | None = None) -> None:
        self.name, self._index, self.folder = name, index, folder
        about = json.loads((index / "about.json").read_text())
        self.classes: list[str] = about["classes"]
        self.fingerprint: str = about["fingerprint"]
        if about.get("ignored"):
            say(f"{name}: ignored {about['ignored']} hidden, unused or non-image files and folders")
        self._arrays = {
            path.stem: np.load(path, mmap_mode="r") for path in cache.staged(index).glob("*.npy")
        }

    def labels(self, split: str) -> np.ndarray:
        return self._arrays[f"{split}-labels"]

    @cached_property
    def files(self) -> Path | None:
        """The folder that a streaming loader reads from."""
        return self.folder and cache.staged(self.folder)

    def path(self, split: str, index: int, below: Path) -> Path:
        return below / os.fsdecode(self._arrays[f"{split}-names"][index])

    def stored(self, split: str, index: int) -> np.ndarray:
        return self._arrays[f"{split}-pixels"][index]

    def square(
        self, split: str, index: int, size: int, below: Path | None, *, mirror: bool = False
    ) -> np.ndarray:
        if below is None:
            return pictures.fit(Image.fromarray(self.stored(split, index)), size, mirror)
        return pictures.fit(pictures.decode(self.path(split, index, below), size), size, mirror)

    def squares(self, size: int) -> dict[str, np.ndarray]:
        """All images of each split, decoded once and kept."""
        if self.folder is None and self.stored("train", 0).shape[0] == size:
            return {split: self._arrays[f"{split}-pixels"] for split in SPLITS}

        def decode_all(target: Path, split: str) -> None:
            count = len(self.labels(split))
            with (target / f"{split}.rgb").open("wb") as file:
                for square in in_threads(
                    lambda index: self.square(split, index, size, self.folder), range(count)
                ):
                    file.write(square.tobytes())

        def make(target: Path) -> None:
            for split in SPLITS:
                decode_all(target, split)

        kept = cache.staged(cache.prepared(f"cache/squares-1-{self.fingerprint}-{size}", make))
        return {
            split: np.memmap(kept / f"{split}.rgb", np.uint8, "r").reshape(-1, size, size, 3)
            for split in SPLITS
        }


def open_images(name: str) -> ImageSource:
    if name == "shapes":
        return ImageSource(name, cache.prepared("shapes", _make_shapes))
    if name in ("cifar10", "cifar100"):
        return ImageSource(name, cache.prepared(name, lambda target: _make_cifar(name, target)))
    if name == "pseudo":
        made = [home / name for home in cache.homes() if (home / name).is_dir()]
        if not made:
            raise BadInput(f"{cache.root()} has no pseudo images yet. Run: ladder data pseudo")
        return ImageSource(name, index_folder(made[-1]), made[-1])  # the user's own first
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise BadInput(
            f"--data {name} is not a folder, nor shapes, cifar10, cifar100 or pseudo. "
            "For text, add --workload llm."
        )
    return ImageSource(str(folder), index_folder(folder), folder)


def _make_shapes(target: Path) -> None:
    # Named, not hashed: another Pillow may round an edge differently, and it is still `shapes`.
    _store(target, shapes.CLASSES, {split: shapes.generate(split) for split in SPLITS}, "shapes-1")


def _make_cifar(name: str, target: Path) -> None:
    from torchvision import datasets

    kind = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    archive, unpacked = target.parent / kind.filename, target.parent / kind.base_folder
    if not unpacked.exists() and not datasets.utils.check_integrity(archive, kind.tgz_md5):
        cache.refuse_download_in_job(name, name)
    try:
        train, val = (kind(target.parent, train=part, download=True) for part in (True, False))
    except (OSError, RuntimeError) as error:
        raise BadInput(
            f"cannot get {name}: {error}. Run `ladder data {name}` where there is a network, or "
            f"put {kind.url} in {target.parent}."
        ) from None
    arrays = {s: (part.data, np.array(part.targets)) for s, part in zip(SPLITS, (train, val))}
    _store(target, train.classes, arrays, name)  # torchvision has checked the files' checksums


def _store(
    target: Path,
    classes: list[str],
    arrays: dict[str, tuple[np.ndarray, np.ndarray]],
    fingerprint: str,
) -> None:
    for split, (pixels, labels) in arrays.items():
        np.save(target / f"{split}-pixels.npy", np.ascontiguousarray(pixels))
        np.save(target / f"{split}-labels.npy", labels)
    (target / "about.json").write_text(json.dumps({"classes": classes, "fingerprint": fingerprint}))
