"""Guarded files on the customer's host, and programs on the CDN's that try to use them."""

import hashlib
import json
import os
import re

import pytest
from guest import HOME, PEER, SOURCES, SPIN, Trial

from lab import Key, Site, policy, wait_until
from lab.deployment import SPRY, STATE
from lab.nginx import PAGE, POLICY

TEXT = "as its owner left it\n"


class Shop:
    """The customer's tree, which visitors may write, and a file in it that a rule of its own guards."""

    def __init__(self, lab, deploy):
        self.lab, self.deploy, self.root = lab, deploy, lab.customer.private / "shop"
        self.path, self.spare = self.root / "kept/file", self.root / "spare"
        self.file = lab.customer.file(self.path)
        for directory in (self.path.parent, self.spare):
            lab.customer.file(directory).mkdir(parents=True)
        self.file.write_text(TEXT)

    def guard(self, guard, access="migrate", start=None):
        guarded = f", guard: {guard}" if guard else ""
        rules = "".join(
            f'  - {{ path: "{path}", owner: customer, write: true, access: {access}{more} }}\n'
            for path, more in ((f"{self.root}/**", ""), (self.path, guarded))
        )
        self.deployment = self.deploy((start or policy(self.lab, "resources:\n")) + rules)

    def spin(self, *command, stdin=""):
        return self.lab.cdn.run(*self.deployment.spin(), *command, stdin=stdin, check=False)

    def keygen(self, name):
        """A publisher's key file, and its public key."""
        key = self.lab.directory / name
        key.write_text(self.lab.cdn.run(SPRY, "keygen").stdout)
        return key, self.lab.cdn.run(SPRY, "pubkey", stdin=key.read_text()).stdout.strip()


@pytest.fixture
def shop(lab, deploy):
    return Shop(lab, deploy)


def test_nginx_appends_to_a_log_that_truncate_and_rm_cannot_touch(lab, shop):
    shop.guard("{ append_only: true }", start=POLICY)
    key = Key(lab.customer, "P-256")
    site = Site(lab, lab.cdn, key, shop.deployment.spin(), {"access_log": shop.path}).ready()
    assert site.curl("--user-agent", "first").stdout == PAGE
    for command in (["truncate", "-s", "0"], ["rm", "-f"]):
        refused = shop.spin(*command, shop.path)
        assert refused.returncode == 1 and "only lets it be appended to" in refused.stderr
    append = ["dd", f"of={shop.path}", "oflag=append", "conv=notrunc,fsync"]
    assert shop.spin(*append, stdin="synced\n").returncode == 0
    assert site.curl("--user-agent", "second").stdout == PAGE
    wait_until(lambda: '"second"' in shop.file.read_text(), "the request to be logged")
    assert re.fullmatch(rf'(?s){TEXT}.*"first"\nsynced\n.*"second"\n', shop.file.read_text())


@pytest.mark.parametrize(
    ("guard", "access"),
    [
        ("{ append_only: true }", "migrate"),
        ("{ append_only: true }", "forward"),
        ("{ frozen_until: 2999-01-01 }", "forward"),
        ('{ signed_by: "$cdn" }', "forward"),
        ("{ change: never }", "forward"),
    ],
)
def test_a_guard_holds_on_every_route(lab, shop, guard, access):
    os.link(shop.file, lab.customer.file(shop.spare / "existing"))
    shop.guard(guard, access)
    before = shop.file.stat()
    tampered = shop.spin("/usr/bin/python3", "-I", "-S", SOURCES / "tamper.py", shop.path, shop.spare)
    assert (tampered.returncode, tampered.stdout) == (0, "")
    after = shop.file.stat()
    assert (after.st_ino, after.st_mode, after.st_nlink) == (before.st_ino, before.st_mode, 2)
    assert re.fullmatch(TEXT + (".*" if "append" in guard else ""), shop.file.read_text())


def test_once_its_date_has_passed_the_same_routes_are_open(lab, shop):
    os.link(shop.file, lab.customer.file(shop.spare / "existing"))
    shop.guard("{ frozen_until: 2001-01-01 }", "forward")
    tampered = shop.spin("/usr/bin/python3", "-I", "-S", SOURCES / "tamper.py", shop.path, shop.spare)
    opened = {"write", "O_TRUNC", "creat", "truncate", "ftruncate", "F_SETFL", "pwrite", "reopen", "chmod"}
    opened |= {"fchmod", "utime", "symlink", "existing link", "dots", "unlink"}
    assert opened <= set(tampered.stdout.splitlines())


def test_natively_every_route_but_one_is_open(lab, shop):
    os.link(shop.file, lab.customer.file(shop.spare / "existing"))
    opened = lab.customer.run("/usr/bin/python3", SOURCES / "tamper.py", shop.path, shop.spare).stdout
    routes = re.findall(r'(?m)^    "(.*?)": ', (SOURCES / "tamper.py").read_text())
    assert set(routes) - set(opened.splitlines()) == {"copy_file_range"}


def test_only_a_signed_update_that_is_no_older_replaces_a_file(lab, shop):
    (publisher, public), (stranger, _) = shop.keygen("publisher"), shop.keygen("stranger")
    shop.guard(f'{{ signed_by: "{public}" }}', "forward")
    shop.file.chmod(0o640)

    def signed(text, version, key=publisher, path=shop.path):
        return lab.cdn.run(SPRY, "sign", path, "--version", version, "--key", key, stdin=text).stdout

    def install(update):
        return shop.spin(
            "sh", "-c", 'cat > "$0" && mv "$0" "$1"', shop.spare / "new", shop.path, stdin=update
        )

    with shop.file.open() as reader:
        assert install(signed("second", 2)).returncode == 0
        assert (reader.read(), shop.file.read_text()) == (TEXT, "second")
    assert shop.file.stat().st_mode & 0o777 == 0o640 and not lab.customer.file(shop.spare / "new").exists()

    shop.deployment.sprys["customer"].stop()
    shop.deployment.serve(lab.customer)
    for update, words in [
        ("unsigned", "not signed"),
        (signed("third", 3, key=stranger), "not signed"),
        (signed("third", 3, path=shop.spare), "not signed"),
        (signed("third", 3) + "!", "not signed"),
        (signed("first", 1).replace("update 1 1 ", "update 1 3 "), "not signed"),
        (signed("first", 1), "older"),
    ]:
        refused = install(update)
        assert refused.returncode == 1 and words in refused.stderr
        assert shop.file.read_text() == "second"
    assert install(signed("second, again", 2)).returncode == 0
    assert [file.read_text() for file in shop.file.parent.iterdir()] == ["second, again"]


def test_a_guard_tells_programs_and_peers_apart(lab, shop):
    cat = re.search(r"together, (\w+)", lab.cdn.run(SPRY, "digest", "cat").stdout)[1]
    shop.guard(
        f'{{ read: {{ programs: {cat} }}, change: {{ peers: "$cdn" }}, delete: {{ peers: customer }} }}'
    )
    assert shop.spin("env", "LC_ALL=C", "cat", shop.path).stdout == TEXT
    refused = shop.spin("head", shop.path)
    assert refused.stdout == "" and re.search(r"does not let program \w{64} read it", refused.stderr)
    assert shop.spin("tee", shop.path, stdin="changed").returncode == 0
    assert "does not let this host of cdn delete it" in shop.spin("rm", shop.path).stderr
    assert shop.file.read_text() == "changed"


def test_every_access_is_logged_first_or_does_not_happen(lab, shop):
    shop.guard("{ log: true, delete: never }")
    obstacle = lab.customer.file(STATE / "spry.audit")
    obstacle.touch()
    assert "cannot write to its audit log" in shop.spin("tee", shop.path, stdin="unseen").stderr
    assert shop.file.read_text() == TEXT
    obstacle.unlink()
    assert shop.spin("tee", "-a", shop.path, shop.spare / "unlogged", stdin="more").returncode == 0
    assert shop.spin("head", "-c", "2", shop.path).stdout == TEXT[:2]
    assert shop.spin("rm", shop.path).returncode == 1
    entries = [line.split("\t") for line in lab.customer.run(SPRY, "audit").stdout.splitlines()]
    assert [(entry[2], entry[4], entry[5]) for entry in entries] == [
        ("access", "open", "0"),
        ("access", "write", "4"),
        ("access", "open", "0"),
        ("access", "read", "2"),
        ("access", "remove", "0"),
        ("refuse", "remove", "0"),
    ]
    assert {(entry[6], entry[7]) for entry in entries} == {(str(shop.path), "cdn")}


def test_a_logged_file_is_named_though_it_is_read_through_a_link(lab, shop):
    shop.guard("{ log: true }")
    assert shop.spin("ln", "-s", shop.path, shop.spare / "link").returncode == 0
    assert shop.spin("cat", shop.spare / "link").stdout == TEXT
    assert {line.split("\t")[6] for line in lab.customer.run(SPRY, "audit").stdout.splitlines()} == {
        str(shop.path)
    }


def test_a_peer_can_verify_what_an_owner_attests(lab, shop):
    shop.guard("{ append_only: true }")
    keys = shop.deployment.public_keys
    statement = lab.customer.run(SPRY, "attest", shop.path, "--nonce", "n1").stdout

    def verify(text, path=shop.path, nonce="n1", signer="customer"):
        return lab.cdn.run(
            SPRY, "verify", path, "--nonce", nonce, "--signer", keys[signer], stdin=text, check=False
        )

    facts = json.loads(verify(statement).stdout)
    assert facts["blake2b_256"] == hashlib.blake2b(TEXT.encode(), digest_size=32).hexdigest()
    assert facts["rule"]["guards"] == ["append-only"]
    for refused in (
        verify(statement, nonce="n2"),
        verify(statement, path=shop.spare),
        verify(statement, signer="cdn"),
        verify(statement.replace("append-only", "never changed")),
    ):
        assert (refused.returncode, refused.stdout) == (1, "")
    assert (
        "no rule gives it"
        in lab.customer.run(SPRY, "attest", "/etc/passwd", "--nonce", "n", check=False).stderr
    )


def test_a_guard_holds_on_homes_own_file(tmp_path):
    trial = Trial(tmp_path)
    file, spare = trial.file("kept/file", TEXT.encode()), trial.file("spare/other", b"").parent
    os.link(file, spare / "existing")
    trial.rule(path=file, owner=HOME, guard={"change": "never"})
    tampered = trial.spin("on-demand", "/usr/bin/python3", "-I", "-S", SOURCES / "tamper.py", file, spare)
    assert (tampered.status, tampered.stdout, file.read_text()) == (0, b"", TEXT)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guard": {"read": "sometimes"}}, "unknown condition"),
        ({"guard": {"change": {"peers": "stranger"}}}, "unknown domain"),
        ({"guard": {"read": {"programs": "0" * 64}}, "access": "forward"}, "only a visiting twin's program"),
        ({"guard": {"append_only": True, "signed_by": "A" * 43 + "="}}, "cannot be replaced"),
    ],
)
def test_a_guard_that_cannot_work_is_an_error(tmp_path, fields, words):
    trial = Trial(tmp_path)
    trial.rule(path="/srv/file", owner=PEER, **fields)
    assert trial.native(SPIN, "check", trial.policy()).reports(words)
