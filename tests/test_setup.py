"""`make setup`, with real venvs, on a copy of the project that requires nothing."""

import re
import shutil
import sys
import sysconfig
import zipfile
from importlib.metadata import version as version_of

import pytest

from helpers import ROOT, shell

OFFLINE = {"PIP_NO_INDEX": 1, "MAKEFLAGS": ""}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "book"
    folder.mkdir()
    for name in "Makefile", "setup.sh", "pyproject.toml":
        shutil.copy(ROOT / name, folder)
    (folder / "requirements.txt").write_text("pip\n")
    (folder / "ladder.py").write_text("import os, sys; print('in', os.path.realpath(sys.prefix))")
    return folder


def make(project, *words, code=0):
    return shell("make", *words, cwd=project, env=OFFLINE, code=code)


def test_a_venv_elsewhere_is_found_again_and_kept_up_to_date(project, tmp_path):
    venv = tmp_path / "my scratch" / "venv"
    (project / "pyproject.toml").unlink()  # as in a project from `ladder new`
    first = make(project, "tour", f"VENV={venv}", f"PYTHON={sys.executable}")
    again = make(project, "tour")
    assert f"in {venv}" in first and "Installing" in first and len(first.splitlines()) < 8
    assert "satisfied: pip" in (venv / "setup.log").read_text()
    assert f"in {venv}" in again and "Installing" not in again

    (project / "requirements.txt").write_text("no-such-package\n")
    for _ in range(2):  # an install that failed does not count as done
        assert "no-such-package" in make(project, "tour", code=2)


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.10"])
def test_an_old_python_is_refused_before_anything_is_made(version, project, tmp_path):
    stand_in = tmp_path / "python"
    stand_in.write_text(f"#!/bin/sh\necho {version}\n")
    stand_in.chmod(0o755)
    output = make(project, "test", f"PYTHON={stand_in}", code=2)
    assert f"Python {version}, and the book needs 3.11" in output
    assert not (project / ".venv").exists()


def write_wheel(folder, name, version, requires=""):
    folder.mkdir(exist_ok=True)
    about = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        lines = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(
            f"{about}/METADATA", lines + (f"Requires-Dist: {requires}\n" if requires else "")
        )
        wheel.writestr(
            f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{about}/RECORD", "")


def test_an_existing_torch_is_built_on_and_never_replaced(project, tmp_path):
    """From a wheelhouse that offers a newer torch, and lacks the pinned version of another."""
    wheels, ours = tmp_path / "wheels", version_of("torch")
    write_wheel(wheels, "torch", "99.0")
    write_wheel(wheels, "extra", "1.0", requires="torch")
    (project / "requirements.txt").write_text("torch==99.0\nextra==2.0\n")
    said = make(project, "setup", "TORCH=existing", f"PYTHON={sys.executable}", f"WHEELS={wheels}")
    assert f"Keeping torch=={ours}" in said
    ask = "from importlib.metadata import version; print(version('torch'), version('extra'))"
    assert shell(project / ".venv/bin/python", "-c", ask).split() == [ours, "1.0"]

    (borrowed,) = project.glob(".venv/lib/*/site-packages/borrowed.pth")
    assert sysconfig.get_path("stdlib") not in borrowed.read_text().splitlines()  # builds need it

    write_wheel(wheels, "greedy", "1.0", requires="torch>=99")
    (project / "requirements.txt").write_text("greedy\n")
    assert "the install failed" in make(project, "setup", code=2)  # the choices were remembered
    assert shell(project / ".venv/bin/python", "-c", ask).split() == [ours, "1.0"]


@pytest.mark.parametrize("choice", ["TORCH=exsting", "EXTRAS=tols", "WHEELS=/absent"])
def test_a_misspelt_choice_is_refused_before_anything_is_made(choice, project):
    assert choice.partition("=")[2] in make(project, "setup", choice, code=2)
    assert not (project / ".venv").exists()


def test_a_build_of_torch_is_fetched_once(project):
    """The venv's Python is a stand-in that notes its calls."""
    programs = project / ".venv/bin"
    programs.mkdir(parents=True)
    for name in "python", "pip":
        (programs / name).write_text(
            f'#!/bin/sh\necho 3.11; echo "$*" >>{project}/calls\n[ "$2" != uv ] || cat\n'
        )
        (programs / name).chmod(0o755)
    (project / "requirements.txt").write_text("torch\n")
    for choice in "CUDA=cu126", "EXTRAS=dev", "TORCH=cpu":
        make(project, "setup", choice)
    assert re.findall(r"--torch-backend (\w+)", (project / "calls").read_text()) == ["cu126", "cpu"]
