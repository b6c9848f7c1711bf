"""An owner's Spry gives out no private key without a label, from any file and by any call."""

import base64
import os
import subprocess

import pytest
from guest import HOME, PEER, Trial
from test_access import PYTHON
from test_resources import ON_DEMAND

from lab import Key, Search, Site
from lab.deployment import CAPTURE
from lab.nginx import CALLS, PAGE, POLICY

FILLER = b"Nothing to hide here.\n" * 20_000

# Each prints what it can get of the file, from an offset inside its key.
READERS = {
    "read": "os.lseek(fd, at, os.SEEK_SET); out(os.read(fd, 60))",
    "pread": "out(os.pread(fd, 60, at))",
    "bytewise": "[out(os.pread(fd, 1, at + n)) for n in range(60)]",
    "sendfile": "os.sendfile(1, fd, at, 60)",
    "splice": "os.splice(fd, 1, 60, at)",
    "copy_file_range": "os.copy_file_range(fd, f := os.memfd_create(''), 60, at); out(os.pread(f, 60, 0))",
    "mmap": "out(mmap.mmap(fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)[at : at + 60])",
}
PRELUDE = (
    "import mmap, os, sys; out = lambda data: os.write(1, data); fd = os.open(sys.argv[1], os.O_RDONLY)\n"
)


def openssl(*arguments, stdin=b""):
    return subprocess.run(
        ["openssl", *arguments], input=stdin, capture_output=True, check=True, timeout=60
    ).stdout


@pytest.fixture(scope="module")
def key():
    return openssl("genpkey", "-algorithm", "RSA")


@pytest.fixture
def trial(tmp_path):
    trial = Trial(tmp_path)
    trial.rule(path=trial.directory / "site/**", owner=PEER, access="forward")
    return trial


def refused_unless_exposed(trial, expected, *command):
    """The same command gets the key once the rule lets it."""
    outcome = trial.spin(ON_DEMAND, *command)
    assert outcome.stdout == b"" and outcome.reports("holds a private key", "expose_private_keys")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, *command).stdout == expected


@pytest.mark.parametrize("form", ["copy", "combined", "der", "pkcs12"])
@pytest.mark.parametrize(("owner", "access"), [(PEER, "forward"), (PEER, "migrate"), (HOME, "migrate")])
def test_a_key_under_a_rule_with_no_secret_is_refused(trial, key, form, owner, access):
    trial.rules[0] |= {"owner": owner, "access": access}
    certificate = openssl("req", "-x509", "-key", "/dev/stdin", "-subj", "/CN=example", stdin=key)
    content = {
        "copy": key,
        "combined": certificate + key,
        "der": openssl("pkey", "-outform", "DER", stdin=key),
        "pkcs12": openssl("pkcs12", "-export", "-nocerts", "-passout", "pass:", stdin=key),
    }[form]
    assert trial.spin(ON_DEMAND, "cat", trial.file("site/site.crt", certificate)).stdout == certificate
    refused_unless_exposed(trial, content, "cat", trial.file("site/other", content))


def test_a_key_in_base64_is_refused_in_utf16_too(trial, key):
    clean, saved = (
        f"data: {base64.b64encode(it).decode()}\r\n".encode("utf-16") for it in (b"-----" + FILLER[:999], key)
    )
    assert trial.spin(ON_DEMAND, "cat", trial.file("site/clean", clean)).stdout == clean
    refused_unless_exposed(trial, saved, "cat", trial.file("site/saved", saved))


@pytest.mark.parametrize("reader", READERS)
def test_a_key_deep_in_a_file_is_refused_however_it_is_read(trial, key, reader):
    archive = trial.file("site/archive", FILLER + key + FILLER)
    command = [*PYTHON, "-c", f"{PRELUDE}at = int(sys.argv[2]); {READERS[reader]}", archive]
    if reader != "mmap":
        assert trial.spin(ON_DEMAND, *command, 50_000).stdout == FILLER[50_000:][:60]
    refused_unless_exposed(trial, key[1000:1060], *command, len(FILLER) + 1000)


def test_a_key_that_is_added_after_opening_is_refused(trial, key):
    bundle, source = trial.file("site/bundle", b""), trial.file("source", key)
    # A second name of the file stands in for its owner's editor.
    os.link(bundle, trial.directory / "editor")
    script = f"""{PRELUDE}
with open(sys.argv[2], "wb", buffering=0) as editor:
    for byte in open(sys.argv[3], "rb").read():
        editor.write(bytes([byte]))
        out(os.read(fd, 99))
"""
    command = [*PYTHON, "-c", script, bundle, trial.directory / "editor", source]
    outcome = trial.spin(ON_DEMAND, *command)
    assert outcome.stdout == key[: key.index(b"\n") + 1] and outcome.reports("holds a private key")
    trial.rules[0]["expose_private_keys"] = True
    assert trial.spin(ON_DEMAND, *command).stdout == key


def test_a_key_in_a_fifo_is_refused(trial, key):
    fifo = trial.file("site/empty", b"").with_name("fifo")
    os.mkfifo(fifo)
    with fifo.open("r+b", buffering=0) as writer:
        writer.write(2 * key)
        refused_unless_exposed(trial, key, "head", "-c", len(key), fifo)


def test_a_fifo_keeps_its_place_in_a_key_from_one_reader_to_the_next(trial, key):
    fifo = trial.file("site/empty", b"").with_name("fifo")
    os.mkfifo(fifo)
    script = 'for count in 14 14 12 600; do head -c $count "$0"; done'
    with fifo.open("r+b", buffering=0) as writer:
        writer.write(key[:640])
        outcome = trial.spin(ON_DEMAND, "sh", "-c", script, fifo)
        assert outcome.stdout == key[:28] and outcome.reports("holds a private key")
        writer.write(FILLER[:640])
        assert trial.spin(ON_DEMAND, "sh", "-c", script, fifo).stdout == FILLER[:640]


# Each would leave part of a key that starts at `at`, and nothing to know it by.
DAMAGE = {
    "write": "f = os.open(path, os.O_WRONLY); os.lseek(f, at, 0); os.write(f, b'0' * 40)",
    "pwrite": "os.pwrite(os.open(path, os.O_WRONLY), b'0' * 40, at)",
    "no longer appending": "f = os.open(path, os.O_WRONLY | os.O_APPEND); "
    "fcntl.fcntl(f, fcntl.F_SETFL, 0); os.pwrite(f, b'0' * 40, at)",
    "sendfile": "f = os.open(path, os.O_WRONLY); os.lseek(f, at, 0); "
    "os.sendfile(f, os.open(path + '.other', os.O_RDONLY), 1, 40)",
    "truncate": "os.truncate(path, at + 70)",
    "ftruncate": "os.ftruncate(os.open(path, os.O_WRONLY), at + 70)",
}


def change(trial, script, content, at=0):
    trial.rules[0]["write"] = True
    path = trial.file("site/file", content)
    trial.file("site/file.other", FILLER[:99])
    prelude = "import fcntl, os, sys; path, at = sys.argv[1], int(sys.argv[2]); "
    return trial.spin(ON_DEMAND, *PYTHON, "-c", prelude + script, path, at), path.read_bytes()


@pytest.mark.parametrize("way", DAMAGE)
@pytest.mark.parametrize("before", [b"", FILLER], ids=["first", "deep"])
def test_a_key_cannot_be_damaged(trial, key, way, before):
    outcome, after = change(trial, DAMAGE[way], before + key, len(before))
    assert after == before + key and outcome.reports("holds a private key")
    harmless = before + FILLER + key
    outcome, after = change(trial, DAMAGE[way], harmless, len(before))
    assert outcome.status == 0 and after != harmless


@pytest.mark.parametrize(
    "script",
    [
        "f = open(path, 'ab', 0); f.write(b'A'); f.write(b'!')",
        "os.pwrite(os.open(path, os.O_WRONLY), b'A', 99)",
        "os.truncate(path, 99)",
    ],
)
def test_a_key_that_is_cut_short_cannot_be_disguised(trial, key, script):
    assert change(trial, script, key[:70])[0].reports("holds a private key")
    assert change(trial, script, FILLER[:70])[0].status == 0


def test_a_file_with_a_key_can_be_added_to_or_replaced(trial, key):
    assert change(trial, "f = open(path, 'ab', 0); f.write(b'a'); f.write(b'b')", key)[1] == key + b"ab"
    assert change(trial, "open(path, 'wb', 0).write(b'new')", key)[1] == b"new"
    assert change(trial, "os.truncate(path, 0)", key)[1] == b""
    assert change(trial, "os.rename(path + '.other', path)", key)[1] == FILLER[:99]
    assert (
        change(trial, f"f = open(path, 'wb', 0); [f.write(bytes([b])) for b in {key[:99]}]", b"")[1]
        == key[:99]
    )
    assert b"Bad file descriptor" in change(trial, "os.read(os.open(path, os.O_WRONLY), 1)", b"a")[0].stderr


@pytest.mark.parametrize(
    ("exposed", "script"),
    [
        ("open/**", "mv old/in/key $0/key && cat $0/key"),
        ("open/**", "ln old/in/key $0/key && cat $0/key"),
        ("open/**", "mv old $0/new && cat $0/new/in/key"),
        ("open/*/in/key", "mv old $0/new && cat $0/new/in/key"),
        ("**", "mv old $0/new && cat $0/new/in/key"),
    ],
)
def test_a_key_cannot_be_moved_to_where_keys_are_exposed(trial, key, exposed, script):
    site = trial.directory / "site"
    for directory in ("old/in", "open", "plain"):
        (site / directory).mkdir(parents=True)
    fields = {"owner": PEER, "access": "forward", "write": True}
    trial.rules.clear()
    trial.rule(path=site / exposed, expose_private_keys=True, **fields)
    trial.rule(path=site / ("old/in/**" if exposed == "**" else "**"), **fields)
    file = trial.file("site/old/in/key", key)
    outcome = trial.spin(ON_DEMAND, "sh", "-c", f"cd {site} && {script}", "open")
    assert outcome.stdout == b"" and outcome.reports("copy it instead") and file.exists()
    if exposed == "**":
        trial.rules.pop()
    file.write_bytes(b"plain")
    assert trial.spin(ON_DEMAND, "sh", "-c", f"cd {site} && {script}", "plain").stdout == b"plain"


def test_a_label_that_home_may_read_does_not_excuse_a_key(trial, key):
    trial.secrets["diary"] = {"owner": HOME, "readers": PEER}
    trial.rules[0]["accepts"] = "diary"
    script = f"{PRELUDE}print(len(os.read(fd, 9999)), end='')"
    refused_unless_exposed(trial, b"%d" % len(key), *PYTHON, "-c", script, trial.file("site/copy", key))


@pytest.mark.parametrize(
    ("rule", "named"),
    [({"path": "/key", "secret": "key"}, "remove one of the two"), ({"listen": "*:443"}, "is for files")],
)
def test_only_files_with_no_secret_can_expose_keys(trial, rule, named):
    trial.secrets["key"] = {"owner": PEER}
    trial.rule(**rule, owner=PEER, expose_private_keys=True)
    assert trial.spin(ON_DEMAND, "true").reports("expose_private_keys", named)


@pytest.mark.parametrize("policy", [CALLS, POLICY], ids=["calls", "moving"])
def test_the_key_stays_with_the_customer_though_its_directory_is_forwarded(lab, deploy, policy):
    key = Key(lab.customer, "RSA-2048")
    deployment = deploy(
        policy + "  - { path: /run/customer/**, owner: customer, access: forward }\n", capture=True
    )
    key.file.with_name("tls.crt").write_text(key.certificate)
    key.file.with_name("tls.key.bak").write_text(key.pem())
    key.file.with_name("tls.pem").write_text(key.certificate + key.pem())
    os.link(key.file, key.file.with_name("link"))
    certificate = {"ssl_certificate": key.path.with_name("tls.crt")}
    assert Site(lab, lab.cdn, key, deployment.spin(), certificate).ready().curl().stdout == PAGE

    for name in ("tls.key.bak", "tls.pem", "link"):
        cat = lab.cdn.run(*deployment.spin(), "cat", key.path.with_name(name), check=False)
        assert cat.stdout == "" and "refused" in cat.stderr
    search = Search(key.secret_numbers())
    assert search.in_files(lab.customer.own_files())
    assert Search({"public key": key.public_bytes()}).in_files([lab.cdn.file(CAPTURE)])
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())
    assert not search.in_memory(lab.cdn.pids())
