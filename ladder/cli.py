"""`ladder COMMAND ...` runs the `main` of the module of that name."""

import argparse
import importlib
import sys

from common.errors import Failure

COMMANDS = {
    "tour": "climb the chapters on this machine, and check that they agree",
    "data": "download, generate, check or tokenize what a job needs",
    "evaluate": "score a run's weights, on its held-out split or on other data",
    "export": "write the weights of a run, finished or not",
    "predict": "classify images with a run's weights",
    "pack": "pack a folder of images into tar shards",
    "check": "watch any data-parallel script for a few steps, and name its silent bugs",
    "lab": "build a technique yourself, and have it marked",
    "compare": "say whether runs follow one loss curve, and where they part",
    "report": "plot runs on one HTML page",
    "scale": "time a script on more and more ranks, here or as Slurm jobs",
    "estimate": "predict step times on more ranks, from a run on one",
    "plan": "work out the memory and disk that a language model needs, without a GPU",
    "doctor": "check a machine or an allocation, and say what to fix",
    "cluster": "run a real Slurm on this machine, to practise on",
    "new": "start a project of your own from a chapter",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="ladder",
        description="Tools around the chapters. Each command has its own --help.",
        epilog="\n".join(f"  {name:<10}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    module = importlib.import_module(f"ladder.{command}")  # only now: most need no torch
    own = argparse.ArgumentParser(
        prog=f"ladder {command}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    try:
        sys.exit(module.main(own, sys.argv[2:]))
    except Failure as failure:
        own.exit(failure.exit_code, f"error: {failure}\n")
    except OSError as error:
        own.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)
