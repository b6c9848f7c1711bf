"""Fixtures that own the hosts and daemons. A failed test shows their logs, and keeps them with its trace."""

import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from lab import Deployment, Lab


def pytest_configure():
    """A shell ignores these in a background job, and every program that a test starts would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("long"):
            if counts[item.function] % 3:
                item.add_marker("long")
            counts[item.function] += 1


@pytest.fixture
def lab():
    """The hosts `lab.cdn` and `lab.customer`, fresh for each test."""
    with Lab() as lab:
        yield lab


@pytest.fixture
def deploy(lab):
    """Starts Spry on every host, under the policy given as text."""

    def deploy(policy, **options):
        deployment = Deployment(lab, policy)
        deployment.serve(**options)
        return deployment

    return deploy


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    lab = getattr(item, "funcargs", {}).get("lab")
    if report.failed and isinstance(lab, Lab) and lab.directory.exists():
        kept = Path(tempfile.mkdtemp(prefix="spin-failure-"))
        for path in sorted([*lab.directory.glob("*.log"), *lab.directory.glob("*.jsonl")]):
            tail = path.read_text(errors="replace").splitlines()[-20:]
            report.sections.append((shutil.copy(path, kept), "\n".join(tail)))
    return report
