"""Which tests run, and on how many cores. conftest.py hands these hooks to pytest."""

import pytest

from helpers import ROOT
from practice import SUBMITTED

ON_REQUEST = ("appendix", "gpu", "pages", "slow", "slurm")


def slow(*values):
    """A row for parametrize that repeats another's case, and so waits for `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def smoke(*values):
    """A row for parametrize that `make smoke` runs too."""
    return pytest.param(*values, marks=pytest.mark.smoke)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """A bare `pytest` uses two cores, if pytest-xdist is installed."""
    option = config.option
    if not hasattr(option, "numprocesses") or hasattr(config, "workerinput"):
        return
    narrowed = option.file_or_dir or option.markexpr or option.keyword
    debugging = option.usepdb or option.capture == "no"
    if option.numprocesses is None and not narrowed and not debugging:
        option.numprocesses, option.dist = 2, "worksteal"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Without -m, leave out what needs a scheduler, an engine, a GPU or a download.

    They stay if nothing else was asked for, as in `pytest tests/test_slurm.py`.
    """
    special = [item for item in items if any(map(item.get_closest_marker, ON_REQUEST))]
    if not config.option.markexpr and len(special) < len(items):
        config.hook.pytest_deselected(items=special)
        items[:] = [item for item in items if item not in special]


def declared_job_files(item):
    return [name for mark in item.iter_markers("job_file") for name in mark.args]


def pytest_report_collectionfinish(config, items):
    if config.option.collectonly:
        return sorted({f"submits {name}" for item in items for name in declared_job_files(item)})
    return []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    for name in declared_job_files(item):
        assert ROOT / name in SUBMITTED, f"the test declares {name}, but has not submitted it"
    return result
