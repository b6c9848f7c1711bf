"""A secret that is no key stays hidden when its owner copies it, or renames it around a restart of Spry."""

from pathlib import Path

import pytest
from guest import PEER, Trial
from test_health import diagnosis
from test_outages import kill
from test_resources import ON_DEMAND

from lab import Deployment, Lab, policy, wait_until
from lab.deployment import STATE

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


@pytest.mark.parametrize("name", ["token~", "token.bak", ".token.swp", "#token#", "token.dpkg-old"])
def test_a_backup_is_refused_after_the_secret_has_changed(tmp_path: Path, name: str) -> None:
    trial, token = forwarding(tmp_path, write=True)
    backup = trial.file(f"site/{name}", token.read_bytes())
    token.write_text("another token altogether\n")
    assert_refused_unless_exposed(trial, backup, "backup")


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


def test_nor_is_anything_while_the_list_cannot_be_written(lab: Lab) -> None:
    site = Site(lab)
    (obstacle := lab.customer.file(f"{LIST}.new")).mkdir()
    (site.directory / "token2").write_text("the second token\n")
    site.deployment.sprys["customer"].wait_for_output(f"cannot write the list of secret files, {LIST}")
    wait_until(lambda: "cannot write" in site.read("page"), "a refusal")
    assert str(LIST) in diagnosis(lab.customer)
    obstacle.rmdir()
    wait_until(lambda: site.read("page") == PAGE, "the page")
