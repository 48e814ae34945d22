"""Planting faults in a run, and seeing what it has left on the disk."""


def at_step(step, action, rank=None):
    """Python for a rank to run just before it logs that step."""
    return f"""
import os, signal, time, common
def planted(self, step, *rest, log=common.Run.log, **more):
    if step.number == {step} and {rank} in (None, int(os.environ["RANK"])):
        {action}
    log(self, step, *rest, **more)
common.Run.log = planted
"""


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
