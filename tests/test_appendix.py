"""Other engines against chapter 02, or against their own single process: `make test-appendix`.

Ranks that did not work together could not follow these curves: each has only half of every batch,
or half of every matrix.
"""

import re

import pytest

from engines import here, job, run
from helpers import distance, ladder, train
from suites import slow

pytestmark = pytest.mark.appendix

FP32 = ["--precision", "fp32"]


def close(a, b, tolerance, metrics=("loss", "grad_norm", "val_loss")):
    gap = distance(a, b, metrics)
    print(f"distance {gap:.1e}")
    return gap < tolerance


@pytest.fixture(scope="module")
def in_fp32(jobs, tmp_path_factory):
    return train(2, tmp_path_factory.mktemp("fp32"), *jobs["llm"], *FP32)


@pytest.mark.parametrize("flags", [slow([0]), slow([1]), slow([2]), [2, "--cpu-offload"]], ids=str)
def test_deepspeed_follows_chapter_02(flags, jobs, in_fp32, tmp_path):
    made = run("deepspeed", tmp_path, *jobs["llm"], *FP32, "--zero", *flags, ranks=2)
    metrics = ["loss", "val_loss"] if flags == [0] else ["loss", "val_loss", "grad_norm"]
    assert close(made, in_fp32, 1e-5, metrics) and made.summary["world_size"] == 2


@pytest.mark.job_file("appendix/deepspeed/train.sbatch")
def test_deepspeed_3_stops_profiles_and_resumes_as_a_job(cluster, jobs, in_fp32, texts, tmp_path):
    from stock import held_out_loss, load_tuned

    flags = [*jobs["llm"], *FP32, "--zero", 3]
    first = run("deepspeed", tmp_path, *flags, "--profile", "--stop-after", 5, ranks=2)
    assert (first.summary["status"], first.summary["step"]) == ("stopped", 5)
    assert "fwd flops per GPU" in (tmp_path / "flops.txt").read_text()
    assert "another zero, ranks" in here("deepspeed", *flags[:-1], 1, "--out", tmp_path, code=2)
    made = job(cluster, "deepspeed", tmp_path, *flags)
    assert "Resuming at step 5" in made.output and close(made, in_fp32, 1e-5)
    assert len(list(tmp_path.glob("checkpoints/global_step20/zero_pp_rank_*optim*"))) == 2
    exported = held_out_loss(load_tuned(tmp_path), tmp_path / "model", texts / "val.jsonl")
    assert exported == pytest.approx(made.summary["val_loss"], abs=1e-5)
    assert "follows" in ladder("compare", in_fp32.out, tmp_path, "--tolerance", 1e-5)


@pytest.mark.slow
def test_deepspeed_tunes_and_resumes_lora_in_bf16(jobs, pretrained, tmp_path):
    flags = [*jobs["llm"], "--precision", "bf16", "--model", pretrained, "--lora-rank", 4]
    flags += ["--lr", 1e-2, "--activation-checkpointing"]
    run("deepspeed", tmp_path / "zero", *flags, "--zero", 3, "--stop-after", 9, ranks=2)
    made = run("deepspeed", tmp_path / "zero", *flags, "--zero", 3, ranks=2)
    assert close(made, train(2, tmp_path / "plain", *flags), 0.05, ["loss", "val_loss"])


def test_tensor_parallel_follows_chapter_02_and_shares_05s_checkpoints(jobs, reference, tmp_path):
    train(5, tmp_path, *jobs["llm"], "--stop-after", 4, ranks=2)
    run("tensor_parallel", tmp_path, *jobs["llm"], "--stop-after", 16, ranks=2)
    sizes = [path.stat().st_size for path in tmp_path.glob("checkpoints/*16/*.distcp")]
    assert len(sizes) == 2 and min(sizes) > sum(sizes) / 3
    assert close(train(5, tmp_path, *jobs["llm"], ranks=2), reference("llm"), 1e-6)


@pytest.mark.job_file("appendix/tensor_parallel/train.sbatch")
def test_tensor_parallel_2_by_2_with_pretrained_weights(cluster, jobs, pretrained, tmp_path):
    import torch

    from stock import load_tuned

    flags = [*jobs["llm"], "--model", pretrained, "--lr", 1e-3]
    made = job(cluster, "tensor_parallel", tmp_path / "grid", *flags, size=[])
    plain = train(2, tmp_path / "plain", *flags)
    assert made.summary["world_size"] == 4 and close(made, plain, 1e-6, ["loss", "grad_norm"])
    assert made.summary["val_loss"] == pytest.approx(plain.summary["val_loss"], abs=1e-6)
    weights = [load_tuned(each.out).state_dict() for each in (made, plain)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.job_file("appendix/accelerate/train.sbatch")
def test_accelerate_follows_chapter_02(cluster, jobs, reference, tmp_path):
    run("accelerate", tmp_path, *jobs["images"], "--stop-after", 7, ranks=2)
    made = job(cluster, "accelerate", tmp_path, *jobs["images"])
    assert close(made, reference("images"), 1e-9) and made.summary["world_size"] == 2


@pytest.mark.job_file("appendix/lightning/train.sbatch")
def test_lightning_follows_chapter_02(cluster, jobs, tmp_path):
    flags = [*jobs["images"], "--micro-batch-size", 8]
    run("lightning", tmp_path / "run", *flags, "--stop-after", 7, ranks=2)
    made = job(cluster, "lightning", tmp_path / "run", *flags)
    assert "Resuming at step 7" in made.output and made.summary["world_size"] == 2
    assert close(made, train(2, tmp_path / "plain", *flags, "--eval-every", 20), 1e-9)


def test_lightning_resumes_from_amid_an_accumulation(jobs, reference, tmp_path):
    import torch

    run("lightning", tmp_path, *jobs["llm"], "--stop-after", 3, "--checkpoint-every", 2, ranks=2)
    path = tmp_path / "checkpoints/last.ckpt"
    saved = torch.load(path)
    counts = saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
    counts.update(dict.fromkeys(counts, 7))  # as a checkpoint by time may find them
    torch.save(saved, path)
    made = run("lightning", tmp_path, *jobs["llm"], ranks=2)
    assert close(made, reference("llm"), 1e-6, ["loss", "grad_norm"])
    summary = made.summary
    assert "finished already" in run("lightning", tmp_path, *jobs["llm"]).output
    assert made.summary == summary


def test_a_flag_that_an_engine_lacks_is_refused():
    assert "no --compile" in here("lightning", "--compile", code=2)


@pytest.fixture(scope="module")
def folder_job(pictures):
    flags = ["--image-size", 16, "--steps", 30, "--batch-size", 16, "--lr", 0.05]
    return ["--data", pictures, *flags, "--precision", "fp64"]


def learned(made):
    """Guessing among three classes has a loss of 1.1."""
    return made.summary["val_loss"] < 0.5 and made.summary["val_accuracy"] > 0.9


@pytest.mark.parametrize("script", ["train.py", "train_keras.py"])
@pytest.mark.job_file("appendix/horovod/train.sbatch")
def test_horovod_follows_its_own_single_process(script, cluster, folder_job, tmp_path):
    one = run("horovod", tmp_path / "one", *folder_job, script=script)
    two = job(cluster, "horovod", tmp_path / "two", *folder_job, env={"LADDER_SCRIPT": script})
    metrics = ["loss", "val_loss", "val_accuracy"]
    if script == "train.py":
        metrics.append("grad_norm")
    assert close(one, two, 1e-9, metrics) and learned(two) and two.summary["world_size"] == 2
    assert "not empty" in here("horovod", *folder_job, "--out", one.out, script=script, code=2)


@pytest.mark.job_file("appendix/tensorflow/train.sbatch")
def test_tensorflow_follows_its_own_single_process(cluster, folder_job, tmp_path):
    one = run("tensorflow", tmp_path / "one", *folder_job)
    mirrored = run("tensorflow", tmp_path / "mirrored", *folder_job, "--cpu-replicas", 2)
    workers = job(cluster, "tensorflow", tmp_path / "workers", *folder_job)
    assert re.search("^MirroredStrategy with 2 ", mirrored.output, re.MULTILINE)
    assert workers.output.count("CollectiveAllReduceStrategy with 2 ") == 2
    for made in mirrored, workers:
        assert close(one, made, 1e-9, ["loss", "val_loss"]) and learned(made)
    ladder("report", one.out, workers.out, "--out", tmp_path / "page.html")
    assert "Held-out accuracy" in (tmp_path / "page.html").read_text()


def test_dali_feeds_tensorflow_the_pseudo_images_that_tf_data_does(tmp_path):
    ladder("data", "pseudo", "--num-images", 60, "--image-size", 16, "--out", tmp_path / "data")
    flags = ["--data", tmp_path / "data", "--image-size", 16, "--steps", 9, "--batch-size", 8]
    flags += ["--precision", "fp64"]
    dali = run("tensorflow", tmp_path / "dali", *flags, "--loader", "dali", "--cpu-replicas", 2)
    assert close(dali, run("tensorflow", tmp_path / "plain", *flags), 1e-9, ["loss", "val_loss"])
