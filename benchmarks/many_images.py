"""Ten times as many images: how preparation's time and a streaming run's memory grow."""

import os
import sys
import time
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import run, train

COUNTS = (50_000, 500_000)
LADDER = [sys.executable, "-m", "ladder"]
# This runs a command, and prints the peak memory of that command alone.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(name: str, data: Path) -> None:
    flags = ["--data", str(data), "--loader", "torch", "--workers", "0", "--augment", "crop"]
    began = time.perf_counter()
    preparing = int(run([sys.executable, "-c", PEAK, *LADDER, "data", *flags]).split()[-1]) / 1024
    seconds = time.perf_counter() - began
    training = train("02_single_gpu", *flags, "--steps", 100, "--stop-after", 30)["peak_memory_mb"]
    prepared = f"prepared in {seconds:4.0f} s, {preparing:5.0f} MB"
    print(f"  {name:20}{prepared}; trains in {training:5.0f} MB", flush=True)


def repeat(originals: list[Path], count: int, folder: Path) -> None:
    """Hard links make many files quickly. Each is still listed, read and decoded by itself."""
    for number, original in zip(range(count), cycle(originals)):
        path = folder / original.parent.name / f"{number:08d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(original)


def main(folder: Path) -> None:
    print("\nMany JPEG images of 32 x 32; one run each; target: under 10% more memory", flush=True)
    with patch.dict(os.environ, LADDER_DATA=str(folder / "prepared")):
        run([*LADDER, "data", "pseudo", "--num-images=1000", "--image-size=32"])
        originals = sorted(folder.glob("prepared/pseudo/*/*/*.jpg"))
        for count in COUNTS:
            repeat(originals, count, folder / f"files-{count}")
            measure(f"{count:,} files", folder / f"files-{count}")
        for count in COUNTS:
            shards = folder / f"shards-{count}"
            run(
                [
                    *LADDER,
                    "pack",
                    str(folder / f"files-{count}"),
                    "--out",
                    str(shards),
                    "--shard-mb=100",
                ]
            )
            measure(f"{count:,} in shards", shards)
