import pickle
import shutil
import tarfile
from hashlib import md5

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from common import BadInput, Pick

from helpers import ladder, make_workload, needs, write_images


@pytest.fixture(params=["memory", "torch", "dali"])
def loader(request):
    if request.param == "dali":
        needs("nvidia.dali")
    return request.param


def load(data, loader, split, picks, *flags):
    flags = ["--data", data, "--loader", loader, "--batch-size", 8, "--workers", 2, *flags]
    batches = list(make_workload(*flags).load(split, picks))
    pixels = torch.cat([batch["images"] for batch in batches]).permute(0, 2, 3, 1) * 64 + 128
    return pixels.numpy(), torch.cat([batch["labels"] for batch in batches]).tolist()


def test_loader_gives_what_pillow_would_shift_and_mirror(loader, pictures):
    rng = np.random.default_rng(0)
    picks = [Pick(rng.permutation(180)[:n], rng.integers(2**62, size=n)) for n in (8, 8, 3, 8)]
    paths, expected, classes = sorted(pictures.glob("train/*/*.png")), [], []
    for pick in picks:
        for index, seed in zip(pick.indices, pick.seeds):  # stored runs rely on this very rule
            top, left, mirror = seed % 5 - 2, seed // 5 % 5 - 2, seed // 25 % 2
            image = Image.open(paths[index]).crop((left, top, left + 32, top + 32))
            expected.append(np.asarray(ImageOps.mirror(image) if mirror else image))
            classes.append("abc".index(paths[index].parent.name))
    pixels, labels = load(pictures, loader, "train", picks)
    assert np.array_equal(pixels, np.stack(expected))
    assert labels == classes


def test_loader_reads_arrays_as_the_memory_loader_does(loader):
    picks = [Pick(np.arange(8), np.arange(8) * 1234567)]
    assert np.array_equal(
        load("shapes", loader, "train", picks)[0], load("shapes", "memory", "train", picks)[0]
    )


@pytest.mark.parametrize("size", [32, 96])
def test_loader_reads_files_as_people_have_them(loader, size, tmp_path):
    """Each is light on top and dark below, whatever its kind, size and orientation."""
    write_images(tmp_path, {"train/a": 4, "train/b": 4, "val/a": 0})
    grey = np.repeat(np.array([200, 50], np.uint8), 75 * 230).reshape(150, 230)
    image, folder = Image.fromarray(grey), tmp_path / "val" / "a"
    image.save(folder / "grey.jpg")
    image.convert("RGB").resize((900, 1300)).save(folder / "large.JPG")
    image.convert("RGBA").save(folder / "alpha.png")
    image.convert("CMYK").save(folder / "cmyk.jpeg")
    image.convert("P").save(folder / "palette.gif")
    image.convert("RGB").resize((20, 20)).save(folder / "small png named.jpg", "PNG")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "sixteen.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    image.convert("RGB").rotate(90, expand=True).save(folder / "phöne.jpg", exif=turned)

    pixels, _ = load(tmp_path, loader, "val", [Pick(np.arange(8))], "--image-size", size)
    assert pixels.shape == (8, size, size, 3)
    assert np.abs(pixels[:, : size // 3] - 200).max() < 4
    assert np.abs(pixels[:, -size // 3 :] - 50).max() < 4


def test_each_epoch_has_its_own_order_and_each_sample_its_own_moves(tmp_path):
    """Two epochs, two ranks and two workers, over copies of one picture."""
    from common import World

    write_images(tmp_path, {"a": 1, "b": 1})
    for number in range(70):
        shutil.copy(tmp_path / "a/000.png", tmp_path / "ab"[number % 2] / f"copy{number}.png")
    shutil.copy(tmp_path / "a/000.png", tmp_path / "b/000.png")
    orders, batches = [[], []], []
    for rank in range(2):
        flags = ["--data", tmp_path, "--loader", "torch", "--workers", 2, "--batch-size", 32]
        workload = make_workload(*flags, world=World(rank, 2))
        picks = [workload.sampler().training(step)[0] for step in range(1, 5)]
        for step, pick in enumerate(picks):
            orders[step // 2] += pick.indices.tolist()
        batches += [batch["images"] for batch in workload.load("train", picks)]
    assert orders[0] != orders[1] and len(set(orders[0])) == len(set(orders[1])) == 64
    assert len(torch.stack(batches).unique(dim=0)) == 8
    assert all(len(batch.unique(dim=0)) > 10 for batch in batches)  # 16 draws from 50 moves


def test_clutter_is_ignored_and_counted(tmp_path):
    write_images(
        tmp_path, {"train/a": 5, "train/b": 5, "Valid/a": 2, "train/.ipynb_checkpoints": 1}
    )
    write_images(tmp_path, {"train/__MACOSX": 1})
    for name in ".DS_Store", "train/a/._000.jpg", "train/b/notes.txt":
        (tmp_path / name).write_text("not a picture")
    output = ladder("data", tmp_path)
    assert "ignored 5" in output and "10 images to train on, 2 held out, 2 classes" in output


def test_labels_come_from_one_class_map(tmp_path):
    write_images(tmp_path, {"train/a": 3, "train/b": 3, "train/c": 3, "test/b": 1, "test/c": 1})
    assert load(tmp_path, "memory", "val", [Pick(np.arange(2))])[1] == [1, 2]
    write_images(tmp_path, {"test/d": 1})
    with pytest.raises(BadInput, match="class 'd'"):
        make_workload("--data", tmp_path)


def test_class_folders_alone_lose_a_tenth_and_may_include_trains(tmp_path):
    write_images(tmp_path, {"boat": 30, "car": 30, "train": 40})
    facts = make_workload("--data", tmp_path, "--batch-size", 8).facts()
    assert facts == {"train_samples": 90, "val_samples": 10, "classes": ["boat", "car", "train"]}


def test_every_bad_file_is_named_before_training(tmp_path):
    write_images(tmp_path, {"a": 10, "b": 10}, size=(64, 64), suffix=".jpg")
    whole = (tmp_path / "a/001.jpg").read_bytes()
    (tmp_path / "a/001.jpg").write_bytes(whole[: len(whole) // 2])
    Image.new("1", (9000, 9000)).save(tmp_path / "a/huge.png")
    (tmp_path / "a/link").symlink_to("nowhere")
    for number in range(22):
        (tmp_path / f"b/empty{number}.png").touch()
    output = ladder("data", tmp_path, code=2)
    for expected in "25 problem", "001.jpg: image file is truncated", "is empty", "and 5 more":
        assert expected in output
    assert "huge.png: 9000 x 9000 is over" in output and "link to nowhere" in output


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_from_a_small_archive_in_its_layout(name, tmp_path, monkeypatch):
    from torchvision import datasets

    kind = getattr(datasets, name.upper())
    folder, rng = tmp_path / "made" / kind.base_folder, np.random.default_rng(0)
    folder.mkdir(parents=True)
    planes = rng.integers(256, size=(8, 3, 32, 32), dtype=np.uint8)
    labels = [2, 0, 1, 2, 0, 1, 2, 0]

    def write(file, content):
        (folder / file).write_bytes(pickle.dumps(content))
        return md5((folder / file).read_bytes()).hexdigest()

    batch = {
        "data": planes.reshape(8, -1),
        "labels" if name == "cifar10" else "fine_labels": labels,
    }
    for part in "train_list", "test_list":
        monkeypatch.setattr(kind, part, [[f, write(f, batch)] for f, _ in getattr(kind, part)])
    checksum = write(kind.meta["filename"], {kind.meta["key"]: ["ant", "bee", "cat"]})
    monkeypatch.setitem(kind.meta, "md5", checksum)
    with tarfile.open(tmp_path / kind.filename, "w:gz") as archive:
        archive.add(folder, kind.base_folder)
    monkeypatch.setattr(kind, "tgz_md5", md5((tmp_path / kind.filename).read_bytes()).hexdigest())
    monkeypatch.setenv("LADDER_DATA", str(tmp_path))

    pixels, found = load(name, "memory", "val", [Pick(np.arange(8))])
    assert np.array_equal(pixels, planes.transpose(0, 2, 3, 1)) and found == labels
    facts = make_workload("--data", name, "--batch-size", 8).facts()
    assert facts["train_samples"] == 8 * len(kind.train_list)
    assert facts["classes"] == ["ant", "bee", "cat"]


def test_pseudo_makes_what_was_asked_for(tmp_path):
    env = {"LADDER_DATA": tmp_path}
    assert "ladder data pseudo" in ladder("data", "--data", "pseudo", env=env, code=2)
    for images in 300, 40:
        sizes = [
            "--num-images",
            images,
            "--num-classes",
            4,
            "--val-ratio",
            0.25,
            "--image-size",
            48,
        ]
        ladder("data", "pseudo", *sizes, env=env)
    assert "30 images to train on, 10 held out, 4 classes" in ladder(
        "data", "--data", "pseudo", env=env
    )
    assert {Image.open(path).size for path in tmp_path.glob("pseudo/*/*/*.jpg")} == {(48, 48)}
    assert "did not make" in ladder("data", "pseudo", "--out", tmp_path, code=2)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_torchvision_models_have_blocks_and_our_classes(name, pictures):
    workload = make_workload("--data", pictures, "--model", name)
    model = workload.build()
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 3)
    assert len(workload.blocks(model)) >= 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["resnet19"], "Did you mean resnet18"), (["resnet18", "--micro-batch-size", 1], "Raise")],
)
def test_a_model_that_cannot_train_is_refused(flags, message, pictures):
    with pytest.raises(BadInput, match=message):
        make_workload("--data", pictures, "--model", *flags).build()
