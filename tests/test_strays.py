"""A stray write cannot change the runtime's memory. test_emulated.py runs these with protection keys."""

import errno
import platform
import re
from pathlib import Path

import pytest
from guest import HOME, MODES, PEER, Trial, build, scenarios

SECRET = b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU"
KERNEL = [int(number) for number in re.findall(r"\d+", platform.release())[:2]]
HAS_KEYS = "ospke" in Path("/proc/cpuinfo").read_text().split() and KERNEL >= [6, 12]


def owner(scenario):
    return PEER if scenario == "far" else HOME


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scenario", scenarios("strays"))
def test_a_stray_write_faults_or_ends_the_process(tmp_path, mode, scenario):
    if mode == "on-demand" and not HAS_KEYS:
        pytest.skip("this host lacks protection keys")
    trial = Trial(tmp_path)
    # A copy of an argument or a variable in a frame would keep the twin tracked. `far` is not sought.
    trial.wrapper = ["env", "-i"]
    outcome = trial.spin(mode, build("strays"), scenario, trial.secret("data", owner(scenario), SECRET))
    if mode == "always" and scenario != "labels_by_string":
        # Translated code finds out just after the store.
        assert (outcome.status, outcome.stdout) == (125, b"") and outcome.reports("Spin's own memory")
    else:
        assert (outcome.status, outcome.stdout) == (errno.EACCES, b"faulted\n")
