"""The image job for Horovod and TensorFlow, which cannot import `common`: its flags and its data.

It reads the JPEG folders that `ladder data pseudo` writes, train/CLASS/ beside val/CLASS/.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from appendix.record import Record, default_folder, refuse

Samples = list[tuple[str, int]]  # paths, with their labels
WIDTHS = (32, 64, 128)  # the channels of the ResNet's three stages
GROUPS = 8  # for GroupNorm
MAX_GRAD_NORM = 5.0


def flags(description: str | None, engine: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    pseudo = Path(os.environ.get("LADDER_DATA") or "data", "pseudo")
    parser.add_argument("--data", type=Path, default=pseudo, help="default: %(default)s")
    parser.add_argument("--out", default=default_folder(engine), help="a new folder")
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--image-size", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--log-every", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=0.1, help="default: %(default)s")
    parser.add_argument("--precision", choices=("fp32", "fp64"), default="fp32")
    return parser


def wants_gpu(found: bool) -> bool:
    if os.environ.get("LADDER_DEVICE") == "cpu":
        return False
    expected = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("LADDER_DEVICE") == "cuda"
    if expected and not found:
        refuse("this engine's build can use no GPU. To train on the CPU, set LADDER_DEVICE=cpu.")
    return found


class FolderJob:
    def __init__(self, args: argparse.Namespace, rank: int, replicas: int, gpu: bool) -> None:
        self.args, self.replicas = args, replicas
        counts = args.steps, args.batch_size, args.log_every
        if min(counts) < 1 or args.image_size < 8 or args.seed < 0:
            refuse(
                "--steps, --batch-size and --log-every start at 1, --image-size at 8, --seed at 0"
            )
        if not args.lr > 0:
            refuse("--lr must be above zero")
        self.classes = sorted({path.parent.name for path in self._files("train")})
        if extra := {path.parent.name for path in self._files("val")} - set(self.classes):
            refuse(f"{args.data}/val has classes that train lacks: {', '.join(sorted(extra))}")
        self.train = self._samples("train")
        self.val = self._samples("val")
        if not self.train or not self.val:
            refuse(
                f"{args.data} must hold train/CLASS/*.jpg and val/CLASS/*.jpg: ladder data pseudo"
            )
        if args.batch_size % replicas or args.batch_size > len(self.train):
            refuse(f"--batch-size must be a multiple of {replicas}, and at most {len(self.train)}")
        facts = {"device": "cuda" if gpu else "cpu", "precision": args.precision}
        self.record = Record(args.out, rank, None, world_size=replicas, **facts)
        self.record.begin(0, args.batch_size)

    def _files(self, split: str) -> list[Path]:
        found = sorted((self.args.data / split).glob("[!.]*/[!.]*"))
        return [path for path in found if path.suffix.lower() in (".jpg", ".jpeg", ".png")]

    def _samples(self, split: str) -> Samples:
        return [(str(path), self.classes.index(path.parent.name)) for path in self._files(split)]

    def batches(self, replica: int) -> Iterator[Samples]:
        """One replica's share of each step. The steps do not depend on the number of replicas."""
        size = self.args.batch_size
        for step in range(self.args.steps):
            epoch, place = divmod(step, len(self.train) // size)
            if place == 0:
                order = np.random.default_rng([self.args.seed, epoch]).permutation(len(self.train))
            chosen = order[place * size : (place + 1) * size]
            yield [self.train[index] for index in chosen[replica :: self.replicas]]

    def held_out(self, replica: int, replicas: int) -> Iterator[Samples]:
        mine = self.val[replica::replicas]
        size = self.args.batch_size // self.replicas
        return (mine[start : start + size] for start in range(0, len(mine), size))

    def learning_rate(self, step: int) -> float:
        """It rises over the first fifth of the run, and then falls. Steps count from 1."""
        total = self.args.steps
        return self.args.lr * min(5 * step, 1.25 * (total + 1 - step)) / (total + 1)

    def logs(self, step: int) -> bool:
        return step % self.args.log_every == 0 or step == self.args.steps

    def finish(self, loss: float, correct: float) -> None:
        """Record the sums over all held-out images."""
        steps, count = self.args.steps, len(self.val)
        self.record.log(steps, val_loss=loss / count, val_accuracy=correct / count)
        self.record.close(steps, steps)

    def read(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """N x size x size x 3 numbers from -2 to 2, and N labels."""
        from PIL import Image, ImageOps

        size = (self.args.image_size, self.args.image_size)
        pixels = np.stack([ImageOps.fit(Image.open(p).convert("RGB"), size) for p, _ in samples])
        numbers = pixels.astype(self.args.precision.replace("fp", "float")) / 64 - 2
        return numbers, np.array([label for _, label in samples])
