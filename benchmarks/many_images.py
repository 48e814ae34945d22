"""Ten times as many images: how preparation's time and a streaming run's memory grow."""

import os
import shutil
import sys
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import run, train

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


def main(folder: Path) -> None:
    print("\nMany JPEG images of 32 x 32; one run each; target: under 10% more memory")
    files, shards = folder / "files", folder / "shards"
    with patch.dict(os.environ, LADDER_DATA=str(folder / "prepared")):
        for images in 50_000, 500_000:
            sizes = [f"--num-images={images}", "--image-size=32"]
            run([*LADDER, "data", "pseudo", *sizes, "--out", str(files)])
            measure(f"{images:,} files", files)
            run([*LADDER, "pack", str(files), "--out", str(shards)])
            shutil.rmtree(files)
            measure(f"{images:,} in shards", shards)
            shutil.rmtree(shards)
