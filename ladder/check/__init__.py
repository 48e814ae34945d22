"""Watch a data-parallel script for a few steps of a few epochs, and name its silent bugs.

ladder check --cpu -- train.py --batch-size 8

The script runs unchanged, and what it writes goes to a scratch folder. Exits 0 if it is sound,
1 with findings, and 2 if nothing could be proved.
"""

import argparse
import json
from pathlib import Path

from common.errors import BadInput
from ladder.check.events import Setup

LAUNCHERS = ("python", "python3", "torchrun", "srun", "mpirun", "accelerate")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.usage = "%(prog)s [options] -- SCRIPT [ARGS]"
    add = parser.add_argument
    add("--cpu", action="store_true", help="run a script that asks for CUDA and NCCL on the CPU")
    add("--ranks", type=int, default=2, metavar="N", help="how many to start (default: 2)")
    add("--nodes", type=int, default=1, metavar="N", help="number them as if on N nodes")
    add("--slurm", action="store_true", help="also set the variables that srun sets")
    add("--steps", type=int, default=5, metavar="N", help="to keep of a long epoch (default: 5)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="give up (default: 300)")
    add("--json", action="store_true", help="print one JSON object")
    add("command", nargs=argparse.REMAINDER, help="SCRIPT or -m MODULE, and its arguments")
    args = parser.parse_args(argv)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if args.ranks < 2:
        parser.error("--ranks must be 2 or more: the check compares the ranks with each other")
    if args.nodes < 1 or args.ranks % args.nodes:
        parser.error(f"{args.ranks} ranks cannot be shared equally by --nodes {args.nodes}")
    if args.steps < 2 or not args.timeout > 0:
        parser.error("--steps must be 2 or more, and --timeout more than 0")
    if command in ([], ["-m"]):
        parser.error("name the script, as in: ladder check -- train.py --epochs 3")
    if Path(command[0]).name in LAUNCHERS or command[0].endswith((".sh", ".sbatch", ".ipynb")):
        raise BadInput(
            f"the check starts the ranks itself, so give it the Python script, not {command[0]}: "
            "ladder check -- train.py ARGS"
        )
    if command[0] != "-m" and not Path(command[0]).is_file():
        raise BadInput(f"there is no script {command[0]} in {Path.cwd()}")

    from ladder.check import launch, verdict  # Only now, because they import torch.

    setup = Setup(command, args.ranks, args.nodes, args.cpu, args.slurm, args.steps)
    with launch.watched(setup, args.timeout) as trace:
        result = verdict.judge(trace)
    print(json.dumps(result.as_json(), indent=2) if args.json else result.as_text())
    return result.exit_code
