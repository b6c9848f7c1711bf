"""The aids that CONTRIBUTING.md describes."""

import re

import pytest
from guest import HOME, MODES, SPIN, Trial

GDB_SCRIPT = SPIN.parents[2] / "scripts/spin.gdb"


@pytest.fixture
def trial(tmp_path):
    trial = Trial(tmp_path)
    trial.secret("s", HOME, b"secret")
    return trial


def test_translations_are_listed_for_the_function_that_is_named_alone(trial):
    options = ["--policy", trial.policy(), *MODES["always"], "--list-translations", "getenv"]
    outcome = trial.native(SPIN, *options, "--", "/bin/echo", "hello")
    places = re.findall(rb"spin: translated (\S+) .*:\n +[0-9a-f]+  \w+", outcome.stderr)
    assert outcome.stdout == b"hello\n" and places and all(b"getenv" in place for place in places)


@pytest.mark.parametrize("trick", ["stubs", "fast-path", "fast-names", "stat-cache", "scan-skipping"])
def test_a_program_behaves_the_same_without_a_trick(trial, trick):
    command = ["sh", "-c", "for _ in $(seq 40); do read line < /etc/passwd; echo $line; done"]
    outcome = trial.native(SPIN, "--policy", trial.policy(), "--without", trick, "--", *command)
    assert outcome.behaviour == trial.native(*command).behaviour


def test_gdb_gets_past_breakpoints_and_names_the_programs_functions(trial):
    commands = ["run", "guest", "info address getenv"]
    gdb = ["gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", "-x", GDB_SCRIPT]
    spin = [SPIN, "--policy", trial.policy(), "--", "sh", "-c", "echo started; kill -USR1 $$"]
    said = trial.native(*gdb, *(f"-ex={it}" for it in commands), "--args", *spin).stdout
    assert b"started" in said and re.search(
        rb'Symbol "getenv" is [\w ]*at (address )?0x[0-9a-f]{1,11}\b', said
    ), said
