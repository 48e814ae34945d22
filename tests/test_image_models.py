"""Pretrained image models, and using a run's result: predict, the export and the report."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from common import BadInput, Pick

from helpers import distance, ladder, make_workload, missing, needs, train, write_images
from suites import slow

TIMM_RESNET, TIMM_VIT = "timm/test_resnet.r160_in1k", "timm/test_vit.r160_in1k"


def publish_timm(name):
    """Random weights, where a download of that name would have put the real ones."""
    timm = needs("timm")
    from safetensors.torch import save_file

    folder = Path(os.environ["LADDER_DATA"], "models", name.replace("/", "--"))
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(5)
    state = timm.create_model(name.removeprefix("timm/")).state_dict()
    save_file(state, folder / "model.safetensors")
    return state


def tuning(name, pictures):
    publish_timm(name)
    flags = ["--workload", "images", "--data", pictures, "--model", name, "--pretrained"]
    flags += ["--augment", "crop", "--image-size", 32, "--precision", "fp64", "--steps", 3]
    return [*flags, "--batch-size", 16, "--micro-batch-size", 8]


@pytest.fixture(scope="module")
def tuned(pictures, tmp_path_factory):
    made = {}

    def run(name):
        if name not in made:
            made[name] = train(2, tmp_path_factory.mktemp("tuned"), *tuning(name, pictures))
        return made[name]

    return run


@pytest.mark.parametrize(
    ("name", "head", "lr"), [(TIMM_RESNET, "fc.", 1e-3), (TIMM_VIT, "head.", 1e-4)]
)
def test_timm_weights_bring_their_size_normalization_and_rate(name, head, lr, pictures):
    published = publish_timm(name)
    workload = make_workload(
        "--data", pictures, "--model", name, "--pretrained", "--loader", "torch"
    )
    model = workload.build()
    for key, value in model.state_dict().items():
        assert len(value) == 3 if key.startswith(head) else torch.equal(value, published[key])
    body, new = workload.optimizer(model).param_groups
    assert (body["lr"], new["lr"]) == (lr, 10 * lr) and [len(p) for p in new["params"]] == [3, 3]

    image = Image.open(pictures / "val/a/000.png").resize((160, 160), Image.Resampling.BILINEAR)
    expected = (np.asarray(image) / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg[
        "std"
    ]
    images = next(workload.load("val", [Pick(np.arange(1))]))["images"]
    assert np.allclose(images[0].permute(1, 2, 0), expected, atol=1e-5)


def test_given_settings_win_over_those_of_the_weights(pictures):
    publish_timm(TIMM_VIT)
    flags = ["--model", TIMM_VIT, "--pretrained", "--image-size", 32, "--lr", 0.2]
    cfg = make_workload("--data", pictures, *flags).cfg
    assert (cfg.image_size, cfg.lr) == (32, 0.2)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("shufflenet_v2_x0_5", "fc."),
        slow("resnet18", "fc."),
        slow("regnet_y_400mf", "fc."),
        slow("googlenet", "fc."),
        slow("mnasnet0_5", "classifier."),
        slow("vit_b_32", "heads."),
    ],
)
def test_torchvision_weights_load_from_its_own_cache(name, head, pictures, tmp_path, monkeypatch):
    from torchvision import models

    file = tmp_path / "hub/checkpoints" / Path(models.get_model_weights(name).DEFAULT.url).name
    file.parent.mkdir(parents=True)
    published = models.get_model(name).state_dict()
    torch.save(published, file)
    monkeypatch.setattr(torch.hub, "_hub_dir", str(tmp_path / "hub"))
    monkeypatch.setenv("LADDER_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # a job downloads nothing
    flags = ["--data", pictures, "--model", name, "--pretrained", "--loader", "torch"]
    assert make_workload(*flags).cfg.image_size == 224
    workload = make_workload(*flags, "--image-size", 64)
    assert workload.facts()["normalization"]["mean"] == [0.485, 0.456, 0.406]
    for key, value in workload.build().state_dict().items():
        if key.startswith(head):
            assert len(value) == 3
        elif "pos_embedding" not in key:
            assert torch.equal(value, published[key])


def test_weights_are_fetched_once_and_never_by_a_job(pictures, tmp_path, monkeypatch):
    from torchvision import models

    name, file = "squeezenet1_1", tmp_path / "weights.pth"
    torch.save(models.get_model(name).state_dict(), file)
    file = file.rename(tmp_path / f"net-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}.pth")
    monkeypatch.setattr(models.get_model_weights(name).DEFAULT.value, "url", file.as_uri())
    monkeypatch.setenv("LADDER_DATA", str(tmp_path / "data"))
    flags = ["--data", pictures, "--model", name, "--pretrained", "--loader", "torch"]

    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(BadInput, match=f"ladder data --model {name} --pretrained"):
        make_workload(*flags)
    monkeypatch.delenv("SLURM_JOB_ID")
    make_workload(*flags)
    file.unlink()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    make_workload(*flags).build()

    next(tmp_path.glob("data/models/*/*/*.pth")).write_text("cut short")
    with pytest.raises(BadInput, match="If the file is damaged, delete it"):
        make_workload(*flags).build()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("small-resnet", "no published weights"),
        ("timm/resnet19", "Did you mean resnet1"),
        ("timm/resnet18.a1_in2k", r"Did you mean timm/resnet18\.a1_in1k"),
    ],
)
def test_weights_that_do_not_exist_are_refused(name, message):
    needs("timm")
    with pytest.raises(BadInput, match=message):
        make_workload("--model", name, "--pretrained")


@pytest.mark.parametrize(
    ("name", "chapter", "ranks"),
    [
        (TIMM_RESNET, 4, 2),
        (TIMM_VIT, 5, 2),
        slow(TIMM_RESNET, 3, 1),
        slow(TIMM_RESNET, 5, 2),
        slow(TIMM_RESNET, 6, 2),
        slow(TIMM_VIT, 3, 1),
        slow(TIMM_VIT, 4, 2),
        slow(TIMM_VIT, 6, 2),
    ],
)
def test_tuning_gives_one_curve_in_every_chapter(name, chapter, ranks, pictures, tuned, tmp_path):
    run = train(chapter, tmp_path, *tuning(name, pictures), ranks=ranks)
    assert distance(run, tuned(name)) < 1e-9


def predictions(*arguments, code=0):
    lines = ladder("predict", *arguments, code=code).splitlines()
    rows = [line.split("\t") for line in lines if "\t" in line]
    return {Path(path): (name, float(probability)) for path, name, probability in rows}


def stock_timm(folder, paths):
    """As docs/images.md has it."""
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    probabilities, numbers = model(images).softmax(dim=1).max(dim=1)
    return [model.pretrained_cfg["label_names"][n] for n in numbers], probabilities.tolist()


@pytest.mark.parametrize("name", [TIMM_RESNET, TIMM_VIT])
def test_stock_timm_opens_the_export_and_agrees_with_predict(name, tuned, tmp_path):
    run = tuned(name)
    write_images(tmp_path, {"a": 2, "b": 2, "c": 2}, size=(45, 70))
    ours = predictions(run.out, tmp_path)
    names, probabilities = stock_timm(run.out / "model", ours)
    assert [name for name, _ in ours.values()] == names
    assert [probability for _, probability in ours.values()] == pytest.approx(
        probabilities, abs=2e-4
    )


def test_predict_and_the_report_agree_with_the_runs_evaluation(pictures, tuned, tmp_path):
    run = tuned(TIMM_RESNET)
    pairs = [
        (path.parent.name, name)
        for path, (name, _) in predictions(run.out, pictures / "val").items()
    ]
    assert np.mean([true == taken for true, taken in pairs]) == run.summary["val_accuracy"]
    cells = json.loads((run.out / "confusion.json").read_text())["true_predicted_count"]
    assert {("abc"[a], "abc"[b]): n for a, b, n in cells} == {p: pairs.count(p) for p in pairs}

    ladder("report", run.out, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"<td>c</td><td>33</td><td>{pairs.count(('c', 'c')) / 33:.1%}</td>" in page
    assert page.count("<figure><img") == 16 and "<figcaption>c</figcaption>" in page


def test_a_run_is_used_without_its_data_and_on_other_data(tmp_path):
    data = write_images(tmp_path / "data", {"a": 20, "b": 20, "c": 20})
    job = ["--data", data, "--model", "fast-net", "--image-size", 17, "--lr", 0.1]
    train(2, tmp_path / "run", *job, "--batch-size", 16, "--steps", 12)
    other = shutil.copytree(data / "c", tmp_path / "other/c")
    shutil.rmtree(data)

    scores = ladder("evaluate", tmp_path / "run", "--data", other.parent, "--json")
    assert "0 images to train on, 20 held out" in scores
    assert json.loads(scores.splitlines()[-1])["val_accuracy"] == 1
    (other / "broken.png").write_text("no image")
    found = predictions(tmp_path / "run", other, code=2)
    assert [name for name, _ in found.values()] == ["c"] * 20
    write_images(tmp_path / "new", {"d": 1})
    refusal = ladder("evaluate", tmp_path / "run", "--data", tmp_path / "new", code=2)
    assert "never learned: d" in refusal


def test_the_report_of_many_classes_is_small_and_keeps_names_as_text(tmp_path):
    classes = [f"<b>{number}" for number in range(1000)]
    cells = [[n, n, 40] for n in range(1000)] + [[n, (n + 1) % 1000, 1] for n in range(1000)]
    content = {"classes": classes, "true_predicted_count": [*cells, [700, 900, 9]]}
    (tmp_path / "confusion.json").write_text(json.dumps(content))
    (tmp_path / "metrics.jsonl").write_text("")
    ladder("report", tmp_path, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page and len(page) < 200_000
    assert "<td>&lt;b&gt;700</td><td>50</td><td>80.0%</td><td>&lt;b&gt;900 (9)</td>" in page
    assert "<th>&lt;b&gt;900</th>" in page and "20 most confused of 1000" in page


@pytest.mark.slow
def test_a_real_resnet_is_tuned_on_a_few_cifar_images(tmp_path):
    needs("timm")
    cifar = os.environ.get("LADDER_TEST_CIFAR") or missing("LADDER_TEST_CIFAR")
    for split, count in ("train", 64), ("test", 40):
        for name in "cat", "ship", "truck":
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            for path in sorted(Path(cifar, split, name).iterdir())[:count]:
                shutil.copy(path, folder)
    job = ["--data", tmp_path / "data", "--model", "timm/resnet18.a1_in1k", "--pretrained"]
    job += ["--augment", "crop", "--image-size", 96, "--batch-size", 32, "--epochs", 6]
    ladder("data", *job)
    run = train(4, tmp_path / "run", *job, ranks=2, env={"HF_HUB_OFFLINE": 1})
    assert run.summary["val_accuracy"] >= 0.8

    ours = predictions(run.out, tmp_path / "data/test")
    right = [path.parent.name == name for path, (name, _) in ours.items()]
    assert np.mean(right) == pytest.approx(run.summary["val_accuracy"])
    assert stock_timm(run.out / "model", ours)[0] == [name for name, _ in ours.values()]
