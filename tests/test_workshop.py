"""The workshop page's own profile and check, on the practice cluster."""

import re
import sys

import pytest

from helpers import ROOT, ladder
from practice import write_site

PAGE = (ROOT / "docs/workshop.md").read_text()


def block_with(words):
    (found,) = [text for text in re.findall(r"```sh\n(.*?)```", PAGE, re.S) if words in text]
    return found


def test_the_plans_jobs_are_as_small_as_the_page_says():
    names = set(re.findall(r"0\d_\w+/\w+\.sbatch", PAGE))
    assert names
    for name in names:
        header = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", (ROOT / name).read_text(), re.M))
        assert int(header["nodes"]) * int(header["gpus-per-node"]) <= 4, name
        assert header["time"] <= "00:20:00", name


@pytest.mark.slurm
def test_the_check_runs_in_the_reservation_and_notices_absent_data(strict, tmp_path):
    cluster = strict("no-mem")
    cluster.run("scontrol", "create", "PartitionName=gpu", "Nodes=ALL")
    reserve = "scontrol create reservation ReservationName=workshop Users=$(id -un) Nodes=node2"
    cluster.run("bash", "-c", f"{reserve} StartTime=now Duration=30")

    lines = block_with("LADDER_RESERVATION=").replace("RESERVATION=", "RESERVATION=workshop")
    lines = lines.replace("/project/workshop/venv", sys.prefix)
    lines = re.sub("/project|/scratch", str(tmp_path), lines)
    site = write_site(tmp_path, "unset LADDER_RUNS", "LADDER_MEMORY_REQUEST=none", lines)
    ladder("data", "shapes", env={"LADDER_DATA": tmp_path / "workshop/data"})

    def check(data):
        command = block_with("check.txt").replace("check.txt", f"{tmp_path}/{data}.txt")
        return cluster.run("bash", "-c", f"source {site}; {command.replace('cifar10', data)}")

    good, bad = check("shapes"), check("cifar10")
    shown = re.findall(r"^ok +(\S+)", PAGE, re.M)
    assert shown and re.findall(r"^ok +(\S+)", good, re.M) == shown and "FAIL" not in good
    assert "FAIL  data       node2" in bad
