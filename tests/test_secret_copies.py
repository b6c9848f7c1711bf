"""A secret that is no key stays hidden when its owner copies it, or renames it around a restart of Spry."""

import os
import shutil
from pathlib import Path

import pytest
from guest import PEER, Trial
from test_health import diagnosis
from test_outages import kill
from test_privilege import ALICE, as_user, public
from test_resources import ON_DEMAND

from lab import Deployment, Lab, policy, wait_until
from lab.deployment import IDENTITY, SPRY, STATE

TOKEN, PAGE = "correct horse battery staple\n", "Nothing to hide on this page\n"
LIST = STATE / "spry.inodes"


def forwarding(directory: Path, write: bool = False) -> tuple[Trial, Path]:
    trial = Trial(directory)
    token = trial.file("site/token", TOKEN.encode())
    trial.secrets["token"] = {"owner": PEER}
    trial.rule(path=token.with_name("**"), owner=PEER, access="forward", write=write)
    trial.rule(path=token, owner=PEER, secret="token")
    return trial, token


def assert_refused_unless_exposed(trial: Trial, path: Path, cause: str) -> None:
    page = trial.file("site/page.bak", PAGE.encode())
    outcome = trial.spin(ON_DEMAND, "head", "-q", path, page)
    assert outcome.stdout == PAGE.encode() and outcome.reports(cause, "site/token", "expose_private_keys")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "head", path).stdout == TOKEN.encode()


def test_a_copy_is_refused_under_any_name(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path)
    assert_refused_unless_exposed(trial, trial.file("site/notes", token.read_bytes()), "is a copy")


@pytest.mark.parametrize(
    "name",
    ["token~", ".token.un~", "#token#", "token.dpkg-old", "token.~2~", "token.1.gz", "token.bak.2026-01-31"],
)
def test_a_backup_is_refused_after_the_secret_has_changed(tmp_path: Path, name: str) -> None:
    trial, token = forwarding(tmp_path, write=True)
    backup = trial.file(f"site/{name}", token.read_bytes())
    token.write_text("another token altogether\n")
    assert_refused_unless_exposed(trial, backup, "backup")


def test_a_program_cannot_give_a_backup_an_ordinary_name(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path, write=True)
    trial.file("site/token~", TOKEN.encode())
    trial.file("site/page~", PAGE.encode())
    script = (
        f"cd {token.parent}; mv token~ token.old; ln token.old a; mv token.old b; mv page~ page; cat a b page"
    )
    outcome = trial.spin(ON_DEMAND, "sh", "-c", script)
    assert outcome.stdout == PAGE.encode() and outcome.reports("only its owner can rename it")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, "sh", "-c", script).stdout.decode() == 2 * TOKEN + PAGE


def test_a_visitor_cannot_test_a_guess_by_writing_it(tmp_path: Path) -> None:
    trial, token = forwarding(tmp_path, write=True)
    trial.rule(path=(link := trial.directory / "link"), owner=PEER, access="forward")
    link.symlink_to(guess := token.with_name("guess"))
    outcome = trial.spin(ON_DEMAND, "sh", "-c", f'printf "$0" > {guess}; head -q {guess} {link}', TOKEN)
    assert outcome.stdout == 2 * TOKEN.encode()


class Site:
    """The customer's forwarded directory, with `token` and `page` in it."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.path = lab, lab.customer.private
        self.directory = lab.customer.file(self.path)
        (self.directory / "token").write_text(TOKEN)
        (self.directory / "page").write_text(PAGE)
        rules = f"""secrets: {{ token: {{ owner: customer, release: hmac }} }}
resources:
  - {{ path: {self.path}/token*, owner: customer, secret: token }}
  - {{ path: {self.path}/**, owner: customer }}
"""
        self.deployment = Deployment(lab, policy(lab, rules))
        self.deployment.serve()

    def stop(self) -> None:
        self.deployment.sprys["customer"].stop()

    def start(self) -> None:
        self.deployment.sprys["cdn"].stop()
        self.deployment.serve()

    def read(self, name: str) -> str:
        """The file's text, or what Spin says in its place."""
        outcome = self.lab.cdn.run(*self.deployment.spin(), "head", self.path / name, check=False)
        return outcome.stdout + outcome.stderr


@pytest.mark.parametrize("when", ["before the stop", "while down", "after a crash"])
def test_a_rename_is_known_after_a_restart(lab: Lab, when: str) -> None:
    site = Site(lab)
    if when == "while down":
        site.stop()
    if when == "after a crash":
        kill(site.deployment.sprys["customer"])
    (site.directory / "token").rename(site.directory / "notes")
    for _ in range(2):
        site.stop()
        site.start()
        answer = site.read("notes")
        assert TOKEN not in answer and f"secret file that was {site.path}/token" in answer
    assert site.read("page") == PAGE

    site.stop()
    lab.customer.file(LIST).unlink()
    site.start()
    assert site.read("notes") == TOKEN


def serve_by_default(site: Site, user: int = 0) -> None:
    """Starts the owner's Spry with no `--state`, on a host whose /var/lib and home are its own."""
    lab, sprys, owner = site.lab, site.deployment.sprys, site.lab.customer
    if not owner.file("/var/lib/is-the-tests").exists():
        owner.run("sh", "-c", "mount -t tmpfs -o mode=1777 disk /var/lib && touch /var/lib/is-the-tests")
    if user:
        owner.file(STATE).mkdir(exist_ok=True)
        for path in (STATE, IDENTITY):
            os.chown(owner.file(path), user, user)
    command = [
        *as_user(user),
        public(lab, SPRY),
        "serve",
        "--policy",
        site.deployment.policy,
        "--key",
        IDENTITY,
    ]
    places = {"HOME": "/var/lib/home", "XDG_STATE_HOME": "", "XDG_CONFIG_HOME": ""}
    sprys["customer"] = owner.spawn(*command, env=places)
    sprys["customer"].wait_for_output("ready")
    sprys["cdn"].stop()
    site.deployment.serve(lab.cdn)


@pytest.mark.parametrize(("user", "place"), [(0, "spry"), (ALICE, "home/.local/state/spry")])
def test_by_default_a_rename_is_known_after_a_reboot(lab: Lab, user: int, place: str) -> None:
    def reboot() -> None:
        site.stop()
        shutil.rmtree(lab.customer.file(STATE))
        serve_by_default(site, user)

    site = Site(lab)
    reboot()
    (site.directory / "token").rename(site.directory / "notes")
    reboot()
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE
    site.stop()
    lab.customer.file(f"/var/lib/{place}/spry.inodes").unlink()
    reboot()
    assert site.read("notes") == TOKEN


def test_the_list_goes_to_disk_when_a_directory_is_first_forwarded(lab: Lab) -> None:
    site, owner = Site(lab), lab.customer
    whole = site.deployment.policy.read_text()
    site.stop()
    site.deployment.policy.write_text("".join(line for line in whole.splitlines(True) if "/**" not in line))
    serve_by_default(site)
    assert not owner.file("/var/lib/spry").exists()
    (site.directory / "token").rename(site.directory / "notes")
    site.deployment.policy.write_text(whole)
    assert "to be on disk; restart Spry" in owner.run(SPRY, "reload", check=False).stderr
    site.stop()
    serve_by_default(site)
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE
    assert owner.file("/var/lib/spry/spry.inodes").exists()


def test_a_secret_that_appears_just_before_the_stop_is_known_and_a_later_file_is_not(lab: Lab) -> None:
    site = Site(lab)
    (site.directory / "token2").write_text("the second token\n")
    site.stop()
    (site.directory / "token2").rename(site.directory / "notes")
    (site.directory / "token").unlink()
    (site.directory / "later").write_text(PAGE)
    site.start()
    assert "secret file that was" in site.read("notes") and site.read("later") == PAGE


def test_a_rename_is_known_when_the_device_has_another_number(lab: Lab) -> None:
    def mount(name: str) -> int:
        """Each overlay is a new device, with the same files."""
        (work := base / name).mkdir()
        options = f"lowerdir={base}/lower,upperdir={base}/upper,workdir={work}"
        owner.run("mount", "-t", "overlay", "-o", options, "site", owner.private)
        return owner.file(owner.private).stat().st_dev

    owner, base = lab.customer, lab.directory / "layers"
    for name in ("", "lower", "upper", "old"):
        (base / name).mkdir()
    first, site = mount("first"), Site(lab)
    site.stop()
    (site.directory / "token").rename(site.directory / "notes")
    owner.run("mount", "--bind", owner.private, base / "old")
    assert mount("second") != first
    site.start()
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE


def test_a_damaged_list_is_named_and_nothing_unlabelled_is_given_out(lab: Lab) -> None:
    site, stored = Site(lab), lab.customer.file(LIST)
    site.stop()
    stored.write_bytes(damaged := stored.read_bytes().replace(b"token", b"taken"))
    site.start()
    site.deployment.sprys["customer"].wait_for_output(f"{LIST}: it is damaged")
    assert f"{LIST}: it is damaged" in site.read("page") and str(LIST) in diagnosis(lab.customer)
    site.stop()
    assert stored.read_bytes() == damaged
    stored.unlink()
    site.start()
    assert site.read("page") == PAGE


def test_a_list_that_cannot_be_written_is_named_and_is_stored_later(lab: Lab) -> None:
    site = Site(lab)
    (obstacle := lab.customer.file(f"{LIST}.new")).mkdir()
    (site.directory / "token2").write_text("the second token\n")
    site.deployment.sprys["customer"].wait_for_output(f"cannot write the list of secret files, {LIST}")
    (site.directory / "token2").rename(site.directory / "notes")
    assert "secret file that was" in site.read("notes") and site.read("page") == PAGE
    assert str(LIST) in diagnosis(lab.customer)
    obstacle.rmdir()
    wait_until(lambda: b"token2" in lab.customer.file(LIST).read_bytes(), "the list")
