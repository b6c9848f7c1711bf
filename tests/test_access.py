"""`access:` and `at:` on a rule, and the calls that move bytes from one owner to another."""

import pytest
from guest import HOME, PEER, SOURCES, THIRD, Trial
from test_resources import MIXED, ON_DEMAND, POEM, SCENARIOS, SECRET, pin_library, pin_sockets

PYTHON = MIXED[:-1]


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_forwarded_calls_behave_natively_without_a_move(trial, scenario):
    library = pin_library(trial, write=True)
    pin_sockets(trial, library)
    for rule in trial.rules:
        rule["access"] = "forward"
    native = trial.native(*MIXED, scenario, library)
    assert native.status == 0 and native.stdout
    library.rename(trial.directory / "used")
    trial.file("library/poem", POEM).with_name("link").symlink_to("poem")
    outcome = trial.spin(ON_DEMAND, *MIXED, scenario, library)
    assert outcome.behaviour == native.behaviour and not outcome.events("migrate")


def test_a_forwarded_write_needs_the_owners_leave(trial):
    library = pin_library(trial, access="forward")
    outcome = trial.spin(ON_DEMAND, "tee", library / "poem", stdin=b"graffiti")
    assert outcome.reports("visitors may only read") and (library / "poem").read_bytes() == POEM


@pytest.mark.parametrize("accepts", [[], ["diary"]])
def test_labelled_bytes_are_forwarded_only_if_accepted_and_come_back_labelled(trial, accepts):
    diary = trial.secret("diary", HOME, SECRET, readers=PEER)
    library = pin_library(trial, access="forward", write=True, accepts=accepts)
    outcome = trial.spin(ON_DEMAND, "dd", f"if={diary}", f"of={library}/copy", "status=none")
    assert (library / "copy").read_bytes() == (SECRET if accepts else b"") and not outcome.events("migrate")
    assert outcome.reports("diary", PEER, "accepts") != bool(accepts)
    shown = trial.spin(ON_DEMAND, "dd", f"if={library}/poem", "status=none")
    assert shown.stdout == (b"" if accepts else POEM)


def test_a_secret_in_a_forwarded_tree_stays_with_its_owner(trial):
    library = pin_library(trial, access="forward")
    trial.secrets["verse"] = {"owner": PEER}
    trial.rule(path=library / "poem", owner=PEER, secret="verse")
    direct, linked = (trial.spin(ON_DEMAND, "dd", f"if={library / name}") for name in ("poem", "link"))
    assert direct.visits(PEER) and direct.reports("verse") and linked.reports("access: forward")
    assert direct.stdout == linked.stdout == b""


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_a_denied_file_cannot_be_reached(trial, owner):
    library = pin_library(trial, owner, write=True)
    (library / "drawer").mkdir()
    letter = trial.file("library/drawer/letter", b"Dear Sir")
    (library / "shortcut").symlink_to(letter)
    assert trial.spin(ON_DEMAND, "cat", letter).stdout == b"Dear Sir"
    trial.rule(path=letter, owner=owner, access="deny")
    for name in (letter, library / "shortcut"):
        outcome = trial.spin(ON_DEMAND, "cat", name)
        assert (outcome.status, outcome.stdout) == (1, b"") and outcome.reports("access: deny")
        assert name != letter or not outcome.events("migrate")
    assert trial.spin(ON_DEMAND, "mv", letter.parent, library / "desk").status == 1 and letter.exists()


def test_a_denied_address_cannot_be_reached(trial):
    address = trial.directory / "socket"
    script = f"import socket; print(socket.socket(socket.AF_UNIX).connect_ex('{address}'))"
    assert trial.spin(ON_DEMAND, *PYTHON, "-c", script).stdout == b"2\n"
    trial.rule(connect=f"unix:{address}", owner=PEER, access="deny")
    assert trial.spin(ON_DEMAND, *PYTHON, "-c", script).stdout == b"13\n"


@pytest.mark.parametrize("access", ["migrate", "forward"])
def test_at_says_where_the_owner_keeps_a_tree(trial, access):
    named, real = trial.directory / "named", trial.file("real/poem", POEM).parent
    trial.file("real/key", SECRET)
    trial.file("named/decoy", b"Not under `at`.")
    (real / "to-key").symlink_to("key")
    (real / "to-decoy").symlink_to(named / "decoy")
    trial.secrets["key"] = {"owner": PEER}
    trial.rule(path=named / "**", at=real, owner=PEER, write=True, access=access)
    trial.rule(path=named / "key", at=real / "key", owner=PEER, secret="key")
    script = 'cd "$0" && mkdir new && cp poem new/a && mv new/a new/b && ls new && cat new/b'
    assert trial.spin(ON_DEMAND, "sh", "-c", script, named).stdout == b"b\n" + POEM
    assert (real / "new/b").read_bytes() == POEM
    for name in ("key", "to-key", "to-decoy"):
        outcome = trial.spin(ON_DEMAND, "dd", f"if={named / name}")
        assert outcome.stdout == b"" and outcome.reports("refused")


@pytest.mark.parametrize("access", ["migrate", "forward"])
def test_bytes_are_relayed_between_any_two_owners(trial, access):
    places = [trial.file(f"{owner}/empty", b"").parent for owner in (PEER, THIRD)]
    for place in places:
        for field, name in [("path", "{}/**"), ("listen", "unix:{}/*"), ("connect", "unix:{}/*")]:
            trial.rule(**{field: name.format(place)}, owner=place.name, write=True, access=access)
    command = [*PYTHON, SOURCES / "relays.py", *places]
    native, outcome = trial.native(*command), trial.spin(ON_DEMAND, *command)
    assert native.status == 0 and outcome.behaviour == native.behaviour
    outward = [move["cause"].split()[0] for move in outcome.events("migrate") if move["from"] == HOME]
    assert bool(outward) == (access == "migrate")
    assert not {"sendfile", "splice", "copy_file_range"} & set(outward)


def test_public_bytes_are_relayed_into_a_resource_that_home_may_not_read(trial):
    page, vault = trial.file("page", POEM), trial.secret("vault", PEER, b"")
    trial.rules[-1]["write"] = True
    script = f"import os; os.sendfile(os.open('{vault}', os.O_WRONLY), os.open('{page}', os.O_RDONLY), 0, 99)"
    assert trial.spin(ON_DEMAND, *PYTHON, "-c", script).status == 0 and vault.read_bytes() == POEM


@pytest.mark.parametrize("access", ["migrate", "forward"])
def test_renaming_or_linking_between_owners_gives_exdev(trial, access):
    home, peer, third = (trial.file(f"{owner}/poem", POEM).parent for owner in (HOME, PEER, THIRD))
    for place in (peer, third):
        trial.rule(path=place / "**", owner=place.name, write=True, access=access)
    script = """
import errno, os, sys
for call in (os.link, os.rename):
    for source, target in zip(sys.argv[1::2], sys.argv[2::2]):
        try:
            print(call(f"{source}/poem", f"{target}/{call.__name__}"))
        except OSError as error:
            print(errno.errorcode[error.errno])
"""
    outcome = trial.spin(ON_DEMAND, *PYTHON, "-c", script, home, peer, peer, home, peer, third, peer, peer)
    assert outcome.stdout.split() == 2 * [b"EXDEV", b"EXDEV", b"EXDEV", b"None"]
