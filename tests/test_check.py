"""`ladder check`: each broken script has its finding, and each sound one has none."""

import json
import os
import re
import select
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest

from helpers import ROOT, Job, needs, shell, wait_until
from suites import slow

SCRIPTS = Path(__file__).parent / "check_scripts"
CLINIC = ROOT / "04_ddp" / "clinic"
ANSWERS = re.findall(
    r"\[(case_\d\.py)\].*?Answer: ([\w-]+).*?```diff\n(.*?)```",
    (CLINIC / "README.md").read_text(),
    re.S,
)
SAMPLES = ["same-samples", "missed-samples", "same-order"]


@pytest.fixture(autouse=True)
def in_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(*words, before=""):
    return Job(ROOT / "ladder/__main__.py", "check", *words, before=before)


def check(script, *arguments, flags=(), code=None):
    job = start("--json", *flags, "--", script, *arguments, before=QUIET).wait(400)
    assert job.output.startswith("{"), job.output
    report = json.loads(job.output)
    report["ids"] = [finding["id"] for finding in report["findings"]]
    assert job.codes == [int(bool(report["ids"])) if code is None else code], job.output
    return report


QUIET = "import ladder.check.launch as launch; launch.NEWS_SECONDS = 1000"


def edited(edits):
    """plain.py with some of its text replaced. Further lines get the first one's indentation."""
    text = (SCRIPTS / "plain.py").read_text()
    for old, new in edits.items():
        (indent,) = re.findall(rf"^( *).*{re.escape(old)}", text, re.M)
        text = text.replace(old, new.replace("\n", f"\n{indent}"))
    Path("train.py").write_text(text)
    return "train.py"


def line(text, script="train.py"):
    lines = Path(script).read_text().splitlines()
    return f"{script}:{next(n for n, found in enumerate(lines, 1) if text in found)}"


BLAMED = {
    "weights-differ": ["F.cross_entropy(model(inputs)"],
    "same-order": ["in loader:"],
    "same-samples": ["loader = DataLoader"],
    "missed-samples": ["loader = DataLoader"],
    "same-file": ["torch.save"],
    "unequal-collectives": ["dist.all_reduce", "loss.backward"],
    "no-process-group": ["optimizer.step"],
}


def test_the_clinic_has_a_case_for_every_finding():
    assert sorted(id for _, id, _ in ANSWERS) == sorted(BLAMED)


@pytest.mark.parametrize(("case", "id", "diff"), ANSWERS, ids=[id for _, id, _ in ANSWERS])
def test_a_case_has_its_finding_and_the_pages_answer_mends_it(case, id, diff):
    for name in case, "toy.py":
        shutil.copy(CLINIC / name, name)
    (finding,) = check(case)["findings"]
    assert (finding["id"], finding["lines"]) == (id, [line(text, case) for text in BLAMED[id]])
    page, _, anchor = finding["chapter"].partition("#")
    headings = re.findall(r"^#+ (.*)", (ROOT / page).read_text().lower(), re.M)
    assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]

    old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", diff, re.M)) for sign in "-+")
    Path(case).write_text(Path(case).read_text().replace(old, new))
    mended = check(case)
    assert (mended["ids"], mended["unchecked"]) == ([], [])
    assert sorted(path.name for path in Path().iterdir()) == [case, "toy.py"]


def test_the_page_shows_what_the_command_prints(monkeypatch):
    monkeypatch.chdir(ROOT)
    job = start("--steps", 100, "--", "04_ddp/clinic/case_1.py", before=QUIET).wait()
    assert job.codes == [1] and job.output in (CLINIC / "README.md").read_text(), job.output


NO_DDP = {"ddp = DistributedDataParallel(model)": "ddp = model"}
BY_HAND = NO_DDP | {
    "loss.backward()": "loss.backward()\nfor p in model.parameters(): dist.all_reduce(p.grad)"
}
SEEDED = {"model = nn.Linear": "torch.manual_seed(0)\nmodel = nn.Linear"}
NO_SET_EPOCH = {"sampler.set_epoch(epoch)": "pass"}
ENDLESS = {"optimizer.zero_grad()": "optimizer.zero_grad(); __import__('time').sleep(0.01)"}
LONG = ENDLESS | {"randn(101, 4": "randn(200_001, 4"}
UNEVEN = {
    "sampler = DistributedSampler(data)": "sampler = list(range(rank, len(data), world))",
    "DataLoader(data, 8,": "DataLoader(data, 10,",
    "sampler.set_epoch(epoch)": "__import__('random').shuffle(sampler)",
}
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        order = torch.randperm(96, generator=torch.Generator().manual_seed(epoch))
        return (data[index] for index in order[SHARE])
loader = DataLoader(Stream(), 8)
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
mesh = dist.init_device_mesh("cpu", (world,))
ddp = model = nn.Sequential(fully_shard(nn.Linear(4, 4), mesh=mesh), nn.Linear(4, 1))
"""
SOUND = {
    "chores": {
        "DataLoader(data, 8,": "DataLoader(data, 4, drop_last=True,",
        "# before training": (
            "held_out, log = DataLoader(data, 16), open('all.log', 'a')\n"
            "mean = sum(x.sum() for x, _ in DataLoader(data, 16))"
        ),
        "sampler.set_epoch(epoch)": "next(iter(loader))\nsampler.set_epoch(epoch)",
        "for x, y in loader:": "for number, (x, y) in enumerate(loader):",
        "loss = (ddp": "ddp.require_backward_grad_sync = number % 2 == 1\nloss = (ddp",
        "optimizer.step()": "if number % 2 == 0: continue\noptimizer.step()",
        "# after an epoch": (
            "scores = [model(x) for x, _ in held_out]\n"
            "print(epoch, file=open(f'rank{rank}.log', 'w'))\n"
            "if rank == 0: print(epoch, file=log); torch.save(model.state_dict(), 'model.pt')"
        ),
    },
    "by hand": BY_HAND | SEEDED,
    "weights averaged after the step": NO_DDP
    | SEEDED
    | {
        "optimizer.step()": (
            "optimizer.step()\nfor p in model.parameters(): dist.all_reduce(p.data.div_(world))"
        )
    },
    "sharded optimizer": {
        "torch.optim.SGD(model.parameters(),": "Zero(model.parameters(), torch.optim.Adam,",
        "model = nn.": "Zero = torch.distributed.optim.ZeroRedundancyOptimizer\nmodel = nn.",
        "import os": "import os, torch.distributed.optim",
    },
    "uneven under join": UNEVEN
    | {"for x, y in loader:": "with ddp.join():\n  for x, y in loader:"},
    "a split by indices": {
        "sampler = DistributedSampler(data)": (
            "sampler = torch.utils.data.SubsetRandomSampler(range(rank, 50, world))"
        ),
        "# after an epoch": "list(DataLoader(data, 8, sampler=range(50, 101)))",
    }
    | NO_SET_EPOCH,
    "long epochs, persistent workers": LONG
    | {"sampler=sampler": "sampler=sampler, num_workers=1, persistent_workers=True"},
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_passes_every_check(name):
    report = check(edited(SOUND[name]))
    assert (report["ids"], report["unchecked"]) == ([], []), report


UNCHECKED = {
    "own shards": (
        {
            "sampler = DistributedSampler(data)": "data = TensorDataset(*data[rank:100:world])",
            "sampler=sampler": "shuffle=True",
        }
        | NO_SET_EPOCH,
        SAMPLES[:2],
    ),
    "one batch, cut up by hand": (
        {
            "sampler=sampler": "shuffle=True, generator=torch.Generator().manual_seed(0)",
            "ddp(x) - y": "ddp(x[rank::world]) - y[rank::world]",
        },
        SAMPLES[:2],
    ),
    "with replacement": (
        {"sampler=sampler": "sampler=torch.utils.data.WeightedRandomSampler([1] * 101, 48)"},
        SAMPLES[:2],
    ),
    "a stream": ({"# before training": STREAM.replace("SHARE", "rank::world")}, SAMPLES[:2]),
    "no loader": (
        {"in loader:": "in [data[torch.randint(101, (8,))] for _ in range(4)]:"},
        SAMPLES,
    ),
    "one epoch": ({"range(3)": "range(1)"}, ["same-order"]),
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_what_cannot_be_told_is_unchecked_and_no_finding(name):
    edits, unchecked = UNCHECKED[name]
    report = check(edited(edits))
    assert (report["ids"], report["unchecked"]) == ([], unchecked), report


BROKEN = {
    "by hand, unseeded": (BY_HAND, "weights-differ", "before the first step"),
    "a second model": (
        {
            "# before training": (
                "torch.manual_seed(0); head = nn.Linear(1, 1)\n"
                "other = torch.optim.SGD(head.parameters(), lr=0.01)"
            ),
            "ddp(x)": "head(ddp(x))",
            "optimizer.step()": "optimizer.step(); other.step(); other.zero_grad()",
        },
        "weights-differ",
        "DDP does not know Linear#2.",
    ),
    "FSDP leaves a layer out": (
        SEEDED | {"ddp = DistributedDataParallel(model)": SHARDED},
        "weights-differ",
        "Sequential.1.",
    ),
    "no sampler": ({"sampler=sampler": "shuffle=True"}, "same-samples", "101 of 101"),
    "a whole stream each": (
        {"# before training": STREAM.replace("SHARE", ":")},
        "same-samples",
        "same input",
    ),
    "no loader, one seed": (
        SEEDED | {"in loader:": "in [data[torch.randint(101, (8,))] for _ in range(4)]:"},
        "same-samples",
        "same input",
    ),
    "no loader, one seed, out of step": (
        SEEDED
        | {
            "# before training": "if rank == 0: torch.randint(101, (8,))",
            "in loader:": "in [data[torch.randint(101, (8,))] for _ in range(4)]:",
        },
        "same-samples",
        "same input",
    ),
    "divided twice": (
        {"sampler = D": "data = torch.utils.data.Subset(data, range(rank, 100, 2))\nsampler = D"},
        "missed-samples",
        "50 of 100",
    ),
    "unseeded data, too many parts": (
        {
            "manual_seed(0)": "manual_seed(rank)",
            "DistributedSampler(data)": "DistributedSampler(data, 4, rank)",
        },
        "missed-samples",
        "50 of 101",
    ),
    "long epochs": (LONG | NO_SET_EPOCH, "same-order", "set_epoch"),
    "one log": (
        {"# after an epoch": "print(loss, file=open('log.csv', 'a'))"},
        "same-file",
        "log.csv",
    ),
    "a rank leaves": (
        {"dist.barrier()": "if rank == 0: dist.barrier()"},
        "unequal-collectives",
        "ended on rank 1",
    ),
    "a rank exits": (
        {"# after an epoch": "if rank == 0: raise SystemExit"},
        "unequal-collectives",
        "ended on rank 0",
    ),
    "uneven": (UNEVEN, "unequal-collectives", "6 and 5 batches"),
    "uneven and long": (UNEVEN | LONG, "unequal-collectives", "10001 and 10000 batches"),
    "two groups": (
        {"# after training": "other = dist.new_group()\nif rank == 0: dist.barrier(other)"},
        "unequal-collectives",
        "Every rank waits",
    ),
    "groups of one": (
        {'group("gloo")': 'group("gloo", rank=0, world_size=1)'},
        "no-process-group",
        "a group of one",
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_script_has_one_finding(name):
    edits, id, words = BROKEN[name]
    report = check(edited(edits))
    assert report["ids"] == [id] and words in str(report["findings"]), report


def test_the_local_rank_is_wrong_only_on_several_nodes():
    script = edited(
        {
            "DistributedSampler(data)": "DistributedSampler(data, world, local_rank)",
            "# after training": "if local_rank == 0: torch.save({}, 'model.pt')",
        }
    )
    assert check(script, flags=["--ranks", 3])["ids"] == []
    assert check(script, flags=["--nodes", 2])["ids"] == ["same-samples", "same-file"]


def test_a_slow_rank_is_not_a_hung_one():
    """Rank 0 stands still for longer than the wait that proves a hang between two groups."""
    script = edited({"# after training": "if rank == 0: __import__('time').sleep(13)"})
    assert check(script)["unchecked"] == []


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"# after an epoch": "if rank == 1: {}['oops']"}, "KeyError: 'oops'"),
        ({"# after an epoch": "if rank == 1: os.kill(os.getpid(), 9)"}, "SIGKILL"),
        ({"range(3)": "range(0)"}, "no optimizer step"),
        (NO_DDP | SEEDED | {"loss.backward()": "(0 * loss).backward()"}, "gradient was zero"),
        ({"lr=0.01": "lr=0"}, "no weight ever changed"),
        ({'group("gloo")': 'group("gloo", world_size=4)'}, "Pass --ranks 4"),
        ({"import os": "import os; os.environ['SLURM_PROCID']"}, "Pass --slurm"),
    ],
)
def test_a_run_that_proves_nothing_exits_2(edits, words):
    report = check(edited(edits), code=2)
    assert report["ids"] == [] and words in report["error"], report


def test_a_script_for_srun_with_a_common_of_its_own_and_no_network():
    Path("common.py").write_text("MINE = True")
    first = (
        "import os, sys, common\n"
        "assert common.MINE and sys.argv[1:] == ['--json', os.environ['SLURM_LOCALID']]\n"
        "assert (os.environ['WANDB_MODE'], os.environ['HF_HUB_OFFLINE']) == ('offline', '1')"
    )
    script = edited({"import os": first})
    assert check(script, "--json", "{local_rank}", flags=["--slurm"])["unchecked"] == []


@pytest.mark.parametrize("method", ["fork", slow("spawn")])
def test_a_script_for_gpus_that_starts_its_own_ranks(method):
    with socket.create_server(("127.0.0.1", 0)) as real_job:
        address = f"tcp://127.0.0.1:{real_job.getsockname()[1]}"
        report = check(SCRIPTS / "on_gpus.py", method, address, flags=["--cpu"])
        assert select.select([real_job], [], [], 0)[0] == [], "a rank called the real job"
    assert (report["ids"], report["unchecked"], report["error"]) == (["same-order"], [], None)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("chapter", ["04_ddp", slow("05_fsdp")])
def test_the_books_minimal_scripts_pass_every_check(chapter):
    report = check(ROOT / chapter / "minimal.py", "--epochs", 3, "--checkpoint", "saved")
    assert (report["ids"], report["unchecked"]) == ([], []) and not Path("saved").exists()


@pytest.mark.parametrize("chapter", [slow("04_ddp"), "05_fsdp"])
def test_the_books_train_scripts_have_no_finding(chapter, jobs):
    report = check(ROOT / chapter / "train.py", *jobs["images"], "--steps", 6, "--out", "run")
    assert (report["ids"], report["unchecked"]) == ([], SAMPLES) and not Path("run").exists()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_the_users_files_are_unchanged_and_the_script_sees_its_own_changes():
    needs("safetensors")
    names = ["a.pt", "b.safetensors", "c.npy", "log.txt", *(f"{name}.txt" for name in "defghij")]
    for name in *names, *(f"step-{n}/deep/k.txt" for n in (1, 2)), "step-3/m.txt":
        Path("kept", name).parent.mkdir(parents=True, exist_ok=True)
        Path("kept", name).write_text("old")
    Path("link").symlink_to("kept")
    shutil.copy(SCRIPTS / "destructive.py", "destructive.py")
    script = edited({"# after training": "if rank == 0: import destructive"})
    before = contents(".")
    report = check(script)
    assert report["unchecked"] == [] and "Did not run `rm -r kept/step-3`" in report["watched"]
    assert contents(".") == before

    assert Job("destructive.py").wait().codes == [0]
    assert not any(contents(".").get(Path("kept", name)) == b"old" for name in names[:7])


def test_a_write_that_cannot_be_redirected_is_refused():
    Path("model.pt").write_text("old")
    script = edited({"# before training": "__import__('io').FileIO('model.pt', 'w')"})
    assert "cannot redirect" in check(script, code=2)["error"]
    assert Path("model.pt").read_text() == "old"


def running(marker):
    """The live processes that work in this folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == marker:
                found.append(process.name)
        except OSError:
            continue
    return found


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "timeout"])
def test_no_process_is_left_behind(end, tmp_path):
    (tmp_path / "marker").mkdir()
    (tmp_path / "tmp").mkdir()
    stuck = (
        "os.chdir('marker')\n"
        "__import__('subprocess').Popen(['sleep', '600'], start_new_session=True).wait()"
    )
    script = edited({"# before training": stuck})
    before = f"import tempfile; tempfile.tempdir = {str(tmp_path / 'tmp')!r}"
    if end == "timeout":
        job = start("--timeout", 1, "--", script, before=before).wait()
        assert job.codes == [2] and "--timeout ran out" in job.output
    else:
        # Tests that run in the background inherit an ignored SIGINT. A terminal's command does not.
        before += "; import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        job = start("--", script, before=before)
        wait_until(lambda: len(running(tmp_path / "marker")) == 4)
        os.kill(job.ranks[0].pid, end)
        job.wait(60)  # long before --timeout would end it
    wait_until(lambda: not running(tmp_path / "marker"), 60)
    assert end == signal.SIGKILL or not list((tmp_path / "tmp").glob("ladder-check-*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "absent.py"], "there is no script absent.py"),
        (["--", "torchrun", "train.py"], "starts the ranks itself"),
        (["--ranks", 1, "--", "train.py"], "2 or more"),
        ([], "name the script"),
    ],
)
def test_bad_input_is_explained(words, message):
    job = start(*words).wait()
    assert job.codes == [2] and message in job.output and "Traceback" not in job.output


@pytest.mark.slow
def test_it_works_from_a_wheel_in_the_users_folder(tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    shell(*pip, "install", "--no-deps", "--target", tmp_path / "site-packages", ROOT)
    Path("common.py").write_text("")
    script = edited(
        NO_SET_EPOCH | {"import os": "import os, ladder; assert 'site-' in ladder.__file__"}
    )
    env = {"PYTHONPATH": tmp_path / "site-packages"}
    output = shell(tmp_path / "site-packages/bin/ladder", "check", "--", script, env=env, code=1)
    assert "Found: same-order." in output and line("in loader") in output
