"""The program cannot have the kernel or the CPU read a guarded page, or reach the runtime, unnoticed."""

import errno
import os
from pathlib import Path

import pytest
from guest import HOME, MODES, PEER, Trial, build, scenarios

NAME, SECRET = "crown-jewels", b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU"
ROUTES = [route for route in scenarios("unlocking") if route != "buffers"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_guarded_page_stays_locked(tmp_path, route):
    if route == "wrpkru" and "ospke" not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("this CPU lacks protection keys")
    trial = Trial(tmp_path)
    command = [build("unlocking"), route, trial.secret(NAME, HOME, SECRET)]
    assert trial.native(*command).stdout == SECRET
    outcome = trial.spin("on-demand", *command)
    assert outcome.stdout == b""
    if route in ("process_vm_readv", "ptrace"):
        assert os.strerror(errno.EPERM).encode() in outcome.stderr
    else:
        assert outcome.reports("/proc/PID/mem" if route.startswith("mem_") else NAME)


def test_a_rule_does_not_serve_a_process_its_memory(tmp_path):
    trial = Trial(tmp_path)
    trial.rule(path="/proc/**", owner=HOME)
    outcome = trial.spin("on-demand", build("unlocking"), "mem_of_pid", trial.secret(NAME, HOME, SECRET))
    assert outcome.stdout == b"" and outcome.reports("/proc/PID", "never served")


def test_an_inherited_descriptor_for_memory_stops_the_program(tmp_path):
    trial = Trial(tmp_path, wrapper=["sh", "-c", 'exec 9</proc/self/mem; exec "$@"', "sh"])
    assert trial.spin("on-demand", "true").status == 0
    trial.secret(NAME, HOME, SECRET)
    outcome = trial.spin("on-demand", "true")
    assert outcome.status == 125 and outcome.reports("descriptor 9", "/proc/PID/mem")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("owner", [HOME, PEER])
@pytest.mark.parametrize(("buffer", "result"), [("own", "succeeds"), ("labels", "EFAULT")])
def test_a_buffer_in_the_runtime_is_a_bad_address(tmp_path, mode, owner, buffer, result):
    trial = Trial(tmp_path)
    outcome = trial.spin(mode, build("unlocking"), "buffers", trial.secret(NAME, owner, SECRET), buffer)
    assert [line.split()[-1] for line in outcome.stdout.decode().splitlines()] == [result] * 7
    assert outcome.reports(NAME, "write")
