"""`spry init`, `spry pair` and `spry rekey`, as two ordinary users run them."""

import os
import pty

import pytest
from test_privilege import ALICE, BOB
from test_unprivileged import as_owner_of_a_home, signs

from lab import Key, wait_until


class Party:
    def __init__(self, lab, host, uid):
        self.host, self.user = host, as_owner_of_a_home(lab, host, uid)
        self.config = host.file(host.private / "home/.config/spry")

    def spry(self, *words, **options):
        return self.host.run(*self.user, "spry", *words, **options)

    def refusal(self, *words):
        """Why a command fails, which must change no file."""
        before = self.files()
        outcome = self.spry(*words, check=False)
        assert outcome.returncode and self.files() == before
        return outcome.stderr

    def files(self):
        return {path: path.read_bytes() for path in self.config.rglob("*") if path.is_file()}

    def line(self):
        return self.spry("pair").stdout.split()[-1]


@pytest.fixture
def key(lab):
    key = Key(lab.customer, "P-256")
    os.chown(key.file, BOB, BOB)
    return key


@pytest.fixture
def parties(lab, key):
    cdn, laptop = Party(lab, lab.cdn, ALICE), Party(lab, lab.customer, BOB)
    printed = cdn.spry("init", "cdn", "--address", f"{lab.cdn.address}:7401").stdout
    assert printed == f"spry pair {cdn.line()}\n"
    laptop.spry("init", "laptop", "--home", "cdn", "--sign", key.path, "--share", "/etc/passwd")
    return cdn, laptop


def test_two_users_pair_sign_and_rotate_a_key(lab, key, parties):
    cdn, laptop = parties
    assert (cdn.config / "key").stat().st_mode & 0o777 == 0o600
    lab.cdn.spawn(*cdn.user, "spry", "serve").wait_for_output("ready")
    assert "spry pair" in laptop.refusal("serve")

    shown = laptop.spry("pair", cdn.line(), "--yes").stdout
    assert f"cdn can have anything signed with {key.path}" in shown and "cdn can read /etc/passwd" in shown
    shown = cdn.spry("pair", laptop.line(), "--yes", "--user", "redis").stdout
    assert "/etc/passwd, in place of this host's file" in shown and "reloaded" in shown
    lab.customer.spawn(*laptop.user, "spry", "serve").wait_for_output("connected to cdn")
    spin = [*cdn.user, "spin", "--"]
    assert signs(lab, lab.cdn, spin, key)

    entry, old = cdn.config / "domains/laptop.yaml", laptop.line()
    entry.write_text(entry.read_text().replace("    key:", "    timeout: 3s\n    key:"))
    new = laptop.spry("rekey").stdout.split()[-1]
    assert new != old and "replaces the key" in cdn.spry("pair", new, "--yes").stdout
    assert "timeout: 3s" in entry.read_text() and "redis" in entry.read_text()
    assert not signs(lab, lab.cdn, spin, key)
    laptop.spry("reload")
    wait_until(lambda: signs(lab, lab.cdn, spin, key), "a signature")
    assert "written by hand" in cdn.refusal("pair", new, "--yes", "--user", "caddy")


@pytest.mark.parametrize(("answer", "pairs"), [("y", True), ("", False)])
def test_pairing_asks_at_a_terminal(lab, parties, answer, pairs):
    cdn, laptop = parties
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "w") as keyboard, os.fdopen(theirs):
        print(answer, file=keyboard, flush=True)
        command = [*cdn.user, "spry", "pair", laptop.line()]
        lab.cdn.run("sh", "-c", f'exec "$@" <{os.ttyname(theirs)}', "sh", *command, check=False)
    assert (cdn.config / "domains/laptop.yaml").exists() == pairs


def test_a_mistake_is_named_and_changes_nothing(lab, key, parties):
    cdn, laptop = parties

    def other(name, *words):
        return laptop.spry("init", name, "--config", lab.customer.private / "home" / name, *words).stdout

    assert "--yes" in cdn.refusal("pair", laptop.line())
    assert "exists" in cdn.refusal("init", "cdn")
    assert "not a whole pairing line" in cdn.refusal("pair", laptop.line()[:-9], "-y")
    assert "run it on the other host" in cdn.refusal("pair", cdn.line(), "-y")
    assert "make them agree" in cdn.refusal("pair", other("stranger", "--home", "elsewhere"), "-y")
    cdn.spry("pair", laptop.line(), "-y")
    rival = other("rival", "--home", "cdn", "--sign", key.path)
    assert str(key.path) in cdn.refusal("pair", rival, "-y")

    (cdn.config / "policy.yaml").unlink()
    assert "bad address" in cdn.refusal("init", "cdn", "--address", "nowhere")
    assert "bad name" in cdn.refusal("init", "../shop")
    assert "not a file here" in cdn.spry("init", "shop", "--home", "cdn", "--sign", "/none").stderr


def test_a_line_displaces_no_rule_and_no_file(lab, key, parties):
    cdn, laptop = parties
    by_hand = cdn.config / "domains/laptop.yaml"
    by_hand.write_text("resources: [{ path: /srv/private, owner: cdn, access: deny }]\n")
    assert "written by hand" in cdn.refusal("pair", laptop.line(), "--yes")
    by_hand.unlink()
    by_hand.with_name("mine.yaml").write_text(
        f"resources: [{{ path: {key.path}, owner: cdn, access: deny }}]\n"
    )
    assert "already has a rule" in cdn.refusal("pair", laptop.line(), "--yes")
