"""`make gpu-check`, rehearsed on the CPU. None of this is a GPU run."""

import sys

import pytest

from benchmarks.gpu_check.__main__ import STAGES

from helpers import ROOT, Job, shell

CHECK = ROOT / "benchmarks" / "gpu_check" / "__main__.py"
PLANTED = """
from benchmarks.gpu_check import stages
def nccl(bench):
    with bench.part("first"):
        bench.python("-c", "raise SystemExit('error: planted')")
    bench.say("the second part ran")
stages.nccl = nccl
stages.dali = lambda bench: bench.need("absent.module")
stages.attention = lambda bench: 1 / 0
stages.tour = lambda bench: None
"""


def test_it_goes_on_after_a_failure_and_names_what_it_lacks(tmp_path):
    words = ["nccl", "dali", "attention", "tour", "--rehearse", "--out", tmp_path / "report"]
    assert Job(CHECK, *words, before=PLANTED).wait().codes == [1]
    report = (tmp_path / "report").read_text()
    assert "REHEARSAL" in report and "error: planted" in report and "second part ran" in report
    assert [line.partition(" s  ")[2] for line in report.splitlines()[-5:-1]] == [
        "FAILED: first",
        "skipped: absent.module is not installed",
        "FAILED: division by zero",
        "passed",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_runs_to_its_end(stage, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", stage, "--rehearse"]
    assert " s  passed" in shell(*command, "--out", tmp_path / "report", cwd=ROOT, timeout=1800)
