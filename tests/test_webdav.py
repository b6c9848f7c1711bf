"""lighttpd and nginx serve WebDAV on the CDN, with a password file and a tree that only the customer has."""

import ctypes
import filecmp
import os

import pytest

from lab import Search, hosts
from lab.deployment import CAPTURE
from lab.webdav import POLICY, SERVERS, Dav

TRIP = ["customer", "cdn"]
# lighttpd closes the password file, which it does at home, before it looks for the user.
TRIPS = {"lighttpd": 2, "nginx": 1}
MIB = 1 << 20


@pytest.fixture
def deployment(deploy):
    return deploy(POLICY, capture=True)


@pytest.fixture(params=SERVERS)
def dav(request, lab, deployment):
    return Dav(lab, request.param, deployment.spin()).ready()


def assert_only_the_customer_has(lab, secrets):
    """The CDN's files include every message that its Spry received, decrypted."""
    search = Search(secrets)
    assert search.in_files(lab.customer.own_files())
    assert lab.cdn.file(CAPTURE) in lab.cdn.own_files()
    assert not search.in_memory(lab.cdn.pids())
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())


@pytest.mark.sampled
def test_every_method_works_on_the_customers_tree(lab, deployment, dav):
    def status(method, *rest):
        with deployment.trace.recording() as moves:
            code, _ = dav.request(method, *rest)
        assert [move.destination for move in moves] == TRIP * TRIPS[dav.server]
        return code

    text = "The tree is pinned, but is not secret."
    assert status("MKCOL", "/notes/") == 201
    assert status("PUT", "/notes/draft", "--data-binary", text) == 201
    assert status("MOVE", "/notes/draft", "--header", "Destination: /notes/final") in (201, 204)
    assert {path.name: path.read_text() for path in (dav.tree / "notes").iterdir()} == {"final": text}
    assert dav.request("GET", "/notes/final") == (200, text)
    assert status("GET", "/notes/draft") == 404
    assert status("DELETE", "/notes/") == 204
    assert not list(dav.tree.iterdir())

    assert dav.request("GET", "/", password="wrong")[0] == 401
    assert "spin: " not in dav.process.output()
    assert Search({"text": text.encode()}).in_files([lab.cdn.file(CAPTURE)])
    assert_only_the_customer_has(lab, dav.secrets)


@pytest.mark.parametrize("size", [128 * MIB, pytest.param(1024 * MIB, marks=pytest.mark.long)])
@pytest.mark.parametrize("server", SERVERS)
def test_a_large_upload_takes_no_more_moves_and_little_memory(lab, deploy, server, size):
    deployment = deploy(POLICY)
    dav = Dav(lab, server, deployment.spin()).ready()
    upload = lab.directory / "upload"
    with upload.open("wb") as file:
        for offset in range(0, size, MIB):
            os.pwrite(file.fileno(), os.urandom(64), offset)
        file.truncate(size)
    assert dav.request("PUT", "/small", "--data-binary", "Hello.")[0] == 201

    pids = [dav.process.pid, *(spry.pid for spry in deployment.sprys.values())]
    before = [int(hosts.status(pid, "VmHWM")[0]) for pid in pids]
    with deployment.trace.recording() as moves:
        assert dav.request("PUT", "/large", "--upload-file", upload)[0] == 201
    assert [move.destination for move in moves] == TRIP * TRIPS[server]
    growth = [
        1024 * (int(hosts.status(pid, "VmHWM")[0]) - peak) for pid, peak in zip(pids, before, strict=True)
    ]
    assert max(growth) < 48 * MIB, growth
    assert filecmp.cmp(upload, dav.tree / "large", shallow=False)


def test_a_wrong_password_or_user_fails(deployment, dav):
    (dav.tree / "page").write_text("Hello.")
    for user, password in [("bob", dav.passwords["alice"]), ("alice", "wrong"), ("carol", "wrong")]:
        with deployment.trace.recording() as moves:
            assert dav.request("DELETE", "/page", user=user, password=password)[0] == 401
        assert [move.destination for move in moves] == TRIP * TRIPS[dav.server]
    assert dav.request("GET", "/page", user="alice") == (200, "Hello.")
    assert not any(event["event"] == "release" for event in deployment.trace.events())


def test_nginx_checks_salted_hashes_and_refuses_the_rest(lab, deployment):
    crypt = ctypes.CDLL("libcrypt.so.1").crypt
    crypt.restype = ctypes.c_char_p
    salts = {"md5": "$1$", "sha256": "$5$", "sha512": "$6$rounds=1000$", "bcrypt": "$2y$04$"}
    hashes = {"plain": b"{PLAIN}nobody-sends-this-one"}
    hashes |= {
        user: crypt(b"right", f"{kind}Tq3xW9bLm2Zk7RvYc5Hd1e".encode()) for user, kind in salts.items()
    }
    dav = Dav(lab, "nginx", deployment.spin()).ready()
    # nginx reads 2,048 bytes at a time, so one hash comes in two parts. The last has no line end.
    lines = ["#" * 1990, *(f"{user}:{text.decode()}" for user, text in hashes.items())]
    dav.password_file.write_text("\n".join(lines))
    (dav.tree / "page").write_text("Hello.")

    assert dav.request("GET", "/page", user="plain", password="guess")[0] == 500
    assert "spin: refused ngx_crypt" in dav.process.output()
    for user in salts:
        assert dav.request("GET", "/page", user=user, password="wrong")[0] == 401
        assert dav.request("GET", "/page", user=user, password="right") == (200, "Hello.")
    assert_only_the_customer_has(lab, {user: text[-20:] for user, text in hashes.items()})
