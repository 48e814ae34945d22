"""The scripts that stand beside the chapters' main ones."""

import re
import sys

import numpy as np
import pytest

from helpers import ROOT, Job, distance, shell, train


def figures(name, output):
    return [float(value) for value in re.findall(rf"{name} ([\d.]+)", output)]


def test_chapter_01_learns(pictures):
    output = Job(1, "--data", pictures, "--epochs", 4, "--batch-size", 16).wait().output
    assert len(figures("loss", output)) == 4 and figures("accuracy", output)[-1] > 90


def test_by_hand_counts_the_bytes_that_theory_gives():
    job = Job(ROOT / "03_data_parallel/by_hand.py", "--devices", 1, 2, 8).wait()
    assert job.codes == [0], job.output
    weights = 8 * (257 * 1024 + 1025 * 10) / 1e6
    rows = [list(map(float, line.split())) for line in job.output.splitlines()[2:]]
    assert [row[0] for row in rows] == [1, 2, 8]
    for n, hub, ring, _ in rows:
        batch = 8 * 64 * 257 / 1e6
        assert hub == pytest.approx(2 * (n - 1) * weights + batch * (n - 1) / n, abs=0.01)
        assert ring == pytest.approx(4 * (n - 1) / n * weights, abs=0.01)


def test_each_trap_shows_the_wrong_number_beside_the_right_one():
    rows = shell(sys.executable, ROOT / "04_ddp/traps.py").splitlines()[-6:]
    found = [float(word) for row in rows for word in row[28:].split()[:2]]
    # The losses are 9, 1, 2, 1, 2. Rank 0 has 9, 2, 2; padding repeats the 9.
    expected = [1, 5, 50, 100, 24 / 6, 3, (13 / 3 + 1) / 2, 3, 1 / 65536, 1, 13 / 3, 3]
    assert found == pytest.approx(expected, rel=0.01)


def test_the_forecast_beats_repeating_the_last_value_in_every_chapter(tmp_path):
    series = np.sin(np.arange(1500) / 2) + np.random.default_rng(1).normal(0, 0.05, 1500)
    np.savetxt(tmp_path / "series.txt", series)
    job = ["--workload", ROOT / "examples/forecast.py", "--data", tmp_path / "series.txt"]
    job += ["--precision", "fp64", "--micro-batch-size", 32]
    one = train(2, tmp_path / "02", *job)
    assert one.summary["val_loss"] < np.diff(series).var() / series.var() / 5
    for chapter in 4, 5:
        assert distance(one, train(chapter, tmp_path / str(chapter), *job, ranks=2)) < 1e-9
    np.savetxt(tmp_path / "series.txt", series[::-1])
    assert "different run" in train(2, one.out, *job, code=2).output
