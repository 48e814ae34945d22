"""Looking at the container that a run is in, from the inside."""

import os
import platform
import site
import sys
from pathlib import Path

import torch

from common.errors import BadInput
from common.runtime.console import say


def _binds() -> list[list[str]]:
    """Each mount's folder outside and inside, as 06_containers/container.sh lists them."""
    return [bind.split(":")[:2] for bind in os.environ.get("LADDER_BINDS", "").split(",") if bind]


def _image() -> str | None:
    if "LADDER_BINDS" in os.environ:
        return os.environ.get("LADDER_IMAGE")
    named = os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")
    marks = ("/.dockerenv", "/run/.containerenv")
    unnamed = "NVIDIA_PYTORCH_VERSION" in os.environ or any(Path(m).exists() for m in marks)
    return named or ("an image of unknown name" if unnamed else None)


def check_container() -> None:
    """Say where this runs. Refuse if a package of the host stands in for one of the image's."""
    image, release = _image(), os.environ.get("NVIDIA_PYTORCH_VERSION")
    if image is None:
        say("Not in a container")
    else:
        say(f"Inside {image} (NGC {release})" if release else f"Inside {image}")
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    say(
        f"Python {platform.python_version()}, {toolkit}, "
        f"torch {torch.__version__} from {Path(torch.__file__).parent}"
    )
    if image is None:
        return
    added = [site.getusersitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    mounted = [inside for outside, inside in _binds() if inside == outside]
    for name in "torch", "torchvision", "numpy", "PIL", "yaml":
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is None:
            continue
        found_in = Path(file).absolute().parents[1]
        if found_in in map(Path, added) or any(map(found_in.is_relative_to, mounted)):
            raise BadInput(
                f"{name} comes from {Path(file).parent}, which is the host's and not the image's. "
                "Set PYTHONNOUSERSITE=1, and PYTHONPATH to the project's root alone."
            )


def check_mounted(out: Path) -> None:
    """What is written outside the mounts vanishes with the container."""
    mounted = [Path(inside).resolve() for _, inside in _binds()]
    if mounted and not any(out.resolve().is_relative_to(folder) for folder in mounted):
        raise BadInput(
            f"{out} is outside the container's mounts, so the run would be lost. Pass it as "
            "--out on the command line, or add it to LADDER_MOUNTS in the site profile."
        )
