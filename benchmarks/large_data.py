"""Ten times the usual data: how preparation's time and a streaming run's memory grow."""

import os
import shutil
import sys
import time
from itertools import cycle
from pathlib import Path

from benchmarks.harness import run, train
from common.workloads.llm.sources import TextSource

LADDER = [sys.executable, "-m", "ladder"]
# Runs a command, and prints the peak memory of that alone.
PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
PEAK += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"


def measure(name: str, *flags: str) -> None:
    began = time.perf_counter()
    peak = int(run([sys.executable, "-c", PEAK, *LADDER, "data", *flags]).split()[-1]) / 1024
    seconds = time.perf_counter() - began
    training = train("02_single_gpu", *flags, "--steps", 100, "--stop-after", 30)["peak_memory_mb"]
    print(
        f"  {name:16}prepared in {seconds:5.0f} s, {peak:5.0f} MB; trains in {training:5.0f} MB",
        flush=True,
    )


def main(folder: Path) -> None:
    lines = TextSource("stdlib").train[0].read_text().splitlines(keepends=True)
    usual = os.environ.get("LADDER_DATA", "")
    os.environ["LADDER_DATA"] = str(folder / "prepared")
    print("\nLarge data; one run each")
    for images in 50_000, 500_000:
        data = str(folder / "images")
        run([*LADDER, "data", "pseudo", f"--num-images={images}", "--image-size=32", "--out", data])
        measure(f"{images:,} images", "--data", data, "--loader", "torch", "--workers", "0")
        shutil.rmtree(data)
    for size in 10**8, 10**9:
        path = folder / "text.jsonl"
        with path.open("w") as file:
            written = 0
            for line in cycle(lines):
                written += file.write(line)
                if written >= size:
                    break
        measure(f"{size / 1e9:g} GB of text", "--data", str(path), "--workload", "llm")
    os.environ["LADDER_DATA"] = usual
