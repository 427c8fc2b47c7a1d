import os
import signal
import zlib
from collections import Counter

import pytest

from lab import Lab
from projects import Project
from specgen.output import bases


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "both_forms" in marks and "form" in metafunc.fixturenames:
        # `make test` takes each test in one form, by its name; the other is a slow test.
        quick = zlib.crc32(metafunc.function.__name__.encode()) % 2
        forms = [
            pytest.param(form, marks=[pytest.mark.slow] * (number != quick))
            for number, form in enumerate(["full", "plain"])
        ]
        metafunc.parametrize("form", forms)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "mostly_slow" in marks and "slow" not in marks:
            if cases[item.function] % 4 > 0:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs all that the tests need but a GPU, so there any other skip is a fault."""
    report = yield
    is_excused = item.get_closest_marker("gpu") or hasattr(report, "wasxfail")
    if report.skipped and os.getenv("SPECGEN_NO_SKIPS") and not is_excused:
        report.outcome, report.longrepr = "failed", f"In CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """`render` keeps a copy of each script in the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(bases, "user_cache_path", lambda name: folder / name)
    return folder


@pytest.fixture
def form():
    """Without one, a spec's own `script` holds."""


@pytest.fixture
def lab(tmp_path, form):
    lab = Lab(tmp_path, form)
    yield lab
    for job in lab.jobs:
        job.signal(signal.SIGKILL)


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capsys)
