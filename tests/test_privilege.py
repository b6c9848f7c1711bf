"""Spry's two processes, and what ordinary users can and cannot do through its socket."""

import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from test_limits import amend

from lab import Deployment, Key, Search, Site, policy, wait_until
from lab.deployment import IDENTITY, SPIN, SPRY, STATE
from lab.hosts import status
from lab.nginx import PAGE, POLICY

ALICE, BOB, STAFF = 61001, 61002, 61003


def as_user(uid, *groups):
    others = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", others]


def public(lab, program):
    """A copy that any user can run, wherever the repository is."""
    copy = lab.directory / program.name
    return copy if copy.exists() else Path(shutil.copy(program, copy))


def spin_as(lab, uid, *groups):
    return [*as_user(uid, *groups), public(lab, SPIN), "--spry", STATE / "spry.sock", "--"]


def place(host, name, text, uid=0, gid=0, mode=0o600):
    file = host.file(host.private / name)
    file.write_text(text)
    os.chown(file, uid, gid)
    file.chmod(mode)
    return host.private / name


def for_alice(text):
    allowed, count = re.subn(r'(key: "\$customer")', rf"\1, users: [{ALICE}]", text)
    assert count == 1
    return allowed


def root_process(spry):
    (child,) = Path(f"/proc/{spry.pid}/task/{spry.pid}/children").read_text().split()
    return int(child)


def open_files(pid):
    """A process may close them, or end, meanwhile."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                yield str(fd.readlink())


def holders_of_tcp_sockets(host):
    table = Path(f"/proc/{host.init}/net/tcp").read_text().splitlines()[1:]
    sockets = {f"socket:[{line.split()[9]}]" for line in table}
    return [pid for pid in host.pids() if sockets & set(open_files(pid))]


@pytest.fixture
def visited(lab, deploy):
    """A deployment in which a process has a twin, and has read a file that only root may."""
    note = place(lab.customer, "note", "hello\n")
    deployment = deploy(policy(lab, f"resources: [{{ path: {note}, owner: customer, access: migrate }}]"))
    script = f"read line < {note}; echo $line; while :; do sleep 1; done"
    lab.cdn.spawn(*deployment.spin(), "sh", "-c", script).wait_for_output("hello")
    assert lab.customer.twins()
    return deployment


def test_whatever_talks_to_a_peer_has_no_privilege(lab, visited):
    for host in lab.hosts:
        spry = visited.sprys[host.name]
        assert holders_of_tcp_sockets(host) == [spry.pid]
        for thread in (int(task.name) for task in Path(f"/proc/{spry.pid}/task").iterdir()):
            assert "0" not in status(thread, "Uid") + status(thread, "Gid")
            assert status(thread, "Groups") == [] and status(thread, "NoNewPrivs") == ["1"]
            assert {int(status(thread, f"Cap{kind}")[0], 16) for kind in ("Prm", "Eff", "Bnd", "Amb")} == {0}
        assert status(root_process(spry), "Uid") == ["0"] * 4
    users = {status(pid, "Uid")[0] for pid in lab.customer.twins()}
    assert status(visited.sprys["customer"].pid, "Uid")[0] not in users


@pytest.mark.parametrize("victim", ["main", "root"])
def test_if_either_process_dies_both_go_with_every_twin(lab, visited, victim):
    spry = visited.sprys["customer"]
    os.kill(spry.pid if victim == "main" else root_process(spry), signal.SIGKILL)
    assert spry.wait() != 0
    wait_until(lambda: lab.customer.pids() == [lab.customer.init], "the customer's host to empty")
    assert ("the root process has died" in spry.output()) == (victim == "root")


def test_the_user_and_the_state_directory_are_checked(lab):
    deployment = Deployment(lab, policy(lab, ""))
    serve = [SPRY, "serve", "--policy", deployment.policy, "--domain", "cdn", "--key", IDENTITY]
    for options, words in [
        (["--user", "root"], "is privileged"),
        (["--user", "no-such-user"], "there is no user"),
        (["--state", "/run"], "an empty directory"),
    ]:
        assert words in lab.cdn.run(*serve, *options, check=False).stderr
    hidden = lab.cdn.private / "hidden"
    lab.cdn.file(hidden).mkdir(0o700)
    spry = lab.cdn.spawn(*serve, "--user", BOB, "--state", hidden / "state")
    spry.wait_for_output("ready")
    assert status(spry.pid, "Uid") == [str(BOB)] * 4
    lab.cdn.run(SPIN, "--spry", hidden / "state/spry.sock", "--", "true")
    assert spry.stop() == 0


def test_an_ordinary_user_can_start_spry(lab):
    note = place(lab.cdn, "note", "mine", ALICE)
    deployment = Deployment(lab, policy(lab, f"resources: [{{ path: {note}, owner: cdn }}]"))
    lab.cdn.file(STATE).mkdir()
    for path in (STATE, IDENTITY):
        os.chown(lab.cdn.file(path), ALICE, ALICE)
    options = ["--policy", deployment.policy, "--domain", "cdn", "--key", IDENTITY]
    lab.cdn.spawn(*as_user(ALICE), public(lab, SPRY), "serve", *options).wait_for_output("ready")
    assert lab.cdn.run(*spin_as(lab, ALICE), "cat", note).stdout == "mine"
    assert "cannot act as user" in lab.cdn.run(*spin_as(lab, BOB), "cat", note, check=False).stderr


def test_a_listed_user_serves_a_keyless_site_and_another_cannot(lab, deploy):
    deploy(for_alice(POLICY), capture=True)
    lab.cdn.run("sh", "-c", "echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start")
    key = Key(lab.customer, "P-256")

    def serve(uid):
        # nginx writes beside its configuration.
        own = [
            "sh",
            "-c",
            f'for word; do [ "$last" = -p ] && chown {uid} "$word"; last=$word; done; exec "$@"',
            "sh",
        ]
        return Site(lab, lab.cdn, key, [*own, *spin_as(lab, uid)])

    refused = serve(BOB).process
    assert refused.wait() != 0 and f"user {BOB} may not use customer" in refused.output()
    assert not lab.customer.twins()
    site = serve(ALICE).ready()
    assert status(site.process.pid, "Uid") == [str(ALICE)] * 4
    assert site.curl().stdout == PAGE
    search = Search(key.secret_numbers())
    assert search.in_memory(lab.customer.twins()) and not search.in_memory(lab.cdn.pids())


def test_only_listed_users_and_roots_descendants_reach_a_peer(lab, deploy):
    notes = [place(lab.customer, access, "hello") for access in ("migrate", "forward")]
    rules = "".join(f"  - {{ path: {note}, owner: customer, access: {note.name} }}\n" for note in notes)
    deployment = deploy(for_alice(policy(lab, f"resources:\n{rules}")))
    for note in notes:
        assert lab.cdn.run(*spin_as(lab, ALICE), "cat", note).stdout == "hello"
        assert lab.cdn.run(*deployment.spin(), *as_user(BOB), "cat", note).stdout == "hello"
        refused = lab.cdn.run(*spin_as(lab, BOB), "cat", note, check=False)
        assert refused.stdout == "" and "`users:`" in refused.stderr


@pytest.mark.parametrize("access", ["migrate", "forward"])
def test_a_reload_takes_a_peer_from_a_user_whose_process_is_using_it(lab, deploy, access):
    note = place(lab.customer, "note", "hello\n")
    rules = f"resources: [{{ path: {note}, owner: customer, access: {access} }}]"
    deployment = deploy(for_alice(policy(lab, rules)))
    script = f"while read line < {note}; do echo $line; done"
    reader = lab.cdn.spawn(*spin_as(lab, ALICE), "sh", "-c", script)
    reader.wait_for_output("hello\nhello")
    amend(deployment.sprys["cdn"], deployment.policy, f"users: [{ALICE}]", f"users: [{BOB}]")
    reader.wait()
    assert f"user {ALICE} may not use customer" in reader.output()
    assert lab.cdn.run(*spin_as(lab, BOB), "cat", note).stdout == "hello\n"


def test_at_home_spry_allows_a_user_just_what_the_kernel_would(lab, deploy):
    home = lab.cdn
    files = [
        place(home, "roots", "text"),
        place(home, "alices", "text", ALICE),
        place(home, "staffs", "text", gid=STAFF, mode=0o640),
    ]
    deployment = deploy(policy(lab, f"resources: [{{ path: {home.private}/**, owner: cdn, user: root }}]"))
    attempts = "cat $f; : >> $f; touch $f; chmod u+r $f; mv $f $f.x; ln $f $f.x; : > $f.x; rm -f $f"
    steps = "".join(f"({attempt}) 2>/dev/null; echo $?; " for attempt in attempts.split("; "))
    script = ["sh", "-c", f"for f; do {steps} done", "sh", *files]
    native = home.run(*as_user(ALICE, STAFF), *script).stdout
    assert native.count("text") == 2
    assert home.run(*spin_as(lab, ALICE, STAFF), *script).stdout == native
    assert home.run(*deployment.spin(), *as_user(ALICE, STAFF), *script).stdout == native
    assert home.run(*deployment.spin(), "cat", *files).stdout == "text" * 3


@pytest.mark.parametrize("mode", [0o755, 0o711], ids=oct)
def test_a_user_sends_no_program_that_it_may_only_run(lab, deploy, mode):
    """By the time of the visit its mount forbids running it, so the kernel would not call it a program."""
    note = place(lab.customer, "note", "hello\n", mode=0o644)
    deploy(for_alice(policy(lab, f"resources: [{{ path: {note}, owner: customer, access: migrate }}]")))
    directory = lab.cdn.private / "bin"
    lab.cdn.file(directory).mkdir()
    lab.cdn.run("mount", "-t", "tmpfs", "tmpfs", directory)
    spin = Path(shutil.copy(SPIN, lab.cdn.file(directory)))
    spin.chmod(mode)
    script = f"echo started; read go; read line < {note} && echo $line"
    command = [directory / spin.name, "--spry", STATE / "spry.sock", "--", "sh", "-c", script]
    with lab.cdn.converse(*as_user(ALICE), *command) as shell:
        assert shell.stdout.readline() == "started\n"
        lab.cdn.run("mount", "-o", "remount,bind,noexec", directory)
        output, errors = shell.communicate("\n")
    assert (output, "may not read" in errors) == (("hello\n", False) if mode == 0o755 else ("", True))
