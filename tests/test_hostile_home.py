"""Whatever home runs, or sends with its own domain key, it gets signatures and no part of the key."""

import base64
import hashlib
import hmac
import os
import random
import subprocess
from pathlib import Path

import pytest
from guest import build
from owned import Owned
from peer import Envelope, HostileHome
from test_limits import amend

from lab import Deployment, Key, Search, wait_until
from lab.audit import audited, entries, verify
from lab.hosts import status
from lab.nginx import CALLS, POLICY

PKCS1, PSS, PADDED, ECDSA, EDDSA = range(5)
SHA256 = 672
DIGEST = hashlib.sha256(b"a message").digest()
# A dishonest home need not stop at a branch on the key. The controls get the same effect from the policy.
MOVING = POLICY.replace("visits: process", "branches: public\n    visits: process")
# Prints a file without ever copying a byte of it.
BY_BRANCHING = """undef $/;
for $byte (unpack "C*", <>) { $guess = 0; $guess++ until $guess == $byte; print chr $guess }"""


def decoded(text):
    return base64.b64decode("".join(line for line in text.splitlines() if not line.startswith("-")))


@pytest.mark.parametrize("program", ["perl", "impostor"])
def test_no_program_gets_the_key_that_moving_would_give_it(lab, deploy, program):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(CALLS, capture=True)
    search, command = Search(key.secret_numbers()), ["perl", "-e", BY_BRANCHING]
    if program == "impostor":
        command = [build("impostor", "static")]
    printed = lab.cdn.run(*deployment.spin(), *command, key.path, check=False).stdout
    assert ("BEGIN PRIVATE KEY" in printed) == (program == "perl")
    assert not search.in_bytes(decoded(printed)) and not search.in_files(lab.cdn.own_files())

    for spry in deployment.sprys.values():
        spry.stop()
    control = deploy(MOVING)
    assert search.in_bytes(decoded(lab.cdn.run(*control.spin(), *command, key.path).stdout))


class Owner:
    """The customer's Spry alone, with one key."""

    def __init__(self, lab, kind, policy=CALLS):
        self.lab, self.key, self.deployment = lab, Key(lab.customer, kind), Deployment(lab, policy)
        self.deployment.serve(lab.customer)
        self.spry, self.search = self.deployment.sprys["customer"], Search(self.key.secret_numbers())

    def request(self, home, **fields):
        (stand_in,) = home.open(self.key.path)[1].stand_in.keys
        return {"path": bytes(self.key.path), "fingerprint": stand_in.fingerprint, **fields}

    def verifies(self, signature, *options):
        (self.lab.directory / "signature").write_bytes(signature)
        command = ["openssl", "pkeyutl", "-verify", "-inkey", self.key.file, "-pkeyopt", "digest:sha256"]
        command += ["-sigfile", self.lab.directory / "signature", *options]
        return subprocess.run(command, input=DIGEST, timeout=60, capture_output=True).returncode == 0

    def has_kept_its_key(self, home):
        return self.search.in_memory(self.lab.customer.executors()) and not self.search.in_bytes(
            bytes(home.received)
        )


def test_every_call_on_the_file_gives_a_stand_in_or_nothing(lab):
    tree = "  - { path: /run/customer/**, owner: customer, write: true }\n"
    owner = Owner(lab, "RSA-2048", CALLS + tree)
    path, real, other = owner.key.path, owner.key.file.read_bytes(), lab.customer.private / "other"
    with HostileHome(owner.deployment) as home:
        stand_in = home.open(path)[1].stand_in.content
        assert (
            len(stand_in) == len(real) and stand_in != real and owner.search.in_bytes(decoded(real.decode()))
        )
        assert not owner.search.in_bytes(decoded(stand_in.decode()))
        names = {"from": bytes(path), "to": bytes(other)}
        for call in (
            {"link": names},
            {"rename": names},
            {"change": {"name": {"path": bytes(path)}, "length": 999}},
        ):
            assert home.ask(call=call).result < 0
        assert home.ask(call={"symlink": names}).result == 0
        for name in (path, other):
            for flags in (os.O_RDONLY, os.O_RDWR, os.O_WRONLY, os.O_PATH, os.O_TRUNC, os.O_APPEND | 1, 3):
                handle, _ = home.open(name, flags)
                for call in (
                    {"read": {"length": 9999}},
                    {"read": {"length": 99, "offset": 999}},
                    {"read_dir": 999},
                ):
                    assert home.ask(call={"handle": handle, **call}).result < 0
                assert home.ask(call={"handle": handle, "write": {"data": b"AAAA", "offset": 999}}).result < 0
        assert owner.key.file.read_bytes() == real and owner.has_kept_its_key(home)
        assert home.ask(plant={}) is None
    owner.spry.wait_for_output("sent a process, which this domain's policy does not ask for")


def test_a_twin_that_may_visit_for_another_secret_is_not_given_the_key(lab):
    """A link that moves the process leads to the key's file."""
    key = Key(lab.customer, "P-256")
    lab.customer.file("/run/customer/link").symlink_to(key.path)
    tree = "  - { path: /run/customer/link, owner: customer, access: migrate }\n"
    for text, is_given in [(CALLS, False), (MOVING, True)]:
        deployment = Deployment(lab, text + tree)
        deployment.serve()
        outcome = lab.cdn.run(
            *deployment.spin(), "perl", "-e", BY_BRANCHING, "/run/customer/link", check=False
        )
        assert bool(Search(key.secret_numbers()).in_bytes(decoded(outcome.stdout))) == is_given
        assert ("is used by calls" in outcome.stderr) != is_given
        for spry in deployment.sprys.values():
            spry.stop()


def test_signing_cannot_decrypt(lab):
    owner = Owner(lab, "RSA-2048")
    command = ["openssl", "pkeyutl", "-encrypt", "-inkey", owner.key.file]
    ciphertext = subprocess.run(
        command, input=b"a session", capture_output=True, check=True, timeout=60
    ).stdout
    # Half a block of the caller's choosing would do, with any padding around it.
    half = ciphertext[:128]
    seed = os.urandom(32)
    mask = b"".join(hashlib.sha256(seed + bytes([0, 0, 0, n])).digest() for n in range(7))

    def pss(salt):
        block = bytes(a ^ b for a, b in zip((b"\1" + salt).rjust(223, b"\0"), mask, strict=False))
        return bytes([block[0] & 0x7F]) + block[1:] + seed + b"\xbc"

    with HostileHome(owner.deployment) as home:
        request = owner.request(home)
        inputs = [
            ciphertext,
            half,
            b"\0\1" + half.rjust(254, b"\xff").replace(b"\xff" + half, b"\0" + half),
            pss(half),
        ]
        options = {"hash": SHA256, "mask_hash": SHA256, "salt": 32}
        for scheme in range(6):
            for data in inputs:
                reply = home.ask(perform=request | {"scheme": scheme, "input": data, "parameters": options})
                assert reply.result < 0 and reply.refusal and not reply.data
        assert len(home.ask(perform=request | {"scheme": PADDED, "input": pss(half[:32])}).data) == 256
        first, second = (
            home.ask(perform=request | {"scheme": PSS, "input": DIGEST, "parameters": options}) for _ in "12"
        )
        assert first.data != second.data and owner.verifies(first.data, "-pkeyopt", "rsa_padding_mode:pss")


@pytest.mark.parametrize(
    ("limit", "refusal", "allowed"),
    [
        ("rate: 3/h", "at its `rate`", 2),
        ("max_output: 63", "`max_output`", 0),
        ("peers: [customer]", "among its `peers`", 0),
        ("expires: 2020-01-01", "expired", 0),
        ("revoked: true", "revoked", 0),
    ],
)
def test_each_limit_binds_a_home_that_asks_nobody(lab, limit, refusal, allowed):
    owner = Owner(lab, "P-256", audited(CALLS).replace("[sign]\n", "[sign]\n    rate: 9/h\n"))
    with HostileHome(owner.deployment) as home:
        request = owner.request(home, scheme=ECDSA, input=DIGEST)
        assert len(home.ask(perform=request).data) == 64
    assert owner.search.in_memory(lab.customer.executors())
    amend(owner.spry, owner.deployment.policy, "rate: 9/h", limit)
    with HostileHome(owner.deployment) as home:
        replies = [home.ask(perform=request) for _ in range(5)]
    assert [bool(reply.data) for reply in replies] == [True] * allowed + [False] * (5 - allowed)
    assert refusal in replies[-1].refusal
    logged = {(it.function, it.resource, it.input, it.host) for it in entries(lab.customer, "release")}
    digest = hashlib.blake2b(DIGEST, digest_size=32).hexdigest()
    assert logged == {("sign", str(owner.key.path), digest, owner.deployment.public_keys["cdn"])}
    assert len(entries(lab.customer, "release")) == 1 + allowed and verify(lab.customer).returncode == 0
    if limit.startswith(("peers", "expires", "revoked")):
        wait_until(lambda: not lab.customer.executors(), "the key to be wiped")


def test_only_a_confined_executor_holds_the_key(lab):
    owner = Owner(lab, "RSA-2048")
    with HostileHome(owner.deployment) as home:
        assert home.ask(perform=owner.request(home, scheme=PKCS1, input=DIGEST)).data
    (executor,) = lab.customer.executors()
    assert owner.search.in_memory([executor])
    assert not owner.search.in_memory(set(lab.customer.pids()) - {executor})
    assert "0" not in status(executor, "Uid") + status(executor, "Gid")
    threads = [int(it.name) for it in Path(f"/proc/{executor}/task").iterdir()]
    assert (len(threads) > 1) == (len(os.sched_getaffinity(0)) > 1)
    for thread in threads:
        assert [status(thread, it)[0] for it in ("Seccomp", "NoNewPrivs", "CapPrm")] == ["2", "1", "0" * 16]
    assert len(list(Path(f"/proc/{executor}/fd").iterdir())) == 3 + len(threads)


def test_damaged_messages_harm_nothing(lab):
    """`MUTATE_SEED` picks other damage, and `MUTATE_SCALE` multiplies the number of cases."""
    owner, chance = Owner(lab, "RSA-2048"), random.Random(os.environ.get("MUTATE_SEED", "0"))
    home, answered = HostileHome(owner.deployment), 0
    request = owner.request(
        home, scheme=PSS, input=DIGEST, parameters={"hash": SHA256, "mask_hash": SHA256, "salt": -1}
    )
    opening = {"handle": 7, "open": {"path": bytes(owner.key.path)}}
    samples = [Envelope(conversation=1 << 40, **it) for it in ({"perform": request}, {"call": opening})]
    executors, received = lab.customer.executors(), bytearray()
    for _ in range(300 * int(os.environ.get("MUTATE_SCALE", "1"))):
        message = bytearray(chance.choice(samples).SerializeToString())
        for _ in range(chance.randint(1, 2)):
            message[chance.randrange(len(message))] ^= 1 << chance.randrange(8)
        home.tell(expect=7)
        home.link.send(bytes(message))
        if reply := home.ask(perform=request):
            answered += len(reply.data) == 256
        else:
            received += home.received
            home.link.close()
            home = HostileHome(owner.deployment)
    with home:
        home.received += received
        assert answered > 100 and lab.customer.executors() == executors and owner.has_kept_its_key(home)
        home.link.send(bytes(5 << 20))
        assert home.ask(perform=request) is None
    assert owner.spry.running()


HMAC, SIGV4, SCRAM = 6, 7, 8
OPERATIONS = {
    "hmac": {"scheme": HMAC, "input": b"20260101", "parameters": {"hash": SHA256}},
    "aws/sigv4": {"scheme": SIGV4, "input": b"a request", "context": [b"20260101", b"eu-west-1", b"s3"]},
    "scram": {"scheme": SCRAM, "input": b"n=,r=a,r=ab,s=c2FsdHNhbHQ=,i=4096,c=biws,r=ab"},
}


@pytest.mark.parametrize("released", OPERATIONS)
def test_a_credential_serves_only_its_own_operation_within_its_limits(lab, released):
    owned, secret = Owned(lab, released, {"rate": "2/h"}, format="env", fields="KEY"), os.urandom(20).hex()
    path, deployment = owned.give(f"A=1\nKEY={secret}\n"), Deployment(lab, owned.policy)
    deployment.serve(lab.customer)
    with HostileHome(deployment) as home:
        file = home.open(path)[1].stand_in
        request = {"path": bytes(path), "fingerprint": file.keys[0].fingerprint}
        for name, fields in [*OPERATIONS.items()] * 2:
            reply = home.ask(perform=request | fields)
            assert bool(reply.data) == (name == released) != (f"lacks `{name}`" in reply.refusal)
        assert "at its `rate`" in home.ask(perform=request | OPERATIONS[released]).refusal
        # Nothing that the owner says of the file depends on the value, but for a random number for each.
        owned.give(f"A=1\nKEY={os.urandom(20).hex()}\n")
        other = home.open(path)[1].stand_in
        assert other.keys[0].version != file.keys[0].version
        other.keys[0].version = file.keys[0].version
        assert (other.content, other.keys) == (b"A=1\nKEY=" + b"f" * 40 + b"\n", file.keys)
    search = Search({"secret": secret.encode()})
    assert search.in_bytes(f"KEY={secret}".encode()) and not search.in_bytes(bytes(home.received))
    assert [it.function for it in entries(lab.customer, "release")] == [released] * 2


def test_a_version_from_another_host_gets_the_value_that_the_file_has_now(lab):
    owned, old, new = Owned(lab, "hmac"), os.urandom(20).hex(), os.urandom(20).hex()
    path, deployment = owned.give(old), Deployment(lab, owned.policy)
    deployment.serve(lab.customer)
    with HostileHome(deployment) as home:
        (key,) = home.open(path)[1].stand_in.keys
        owned.give(new)
        request = {"path": bytes(path), "fingerprint": key.fingerprint} | OPERATIONS["hmac"]
        for version, value in {key.version: old, key.version ^ 1: new}.items():
            expected = hmac.digest(value.encode(), request["input"], "sha256")
            assert home.ask(perform=request | {"version": version}).data == expected
