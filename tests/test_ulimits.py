"""A program's resource limits bind the program as they do natively, and never the runtime."""

from pathlib import Path

import pytest
from guest import HOME, PEER, SPIN, Trial, build
from test_travel import agree, command

SCENARIOS = ["address_space", "data", "small_stack", "no_file_size", "no_processes", "raising"]


@pytest.fixture
def trial(tmp_path: Path) -> Trial:
    return Trial(tmp_path)


@pytest.mark.parametrize("owner", [PEER, HOME])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_limit_that_the_program_sets(trial: Trial, scenario: str, owner: str) -> None:
    outcome = agree(trial, "on-demand", *command(trial, owner, "ulimits", scenario))
    assert (outcome.visits(PEER) > 0) == (owner == PEER)


@pytest.mark.parametrize("option", ["-v 262144", "-d 16384", "-f 0", "-s 64"])
def test_a_shell_runs_a_command_under_a_limit(trial: Trial, option: str) -> None:
    outcome = agree(trial, "on-demand", "sh", "-c", f"ulimit {option}; exec /bin/echo hello")
    assert outcome.stdout == b"hello\n"


def test_a_soft_limit_that_spin_inherits_is_the_programs(trial: Trial) -> None:
    trial.wrapper = ["prlimit", f"--as={4 << 30}:"]
    script = "ulimit -v; dd if=/dev/zero of=/dev/null bs=5G count=1 2>&-; echo $?"
    assert agree(trial, "on-demand", "sh", "-c", script).stdout == b"4194304\n1\n"


def test_a_hard_limit_that_spin_cannot_raise_is_named(trial: Trial) -> None:
    unprivileged = ["setpriv", "--bounding-set=-sys_resource", "prlimit", f"--as={4 << 30}"]
    outcome = trial.native(*unprivileged, SPIN, "--policy", trial.policy(), "--", "true")
    assert outcome.status == 125 and outcome.reports("ulimit -v")


def test_the_runtime_says_when_it_is_out_of_memory(trial: Trial) -> None:
    outcome = trial.spin("on-demand", build("travel/ulimits"), "starved")
    assert outcome.status == 125 and outcome.reports("out of memory", "ulimit -v")
