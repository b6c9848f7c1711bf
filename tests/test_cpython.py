"""CPython's own tests pass under Spin wherever they pass natively, but for those that the docs list."""

import functools
import json
import re
from pathlib import Path

import pytest
from guest import HOME, PEER, SOURCES, Trial

PYTHON = "/usr/bin/python3"
PAGE = Path(__file__).parent.parent / "docs/compatibility.md"
EXCEPTIONS = set(re.findall(r"`(test_\w+\.\w+\.test\w*)`", PAGE.read_text()))

QUICK = ["os", "posix", "mmap", "select", "epoll", "fcntl"]
SLOW = ["signal", "socket", "subprocess", "threading"]
long = functools.partial(pytest.param, marks=pytest.mark.long)
# Each with the owner of the policy's secret. If that is home, threads wait on copies of their buffers.
RUNS = [
    *[(suite, "on-demand", PEER) for suite in QUICK],
    ("fcntl", "always", PEER),
    *[long(suite, "on-demand", PEER) for suite in SLOW],
    *[long(suite, "on-demand", HOME) for suite in ["os", "socket", "threading"]],
    *[long(suite, "always", PEER) for suite in ["posix", "mmap", "epoll"]],
]

# A network with only loopback, and a PID namespace that takes stray children with it.
ISOLATE = """
ip link set lo up || exit
[ ! -e /dev/vsock ] || mount --bind /dev/null /dev/vsock || exit
"$@"
"""
WRAPPER = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", ISOLATE, "sh"]


def run_suite(trial, run, suite):
    report = trial.directory / "report.json"
    report.unlink(missing_ok=True)
    outcome = run(PYTHON, SOURCES / "cpython.py", f"test_{suite}", report)
    assert outcome.status == 0, outcome.stderr.decode()
    return json.loads(report.read_text())


@pytest.mark.parametrize(("suite", "mode", "owner"), RUNS)
@pytest.mark.sampled
def test_suite(tmp_path, suite, mode, owner):
    trial = Trial(tmp_path, wrapper=WRAPPER, timeout=900)
    trial.secret("key", owner, b"not read by any test")
    trial.rule(path=tmp_path / "pinned/**", owner=PEER)

    native = run_suite(trial, trial.native, suite)
    passing = {name for name, problems in native.items() if not problems}
    assert len(passing) > len(native) / 3

    spun = run_suite(trial, lambda *command: trial.spin(mode, *command), suite)
    differences = {name: spun[name] for name in passing if spun[name]}
    unlisted = [f"{name}: {why[-1]}" for name, why in differences.items() if name not in EXCEPTIONS]
    assert not unlisted, "\n".join(unlisted)
    assert EXCEPTIONS & passing <= differences.keys(), f"{PAGE.name} lists a case that passes"
