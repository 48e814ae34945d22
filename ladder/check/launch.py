"""Starting the ranks, deciding when enough has been seen, and leaving nothing behind."""

import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from ladder.check import collectives, group, rank, samples
from ladder.check.events import EPOCHS, Setup
from ladder.check.trace import Trace, short

# A script that has shown enough may go on for so long, since it may soon reach its last lines.
# The first limit is CPU time, so that a busy machine sees as much as an idle one.
EXTRA_CPU_SECONDS = 8
EXTRA_SECONDS = 30
NEWS_SECONDS = 30
RANK_VARIABLES = ("SLURM_", "OMPI_", "PMI_", "TORCHELASTIC_", "RANK", "LOCAL_RANK", "WORLD_SIZE")


@contextmanager
def watched(setup: Setup, timeout: float) -> Iterator[Trace]:
    """Run the script. The scratch folder lasts as long as the `with` block."""
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    torch.compiler.set_stance("force_eager")  # This imports much. The forked ranks then need not.
    scratch = Path(tempfile.mkdtemp(prefix="ladder-check-")).resolve()
    try:
        trace = run(replace(setup, scratch=scratch / "a"), timeout)
        if trace.everyone["spawns"]:
            trace = run(replace(setup, scratch=scratch / "b", spawns=True), timeout)
        yield trace
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def run(setup: Setup, timeout: float) -> Trace:
    for folder in "files", "tmp", "loaders":
        (setup.scratch / folder).mkdir(parents=True)
    (setup.scratch / "events").touch()
    trace, port = Trace(setup), free_port()
    processes: list[BaseProcess] = []
    try:
        for number in range(1 if setup.spawns else setup.ranks):
            task = setup, number, environment(setup, number, port)
            processes.append(
                multiprocessing.get_context("fork").Process(target=rank.main, args=task)
            )
            processes[-1].start()
        trace.trouble = supervise(trace, processes, timeout)
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        for process in multiprocessing.active_children():
            process.join()
    return trace


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def environment(setup: Setup, number: int, port: int) -> dict[str, str]:
    per_node = setup.ranks // setup.nodes
    node, local_rank = divmod(number, per_node)
    threads = max(1, (os.cpu_count() or 1) // setup.ranks)
    env: dict[str, object] = {"OMP_NUM_THREADS": min(threads, 4)}
    env |= {key: value for key, value in os.environ.items() if not key.startswith(RANK_VARIABLES)}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TMPDIR": setup.scratch / "tmp"}
    env["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback interface
    env |= {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "WANDB_MODE": "offline"}
    env |= dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), setup.scratch / "tmp")
    if setup.cpu:
        env |= {"CUDA_VISIBLE_DEVICES": "", "LADDER_DEVICE": "cpu", "ACCELERATE_USE_CPU": 1}
    if not setup.spawns:
        env |= {"RANK": number, "WORLD_SIZE": setup.ranks, "GROUP_RANK": node}
        env |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": per_node}
    if setup.slurm:
        slurm = {
            "JOB_ID": setup.checker,
            "JOB_NODELIST": "localhost",
            "NODELIST": "localhost",
            "JOB_NUM_NODES": setup.nodes,
            "NNODES": setup.nodes,
            "NODEID": node,
            "NTASKS": setup.ranks,
            "NPROCS": setup.ranks,
            "NTASKS_PER_NODE": per_node,
            "GPUS_ON_NODE": per_node,
            "CPUS_PER_TASK": 1,
            "PROCID": number,
            "LOCALID": local_rank,
        }
        env |= {f"SLURM_{key}": value for key, value in slurm.items()}
    return {key: str(value) for key, value in env.items()}


def supervise(trace: Trace, processes: list[BaseProcess], timeout: float) -> str:
    """Wait until there is no more to learn. Returns what cut the run short, if anything did."""
    began = told = time.monotonic()
    enough_since = None
    while True:
        time.sleep(0.2)
        codes = [process.exitcode for process in processes]  # First, so that no event is missed.
        trace.read()
        now = time.monotonic()
        if trace.everyone["spawns"] or collectives.hang(trace):
            return ""
        if trouble := group.cannot_meet(trace) or crash(trace, processes, codes):
            return trouble
        if None not in codes:
            return ""
        if has_shown_enough(trace):
            enough_since = enough_since or now
            used = max(r["step"][-1]["cpu"] - r["step"][0]["cpu"] for r in trace.ranks.values())
            is_due = used > EXTRA_CPU_SECONDS or now - enough_since > EXTRA_SECONDS
            if is_due and not collectives.kept_waiting(trace):
                return ""
        if now - began > timeout:
            return (
                f"--timeout ran out after {timeout:g} s. {whereabouts(trace)} If the script is "
                "only slow, give it a smaller batch or model, or raise --timeout."
            )
        if now - told > NEWS_SECONDS:
            told = now
            print(f"After {now - began:.0f} s: {whereabouts(trace)}", file=sys.stderr, flush=True)


def has_shown_enough(trace: Trace) -> bool:
    """Several epochs, with what follows each. Or several steps, if an epoch cannot be shortened."""
    if trace.steps <= EPOCHS * trace.setup.steps:
        return False
    loops = [loop for record in trace.ranks.values() for loop in samples.loops(record).values()]
    will_end = [loop for loop in loops if loop[-1]["can_be_cut"]]
    return not will_end or any(len(loop) > EPOCHS for loop in will_end)


def whereabouts(trace: Trace) -> str:
    waiting = collectives.waiting(trace)
    sentences = [f"{trace.steps} optimizer steps so far."]
    for number, record in trace.ranks.items():
        verb = "waits for another at" if number in waiting else "is at"
        state = "has finished" if record.finished else f"{verb} {short(record.place)}"
        sentences.append(f"Rank {number} {state}.")
    return " ".join(sentences)


def crash(trace: Trace, processes: list[BaseProcess], codes: list[int | None]) -> str:
    """The first failure. Those after it are mostly ranks that have lost their peer."""
    pids = [process.pid for process in processes]
    for number, (pid, code) in enumerate(zip(pids, codes)):
        if code and pid and not trace.processes[pid]["end"]:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited {code}"
            return f"the script {how}. Its last output:\n\n{last_output(trace, number)}"
    for end in trace.everyone["end"]:
        matters = end["pid"] in pids or trace.processes[end["pid"]]["join"]
        if end["failed"] and matters:
            number = pids.index(end["pid"]) if end["pid"] in pids else 0
            error = end["error"] or last_output(trace, number)
            return f"the script failed:\n\n{error.rstrip()}{advice(trace, error)}"
    return ""


def last_output(trace: Trace, number: int) -> str:
    text = (trace.setup.scratch / f"output-{number}").read_text(errors="replace")
    return "\n".join(text.splitlines()[-20:])


def advice(trace: Trace, error: str) -> str:
    last_lines = "\n".join(error.lower().splitlines()[-3:])
    if "slurm_" in last_lines and not trace.setup.slurm:
        return "\n\nIt seems to expect srun. Pass --slurm."
    if any(word in last_lines for word in ("cuda", "nccl", "nvidia")) and not trace.setup.cpu:
        return "\n\nIt seems to expect GPUs. Pass --cpu."
    if cuts := trace.everyone["cut"]:
        return (
            f"\n\nThe check had ended the loop at {short(cuts[-1]['place'])} early. If the script "
            "cannot bear that, raise --steps above the length of that loop."
        )
    return ""
