"""Check this machine, or every rank of an allocation, and say what to fix. Exits 1 if anything is.

  ladder doctor [flags of train.py]
  sbatch slurm/doctor.sbatch [flags of train.py]

Give it the flags of the job that you mean to run, so that it looks for the same data and --out.
"""

import argparse
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import common
from common.errors import Failure
from common.runtime.console import say
from common.runtime.folder import runs_root
from common.runtime.team import Team
from common.workloads import workload_class
from common.world import why_no_gpu
from ladder.data import read_job


def check_gpu(world: common.World) -> str:
    if world.gpu is None:
        if Path("/dev/nvidia0").exists() and not torch.cuda.is_available():
            raise Failure(f"there is an NVIDIA GPU here, but {why_no_gpu()}")
        return f"none in use; torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    card = torch.cuda.get_device_properties(world.gpu)
    try:
        (torch.ones(8, 8, device=world.gpu) @ torch.ones(8, 8, device=world.gpu)).sum().item()
    except RuntimeError as error:
        raise Failure(
            f"{card.name} (sm_{card.major}{card.minor}) cannot run this torch, which is built for "
            f"{', '.join(torch.cuda.get_arch_list())}: {str(error).splitlines()[0]} Install "
            "a build for an older CUDA (in the book: make setup CUDA=cu126), "
            "or load the site's PyTorch module."
        ) from None
    return f"{card.name}, {card.total_memory / 2**30:.0f} GB, runs CUDA {torch.version.cuda}"


def check_share(world: common.World) -> str:
    granted = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    tasks = int(os.environ.get("SLURM_NTASKS_PER_NODE", granted))
    if world.size > 1 and "LOCAL_WORLD_SIZE" not in os.environ and granted > tasks:
        raise Failure(
            f"{granted} GPUs a node, but {tasks} task(s): set --ntasks-per-node={granted}"
        )
    if world.gpu and world.cores < 2:
        raise Failure("one core cannot both feed a GPU and load data: ask for --cpus-per-task=4")
    return f"{world.cores} core(s) and {int(bool(world.gpu))} GPU a rank"


def check_names(world: common.World) -> str:
    for name in socket.gethostname(), os.environ["MASTER_ADDR"]:
        try:
            address = socket.gethostbyname(name)
        except OSError:
            if world.size > 1:
                raise Failure(
                    f"the name {name} does not resolve. In the site profile, export MASTER_ADDR as "
                    "this host's address, and GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
                ) from None
    return f"ranks meet at {address}"


def check_all_reduce(world: common.World) -> str:
    if world.size == 1:
        return "one rank, so nothing to measure: try sbatch slurm/doctor.sbatch"
    megabytes, times = 256 if world.gpu else 16, 5
    numbers = torch.ones(megabytes * 250_000, device=world.device)
    for turn in range(1 + times):
        if turn == 1:  # the first one only sets up the connections
            numbers[0].item()
            began = time.perf_counter()
        dist.all_reduce(numbers)
    if not (numbers / float(world.size) ** (1 + times) - 1).abs().max().item() < 1e-4:
        raise Failure("the sums are wrong. Try NCCL_P2P_DISABLE=1, and tell the site's staff.")
    rate = times * megabytes / 1000 / (time.perf_counter() - began)
    bus = rate * 2 * (world.size - 1) / world.size  # as nccl-tests counts it
    return (
        "" if world.rank else f"{megabytes} MB on {world.size} ranks, bus bandwidth {bus:.2f} GB/s"
    )


def check_data(cfg: common.Settings, world: common.World) -> str:
    workload_class(cfg.workload)(cfg, world).sampler()
    return f"{cfg.data} is ready for --workload {cfg.workload}"


def check_output(cfg: common.Settings, team: Team) -> str:
    folder = Path(cfg.out or runs_root()).absolute()
    token = team.on_rank_zero(lambda: os.urandom(4).hex())
    marks = [folder / f".doctor-{token}-{rank}" for rank in range(team.size)]
    try:
        team.on_every_rank(lambda: folder.mkdir(parents=True, exist_ok=True))
        team.on_every_rank(marks[team.rank].touch)
    except OSError as error:
        raise Failure(f"{error}. Set LADDER_SCRATCH in the site profile, or pass --out.") from None
    seen = team.all_gather(all(mark.exists() for mark in marks))
    marks[team.rank].unlink()
    if not all(seen):
        raise Failure(
            f"the nodes do not see the same {folder}, so checkpoints would be incomplete. Set "
            "LADDER_SCRATCH to a shared file system."
        )
    return f"{folder} is writable and shared" if team.size > 1 else f"{folder} is writable"


def passes(name: str, check: Callable[[], str], team: Team) -> bool:
    """Run a check on every rank, and print each different outcome once."""
    try:
        outcome = f"ok    {name:<11}{found}" if (found := check()) else ""
    except Failure as failure:
        outcome = f"FAIL  {name:<11}{socket.gethostname()}: {failure}"
    outcomes = dict.fromkeys(filter(None, team.all_gather(outcome)))
    say("\n".join(outcomes))
    return not any(line.startswith("FAIL") for line in outcomes)


def meet(cfg: common.Settings, world: common.World) -> str:
    backend = "cpu:gloo,cuda:nccl" if world.gpu else "gloo"
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=min(cfg.timeout, 120)))
    except RuntimeError as error:
        raise Failure(
            f"{str(error).splitlines()[0]} Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an "
            "interface that joins the nodes (`ip addr`)."
        ) from None
    return f"{world.size} rank(s) have met"


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    flags = parser.parse_known_args(argv)[1]
    results = []

    @common.program
    def examine() -> None:
        cfg = read_job(flags)
        world = common.find_world(cfg, distributed=True)
        for name, first in (
            ("names", partial(check_names, world)),
            ("ranks", partial(meet, cfg, world)),
        ):
            say(f"ok    {name:<11}{first()}")  # nothing else can be checked without these
        team = Team()
        results.append(passes("GPU", partial(check_gpu, world), team))
        if results[0]:
            results.append(passes("all-reduce", partial(check_all_reduce, world), team))
        results.append(passes("share", partial(check_share, world), team))
        results.append(passes("data", partial(check_data, cfg, world), team))
        results.append(passes("output", partial(check_output, cfg, team), team))
        team.all_gather(None)
        dist.destroy_process_group()

    examine()
    return int(not all(results))
