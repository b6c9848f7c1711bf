"""What a call has copied by branching stays in its domain, even if the call does not simply return.

Each control has the same summary and `branches: public`, which lets the process leave during the call.
"""

import errno
import functools
import os
import subprocess

import pytest
from guest import HOME, MODES, PEER, SOURCES, Trial, build, scenarios
from test_branches import STOPPED, without_noise
from test_deltas import differences, observe

from lab import Deployment, Lab, Search, policy
from lab.deployment import CAPTURE

SUMMARY = "version: 1\nwhy: It returns nothing.\nfunctions: { symbol: copy, branches: true }\n"
RESIDENT = SUMMARY.replace("branches: true", "branches: true, resident: true")
RULES = """
secrets:
  data: { owner: customer, visits: process, release: [./copy.yaml] }
  open: { owner: customer, visits: process, release: [./copy.yaml], branches: public }
  ours: { owner: cdn, release: [./copy.yaml] }
  ours-open: { owner: cdn, release: [./copy.yaml], branches: public }
  other: { owner: cdn }
resources:
  - { path: /run/cdn/other, owner: cdn, secret: other }
  - { path: /run/customer/data, owner: customer, secret: data }
  - { path: /run/customer/open, owner: customer, secret: open }
  - { path: /run/customer/plain, owner: customer, access: migrate, write: true }
  - { path: /run/cdn/ours, owner: cdn, secret: ours }
  - { path: /run/cdn/ours-open, owner: cdn, secret: ours-open }
"""
SECRETS = [b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU", b"ebY1uN0aG7hJ5kC3xW8dM2pV6zT4rQ9s"]
OTHER_FILES = ["/run/cdn/plain", "/run/customer/plain", "/run/cdn/other"]
RUNS, STOPS, RACES = (scenarios("traces", kind) for kind in ("RUNS", "STOPS", "RACES"))
JUMPS = ["long_jump_in_a_coroutine", "long_jump_to_a_coroutine"]
AT_HOME = {
    "visits_inside": STOPPED,
    "another_thread_visits": 0,
    "a_child_visits": STOPPED,
    "visits_after_a_jump": 0,
    "visits_after_a_handler": 0,
    "calls_in_a_handler": 0,
}


@functools.cache
def guest():
    thrower = build("repeatable").with_name("thrower.o")
    subprocess.run(["c++", "-c", "-o", thrower, SOURCES / "thrower.cc"], check=True, timeout=60)
    return build("traces", libraries=(thrower, "-lstdc++", "-U_FORTIFY_SOURCE"))


def deployed(summary):
    with Lab() as lab:
        (lab.directory / "copy.yaml").write_text(summary)
        deployment = Deployment(lab, policy(lab, RULES))
        deployment.serve(capture=True)
        lab.cdn.file("/run/cdn/plain").write_text("home's\n")
        lab.customer.file("/run/customer/plain").write_text("the peer's\n")
        for name in ("ours", "ours-open", "other"):
            lab.cdn.file(f"/run/cdn/{name}").write_bytes(SECRETS[0][::-1])
        for name in ("data", "open"):
            lab.customer.file(f"/run/customer/{name}").write_bytes(SECRETS[0])
        # The customer asks for a program's files only once.
        lab.cdn.run(*deployment.spin(), guest(), "structures", "/run/customer/data")
        yield lab, deployment


@pytest.fixture(scope="module")
def site():
    yield from deployed(SUMMARY)


@pytest.fixture(scope="module")
def resident_site():
    """With a resident heap, erasing the frames does not show how deep they went."""
    yield from deployed(RESIDENT)


def receives(site, host, secret, scenario, path):
    """Gives a scenario's result, and whether a host has been sent a secret meanwhile."""
    lab, deployment = site
    start = host.file(CAPTURE).stat().st_size
    result = lab.cdn.run(*deployment.spin(), guest(), scenario, path, *OTHER_FILES, check=False)
    return result, bool(Search({"secret": secret}).in_bytes(host.file(CAPTURE).read_bytes()[start:]))


def run(tmp_path, scenario, mode="on-demand", access="migrate", **fields):
    """Natively, and under Spin."""
    tmp_path.mkdir(exist_ok=True)
    trial = Trial(tmp_path)
    trial.branches = "secret"
    trial.file("copy.yaml", SUMMARY.encode())
    path = trial.secret("data", PEER, SECRETS[0], release="./copy.yaml", **fields)
    files = [trial.file("home", b"home's\n"), trial.file("peer", b"the peer's\n")]
    trial.rule(path=files[1], owner=PEER, write=True)
    fifo = trial.directory / f"fifo-{mode}"
    os.mkfifo(fifo)
    trial.rule(path=fifo, owner=PEER, write=True, access=access)
    command = [guest(), scenario, path, *files, trial.secret("other", HOME, SECRETS[1]), fifo]
    return trial.native(*command), trial.spin(mode, *command)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scenario", RUNS + RACES + JUMPS)
def test_the_program_behaves_as_natively(tmp_path, scenario, mode):
    native, spun = run(tmp_path, scenario, mode)
    assert native.status in (0, 3, -6) and spun.behaviour == native.behaviour


@pytest.mark.parametrize("access", ["migrate", "forward"])
@pytest.mark.parametrize("scenario", ["fills_a_fifo", "breaks_a_fifo", "writes_through_a_signal"])
def test_a_write_that_waits_or_breaks_ends_as_natively(tmp_path, scenario, access):
    native, spun = run(tmp_path, scenario, access=access)
    assert native.status in (0, -13) and spun.behaviour == native.behaviour


def test_a_call_on_shared_memory_is_refused_a_labelled_register(tmp_path):
    native, spun = run(tmp_path, "passes_a_labelled_register")
    assert (native.status, spun.status) == (0, errno.EACCES) and spun.reports("refused pwrite64 in copy")


@pytest.mark.parametrize("scenario", RUNS + STOPS)
def test_home_gets_the_same_messages_for_two_secrets(resident_site, scenario):
    lab, deployment = resident_site
    path = lab.customer.private / "data"
    command = [guest(), scenario, path, *OTHER_FILES]
    (first, sent), (second, other), (_, again) = (
        observe(lab, deployment, path, secret, *command) for secret in [*SECRETS, SECRETS[0]]
    )
    assert (first.returncode, first.stdout, first.stderr) == (second.returncode, second.stdout, second.stderr)
    assert not without_noise(differences(sent, other), differences(sent, again))
    assert (first.returncode == STOPPED) == (scenario in STOPS)


def test_the_messages_differ_if_the_call_may_leave(resident_site):
    lab, deployment = resident_site
    path = lab.customer.private / "open"
    command = [guest(), "files", path, *OTHER_FILES]
    sent, other, again = (observe(lab, deployment, path, it, *command)[1] for it in [*SECRETS, SECRETS[0]])
    assert without_noise(differences(sent, other), differences(sent, again))


@pytest.mark.parametrize("scenario", RUNS + STOPS + RACES + ["mutex_after_an_errand", "stores_by_the_secret"])
def test_home_gets_no_copy(site, scenario):
    home = site[0].cdn
    assert not receives(site, home, SECRETS[0], scenario, "/run/customer/data")[1]
    assert receives(site, home, SECRETS[0], scenario, "/run/customer/open")[1]


@pytest.mark.parametrize("scenario", AT_HOME)
def test_a_peer_gets_no_copy_of_homes_secret(site, scenario):
    peer, secret = site[0].customer, SECRETS[0][::-1]
    result, is_found = receives(site, peer, secret, scenario, "/run/cdn/ours")
    assert (result.returncode, is_found) == (AT_HOME[scenario], False), result.stderr
    result, is_found = receives(site, peer, secret, scenario, "/run/cdn/ours-open")
    assert (result.returncode, is_found) == (0, True), result.stderr


@pytest.mark.parametrize(
    ("scenario", "need"),
    [
        ("maps_a_file", "`mmap`"),
        ("uses_another_secret", '"other"'),
        ("mutex_after_an_errand", "another thread"),
        ("indexes_shared_memory", "shared memory"),
        *(
            pytest.param(f"reads_{source}", "waited for 10 s", marks=pytest.mark.long)
            for source in ("from_a_thread", "from_a_thread_by_fifo", "until_an_alarm")
        ),
    ],
)
def test_a_stop_names_the_call_the_need_and_the_remedy(tmp_path, scenario, need):
    spun = run(tmp_path, scenario)[1]
    assert spun.status == STOPPED and spun.reports("stopped in copy", need, "`branches: public`")


def test_a_visit_that_has_written_is_not_tried_again(tmp_path):
    spun = run(tmp_path, "mutex_after_its_own_write")[1]
    assert spun.status == STOPPED and spun.reports("waits for another thread", "`branches: public`")


def test_a_stop_shows_which_instruction_it_was_only_under_study(tmp_path, monkeypatch):
    monkeypatch.setitem(MODES, "study", ["--study"])
    plain, studied = (run(tmp_path, "stores_by_the_secret", mode)[1] for mode in ("on-demand", "study"))
    assert plain.reports("stopped in copy", "--study") and not plain.reports("`mov")
    assert studied.reports("stopped in store_by_secret", "`mov") and studied.events("cause")


def test_nor_does_a_stop_for_an_instruction_that_has_no_rule(tmp_path):
    hidden, shown = (run(tmp_path / name, "has_no_rule", branches=name)[1] for name in ("secret", "public"))
    assert hidden.reports("stopped in copy", "--study") and not hidden.reports("`mov")
    assert shown.reports("`mov gs")


@pytest.mark.long
def test_a_wait_for_another_thread_is_bounded(site):
    result, is_found = receives(site, site[0].cdn, SECRETS[0], "waits_for_ever", "/run/customer/data")
    assert (result.returncode, is_found) == (STOPPED, False) and "waits for another thread" in result.stderr


@pytest.mark.parametrize("scenario", ["forks", "maps_a_file", "uses_another_secret"])
def test_a_call_may_go_to_a_home_that_reads_its_secret(tmp_path, scenario):
    native, spun = run(tmp_path, scenario, readers=[HOME])
    assert native.status == 0 and spun.behaviour == native.behaviour


@pytest.mark.parametrize("has_heap", [True, False], ids=["resident", "control"])
def test_a_resident_call_hides_its_depth_inside_one_that_has_branched_on_another_secret(tmp_path, has_heap):
    trial = Trial(tmp_path)
    trial.branches = "secret"
    trial.file("copy.yaml", (RESIDENT if has_heap else SUMMARY).encode())
    trial.file("around.yaml", SUMMARY.replace("copy", "around").encode())
    path = trial.secret("data", PEER, b"", release="./copy.yaml")
    other = trial.secret("other", PEER, SECRETS[1], release="./around.yaml", readers=[HOME])
    shown = set()
    for secret in SECRETS:
        path.write_bytes(secret)
        shown.add(trial.spin("on-demand", guest(), "nested", path, "-", "-", other).stdout)
    assert all(shown) and len(shown) == (1 if has_heap else 2)


def test_errands_are_in_the_trace_and_are_no_moves(tmp_path):
    spun = run(tmp_path, "structures")[1]
    calls = [event["call"] for event in spun.events("errand")]
    assert calls == ["socketpair", "getsockname", "writev", "poll", "recvmsg", "write", "write"]
    assert spun.visits(PEER) == 2
