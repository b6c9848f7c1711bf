"""What a summary's `resident` functions allocate stays with the secret's owner, labelled or not.

Each control has the same summary, without the heap.
"""

import errno
import re

import pytest
from guest import HOME, MODES, PEER, Trial, build
from test_branches import without_noise
from test_deltas import differences, observe

from lab import Search, policy
from lab.deployment import CAPTURE

SUMMARY = """
version: 1
why: Only a count leaves.
functions:
  - { symbol: [parse, count, load], branches: true, resident: true }
  - { symbol: prune, resident: true, postpone: true }
"""
CONTROL = re.sub(r", resident: true(, postpone: true)?", "", SUMMARY)
SECRETS = [b"print(31 * figs + 7); exit(plum)", b"WHILE (Z < 9) { Z++; QUINCE(Z) }"]


@pytest.fixture
def run(tmp_path):
    trial = Trial(tmp_path)
    trial.branches = "secret"

    def run(
        scenario, owner, mode="on-demand", summary=SUMMARY, second=lambda trial: trial.file("number", b"42\n")
    ):
        trial.file("toy.yaml", summary.encode())
        trial.secrets, trial.rules = {}, []
        path = trial.secret("program", owner, SECRETS[0], release="./toy.yaml")
        command = [build("resident"), scenario, path, second(trial)]
        return trial.native(*command), trial.spin(mode, *command)

    return run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("owner", [PEER, HOME])
@pytest.mark.parametrize(
    "scenario", ["walk", "postpone", "read_at_home", "free_outside", "overwritten_pointer"]
)
def test_the_program_behaves_as_natively(run, scenario, owner, mode):
    native, spun = run(scenario, owner, mode)
    assert native.status == 0 and spun.behaviour == native.behaviour


def test_a_postponed_call_takes_no_trip(run):
    eager = SUMMARY.replace("postpone: true", "postpone: false")
    visits = [run("postpone", PEER, summary=summary)[1].visits(PEER) for summary in (SUMMARY, eager)]
    assert visits[1] == visits[0] + 3


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_a_system_call_lets_none_of_it_out(run, owner):
    spun = run("print", owner)[1]
    assert (spun.status, spun.stdout) == (errno.EACCES, b"parsed\n") and spun.reports("resident heap")
    assert run("print", owner, summary=CONTROL)[1].stdout == b"parsed\n" + SECRETS[0]


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_its_pages_cannot_be_remapped(run, owner):
    native, spun = run("protect", owner)
    assert (native.status, spun.status) == (0, errno.EACCES) and spun.reports("mprotect", "resident heap")


@pytest.mark.parametrize(("first", "other"), [(HOME, PEER), (PEER, HOME), (PEER, PEER)])
def test_it_takes_the_secrets_of_one_owner(run, first, other):
    def second(trial):
        return trial.secret("other", other, SECRETS[1], release="./toy.yaml")

    native, spun = run("two_owners", first, second=second)
    if first == other:
        assert spun.behaviour == native.behaviour
    else:
        assert spun.status == errno.EACCES and spun.reports("a process of its own")


def test_a_file_that_a_rule_names_can_be_read_into_it_from_afar(run):
    def second(trial):
        trial.rule(path=(path := trial.file("number", b"42\n")), owner=HOME)
        return path

    native, spun = run("read_at_home", PEER, second=second)
    assert native.status == 0 and spun.behaviour == native.behaviour


@pytest.mark.parametrize("summary", [SUMMARY, CONTROL], ids=["resident", "control"])
def test_home_gets_the_same_messages_for_two_programs(lab, deploy, summary):
    (lab.directory / "toy.yaml").write_text(summary)
    path = lab.customer.private / "program"
    rules = f"""secrets:
      program: {{ owner: customer, visits: process, release: [./toy.yaml] }}\nresources:
      - {{ path: {path}, owner: customer, secret: program }}"""
    deployment = deploy(policy(lab, rules), capture=True)
    command = [build("resident"), "postpone", path]
    _, first, second, again = (observe(lab, deployment, path, text, *command) for text in SECRETS * 2)
    found = without_noise(differences(first[1], second[1]), differences(first[1], again[1]))
    assert first[0].stdout == second[0].stdout == "parsed\n0\n0\n0\n30\n"
    is_found = bool(Search({"program": SECRETS[1]}).in_files([lab.cdn.file(CAPTURE)]))
    assert (bool(found), is_found) == (summary == CONTROL,) * 2
