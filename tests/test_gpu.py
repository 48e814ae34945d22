"""Real GPU runs: `make gpu-check`. They need neither a network, `datasets` nor DALI.

LADDER_TEST_REHEARSAL runs them on the CPU, which finds mistakes in the tests and nothing more.
"""

import os

import pytest
import torch

from ladder.book import first_gpus

from helpers import distance, train

DEVICE = "cpu" if os.environ.get("LADDER_TEST_REHEARSAL") else "cuda"
GPUS = torch.cuda.device_count() if DEVICE == "cuda" else 1
RANKS = 4 if GPUS >= 4 else min(GPUS, 2)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU")]
both = pytest.mark.parametrize("workload", ["images", "llm"])


def on_gpu(chapter, out, *flags, **options):
    env = {"LADDER_DEVICE": DEVICE, **first_gpus(RANKS)}
    run = train(chapter, out, *flags, ranks=RANKS if chapter > 3 else 1, env=env, **options)
    assert run.summary["device"] == DEVICE
    return run


@both
@pytest.mark.parametrize("chapter", [2, 3, 4, 5])
def test_a_gpu_follows_the_cpu_in_fp64(chapter, workload, jobs, reference, tmp_path):
    run = on_gpu(chapter, tmp_path, *jobs[workload])
    assert distance(run, reference(workload)) < {"images": 1e-8, "llm": 1e-4}[workload]


@both
@pytest.mark.parametrize("chapter", [2, 5])
def test_a_run_goes_from_auto_to_fp16_to_the_cpu(chapter, workload, jobs, tmp_path):
    on_gpu(chapter, tmp_path, *jobs[workload], "--precision", "auto", "--stop-after", 6)
    on_gpu(chapter, tmp_path, *jobs[workload], "--precision", "fp16", "--stop-after", 16)
    losses = train(2, tmp_path, *jobs[workload], "--precision", "fp32").values("loss")
    assert len(losses) == 20 and sum(losses[-5:]) < 0.9 * sum(losses[:5])


@pytest.mark.parametrize("flags", [["--lora-rank", 4], ["--cpu-offload"]], ids=str)
def test_pretrained_weights_stream_in(flags, pretrained, jobs, tmp_path):
    job = [*jobs["llm"], "--model", pretrained, "--precision", "bf16", "--lr", 3e-3, *flags]
    scores = on_gpu(5, tmp_path, *job, "--activation-checkpointing").values("val_loss")
    assert scores[-1] < scores[0]


@pytest.mark.parametrize(
    ("chapter", "flags"),
    [
        (3, ["--lora-rank", 2]),
        (5, ["--shard-size", 1]),
        (5, ["--cpu-offload"]),
        (5, ["--no-reshard"]),
    ],
    ids=str,
)
def test_options_train_and_resume(chapter, flags, jobs, tmp_path):
    has_bf16 = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    precision = "bf16" if has_bf16 else "fp32"
    job = [*jobs["llm"], "--precision", precision, "--lr", 1e-2, *flags]
    on_gpu(chapter, tmp_path, *job, "--stop-after", 5)
    losses = on_gpu(chapter, tmp_path, *job).values("loss")
    assert sum(losses[-5:]) < sum(losses[:5])


NO_SYNC = """
import torch, common
log = common.Run.log
def watched(self, step, *rest):
    if torch.cuda.is_initialized():
        torch.cuda.set_sync_debug_mode("error" if 4 <= step.number < 8 else "default")
    log(self, step, *rest)
common.Run.log = watched
"""


@both
@pytest.mark.parametrize("chapter", [2, 4])
def test_steps_between_log_lines_never_wait_for_the_gpu(chapter, workload, jobs, tmp_path):
    flags = ["--precision", "auto", "--log-every", 10, "--eval-every", 20]
    assert on_gpu(chapter, tmp_path, *jobs[workload], *flags, before=NO_SYNC).summary["step"] == 20


@pytest.mark.parametrize("loader", ["torch", "dali"])
def test_loaders_agree_on_a_gpu(loader, jobs, reference, tmp_path):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    job = [*jobs["images"], "--image-size", 32]
    run = on_gpu(2, tmp_path / loader, *job, "--loader", loader, "--workers", 2)
    assert distance(run, on_gpu(2, tmp_path / "memory", *job)) < 1e-8


def test_compile_on_a_gpu(jobs, tmp_path):
    losses = on_gpu(2, tmp_path, *jobs["images"], "--precision", "auto", "--compile").values("loss")
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5])
