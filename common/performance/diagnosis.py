"""The last lines of a run: where the time went, and what to try next."""

import re
import socket
import statistics
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from common.performance.stopwatch import Stopwatch
from common.runtime.team import Team
from common.sampling import Pick
from common.workload import Workload

# Dense 16-bit TFLOP/s, by NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
PEAK_TFLOPS |= {"A100": 312, "L40S": 362, "V100-PCIE": 112, "V100-SXM2": 125}


def flops_per_sample(workload: Workload) -> float | None:
    """Matrix products and convolutions in a forward and backward pass, counted on `meta`.

    Recomputation is left out, as MFU has it. None if the workload cannot run without data.
    """
    size = workload.cfg.micro_batch_size
    batch = next(workload.load("val", [Pick(np.zeros(size, np.int64))]))
    try:
        with torch.device("meta"):
            model = workload.build().to("meta", torch.float32)
        on_meta = {
            name: tensor.to("meta", torch.float32 if tensor.is_floating_point() else None)
            for name, tensor in batch.items()
        }
        with FlopCounterMode(display=False) as counter:
            workload.loss(model, on_meta).backward()
    except Exception:  # a figure for interest must not fail a finished run
        return None
    return counter.get_total_flops() / size


def measure(
    workload: Workload, clock: Stopwatch, team: Team, communication: float | None, *, hurried: bool
) -> dict[str, Any]:
    """Fields for summary.json."""
    totals, cfg, world = clock.totals(), workload.cfg, workload.world
    if not totals:
        return {}
    ranks = team.all_gather((totals["data"], totals["busy"], socket.gethostname()))
    # In step with each other, all ranks take equally long. The slowest is the one that spends the
    # most of that time on its own data and work, and the least waiting for the others.
    # A CPU that waits for a GPU spins and looks busy, so there only the wait for data can tell.
    own = [data + (0 if world.gpu else busy) for data, busy, _ in ranks]
    slowest = own.index(max(own))
    each = None if hurried else team.on_rank_zero(lambda: flops_per_sample(workload))
    flops = each and each * cfg.batch_size * clock.rate()
    card = torch.cuda.get_device_name(world.gpu) if world.gpu and cfg.mixed_precision else ""
    peak = next(
        (
            tflops * 1e12
            for name, tflops in PEAK_TFLOPS.items()
            if re.search(rf"{name}\b(?!.*MIG)", card)
        ),
        None,
    )
    data_share = min(1.0, max(data for data, _, _ in ranks) / totals["seconds"])
    found = {
        "data_wait_share": data_share,
        "compute_share": 1 - data_share,
        "communication_share": communication,
        "slowest_rank": slowest,
        "slowest_host": ranks[slowest][2] if team.size > 1 else None,
        "flops_per_s": flops,
        "mfu": flops / (peak * world.size * len(world.devices)) if flops and peak else None,
    }
    straggles = team.size > 1 and max(own) - statistics.median_low(own) > 0.2 * totals["seconds"]
    return found | {"advice": advise(found, workload, straggles=straggles)}


def advise(found: dict[str, Any], workload: Workload, *, straggles: bool) -> str:
    cfg = workload.cfg
    if straggles:
        return f"rank {found['slowest_rank']} holds the others up: check its cores and disk."
    if found["data_wait_share"] > 0.2:
        return "the loader is slow: try more --workers and cores, --loader dali, or LADDER_STAGE."
    if (found["communication_share"] or 0) > 0.3:
        return "the ranks talk a lot: try a larger --batch-size, or fewer nodes."
    if not workload.world.gpu:
        return "the CPU is the limit, as it should be in a rehearsal."
    if not cfg.mixed_precision:
        return "16 bits would be faster: try --precision auto."
    if found["mfu"] is None:
        return "the loader keeps up. Try a larger --micro-batch-size, --compile, then --profile."
    if found["mfu"] < 0.3:
        return "the GPU has room: try a larger --micro-batch-size, then --compile and --profile."
    return "the GPUs are well used. `ladder scale` shows whether more would pay."


def describe(found: dict[str, Any]) -> str:
    parts = ["{data_wait_share:.0%} waiting for data, {compute_share:.0%} computing"]
    if found["communication_share"] is not None:
        parts.append("communicating during {communication_share:.0%}")
    if found["slowest_host"]:
        parts.append("slowest: rank {slowest_rank} on {slowest_host}")
    if found["flops_per_s"]:
        parts.append(f"{found['flops_per_s'] / 1e12:.3g} TFLOP/s")
    if found["mfu"]:
        parts.append("MFU {mfu:.1%}")
    return ("Time: " + "; ".join(parts) + "\nAdvice: {advice}").format(**found)
