"""An owner learns a call's input and nothing else, and whatever it replies can only fail that call."""

import hmac
import os

import pytest
from guest import build
from libraries import USERS
from owned import Owned
from peer import Envelope, HostileOwner
from test_call_libraries import each_user
from test_deltas import envelopes
from test_outages import serves

from lab import Deployment, Key, Lab, Site, wait_until
from lab.deployment import CAPTURE
from lab.hosts import PATIENCE
from lab.nginx import CALLS, PAGE
from lab.tenants import NAMES, Cookie, Tenants

LARGEST_HANDSHAKE = 512


def received(host, start=0):
    """What a host's Spry has been sent, other than heartbeats."""
    return [it for it in envelopes(host.file(CAPTURE).read_bytes()[start:]) if not it.HasField("alive")]


@pytest.mark.parametrize("kind", ["RSA-4096", "P-256", "Ed25519"])
def test_a_handshake_shows_the_owner_one_small_input(lab, deploy, kind):
    key, deployment = Key(lab.customer, kind), deploy(CALLS, capture=True)
    site, rest = Site(lab, lab.cdn, key, deployment.spin()).ready(), set()
    for version in ("1.2", "1.3") * 2:
        start = lab.customer.file(CAPTURE).stat().st_size
        assert (
            site.curl(f"--tlsv{version}", "--tls-max", version, "-b", f"a={os.urandom(99).hex()}").stdout
            == PAGE
        )
        (envelope,) = received(lab.customer, start)
        # From 3.4 on OpenSSL pads for PSS itself, which makes the digest as long as the modulus.
        padding = 4096 // 8 - 64 if kind == "RSA-4096" and len(envelope.perform.input) == 4096 // 8 else 0
        assert envelope.ByteSize() - padding <= LARGEST_HANDSHAKE
        envelope.perform.ClearField("input")
        rest.add(envelope.perform.SerializeToString())
    assert len(rest) == 1


def test_what_the_owner_receives_depends_on_the_input_alone(lab, deploy):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(CALLS, capture=True)

    no_salt = ["-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:0"]  # Home may choose the salt.

    def sign(message, cookie):
        start = lab.customer.file(CAPTURE).stat().st_size
        command = ["openssl", "dgst", *no_salt, "-sign", key.path]
        lab.cdn.run(*deployment.spin(), *command, stdin=message, env={"COOKIE": cookie})
        return [it.perform for it in received(lab.customer, start) if it.HasField("perform")]

    assert sign("one", "a") == sign("one", "b" * 999) != sign("two", "a")


@pytest.mark.parametrize("visits", ["call", "process"])
def test_tenants_who_share_an_nginx_get_no_cookie_unless_it_moves(visits):
    with Lab("cdn", *NAMES) as lab:
        tenants, cookie = Tenants(lab, exclusive=False, visits=visits), Cookie()
        tenants.start()
        with tenants.request_in_flight(NAMES[0], cookie):
            assert all(name in tenants.fetch(name) for name in NAMES)
            assert tenants.holders(cookie) == (["cdn"] if visits == "call" else ["cdn", *NAMES])


def changed(envelope, **fields):
    reply = Envelope.FromString(envelope.SerializeToString())
    reply.reply.MergeFrom(Envelope(reply=fields).reply)
    return reply


def other(envelope, **fields):
    return Envelope(conversation=envelope.conversation, **fields)


# What to send in place of a signature, and whether the call succeeds.
REPLIES = {
    "honest": (lambda it: [it], True),
    "twice": (lambda it: [it, changed(it, data=b"\xff" * len(it.reply.data))], True),
    "labelled": (lambda it: [changed(it, labelled=[{"length": 1 << 40, "secrets": ["x"]}], wait=1)], True),
    "a byte too long": (lambda it: [changed(it, data=it.reply.data + b"\1")], False),
    "two bytes too long": (lambda it: [changed(it, data=b"\xff" * (len(it.reply.data) + 2))], False),
    "far too long": (lambda it: [changed(it, data=b"\1" * (1 << 20))], False),
    "too short": (lambda it: [changed(it, data=b"\1")], False),
    "empty": (lambda it: [other(it, reply={})], False),
    "a refusal": (lambda it: [changed(it, result=-(1 << 62), refusal="\x1b[2J\n" * 9999)], False),
    "a move": (lambda it: [other(it, move={"delta": b"\1" * 99})], False),
    "an order to stop": (lambda it: [other(it, stop={"message": "\x1b[2J"})], False),
    "a request for consent": (lambda it: [other(it, acting={})], False),
    "none": (lambda it: [], False),
}


@pytest.fixture
def hostile(lab, request):
    """The CDN dials the test, which has the customer's key. A parameter is what a credential releases."""
    deployment = Deployment(lab, Owned(lab, request.param).policy if hasattr(request, "param") else CALLS)
    deployment.serve(lab.customer)
    owner = HostileOwner(deployment, f"{lab.customer.address}:7401")
    text = deployment.policy.read_text().replace('2:7401"', '2:7400", timeout: 2s')
    deployment.policy = lab.directory / "cdn.yaml"
    deployment.policy.write_text(text)
    deployment.serve(lab.cdn)
    deployment.sprys["cdn"].wait_for_output("connected to customer")
    yield owner
    owner.close()


@pytest.mark.parametrize("kind", ["RSA-2048", "P-521", "Ed25519"])
def test_no_reply_changes_a_byte_outside_the_signature(lab, hostile, kind):
    key, program = Key(lab.customer, kind), build("watchful", libraries=("-lcrypto", "-Wl,-z,now"))
    guest = lab.cdn.converse(*hostile.deployment.spin(), program, key.path)
    assert guest.stdout.readline() == "loaded\n"

    def sign(alter):
        hostile.alter = lambda _, reply: alter(reply)
        print(file=guest.stdin, flush=True)
        has_signed, inside, outside = map(int, guest.stdout.readline().split())
        assert outside == 0 and bool(inside) == bool(has_signed)
        return bool(has_signed)

    for name, (alter, succeeds) in REPLIES.items():
        assert sign(alter) == succeeds, name
    # An answer that comes late is not taken for the next call's.
    late = []
    assert not sign(lambda it: late.append(changed(it, data=b"\1")) or [])
    wait_until(lambda: sign(lambda it: [*late, it]), "calls to be let through again")
    assert not sign(lambda it: [os.urandom(64) + b"\xff" * 11])
    hostile.connect()
    wait_until(lambda: sign(lambda it: [it]), "a new link")
    guest.stdin.close()
    assert guest.wait(PATIENCE) == 0 and "\x1b" not in guest.stderr.read()


@each_user()
@pytest.mark.sampled
def test_a_reply_of_the_wrong_size_fails_the_call_in_each_library(lab, hostile, user):
    def sign(key, scheme, alter):
        hostile.alter = lambda request, reply: alter(reply) if request.HasField("perform") else [reply]
        outcome = lab.cdn.run(
            *hostile.deployment.spin(), *USERS[user](), "sign", key.path, scheme, check=False
        )
        assert "spin: stopped" not in outcome.stderr
        return outcome.returncode, outcome.stdout != ""

    key = Key(lab.customer, "P-256")
    assert sign(key, "ecdsa", lambda it: [it]) == (0, True)
    for size in (2, 66, 130):
        assert sign(key, "ecdsa", lambda it, size=size: [changed(it, data=b"\1" * size)]) == (1, False)


@pytest.mark.parametrize("user", ["GnuTLS", pytest.param("Debian's Go", marks=pytest.mark.long)])
def test_a_signature_that_fits_only_a_false_public_key_fails_the_call(lab, hostile, user):
    def enlarge(request, reply):
        for key in reply.reply.stand_in.keys:
            key.public = b"\1" * 130
        return [changed(reply, data=b"\1" * 130) if request.HasField("perform") else reply]

    hostile.alter, key = enlarge, Key(lab.customer, "P-256")
    outcome = lab.cdn.run(*hostile.deployment.spin(), *USERS[user](), "sign", key.path, "ecdsa", check=False)
    assert outcome.returncode == 1 and "does not fit" in outcome.stderr and "stopped" not in outcome.stderr


def as_stand_in(reply, **fields):
    reply.reply.stand_in.MergeFrom(Envelope(reply={"stand_in": fields}).reply.stand_in)
    return reply


@pytest.mark.parametrize(
    ("call", "alter"),
    [
        ("stat", lambda it: changed(it, data=b"\xff" * 4096)),
        ("open", lambda it: other(it, reply={"result": 1, "pollable": True})),
        ("open", lambda it: as_stand_in(it, status=b"\xff" * 4096)),
        ("open", lambda it: as_stand_in(it, tripwire=[1 << 40])),
        ("open", lambda it: as_stand_in(it, keys=[{"marker": b"short"}])),
        ("open", lambda it: other(it, reply={"result": -11, "wait": 0})),
        ("stat", lambda it: other(it, reply={"result": -11, "wait": 0})),
    ],
)
def test_no_reply_about_the_file_overruns_a_buffer_or_holds_the_program(lab, hostile, call, alter):
    key = Key(lab.customer, "P-256")
    attempt = f"os.{call}(sys.argv[1]{', 0' * (call == 'open')})"
    program = f"import os, sys\ntry: {attempt}\nexcept OSError: print('failed')"
    command = [*hostile.deployment.spin(), "/usr/bin/python3", "-IS", "-c", program, key.path]
    assert lab.cdn.run(*command).stdout == ""
    hostile.alter = lambda _, reply: [alter(reply)]
    assert lab.cdn.run(*command).stdout == "failed\n"


def test_a_key_file_that_is_called_a_directory_is_not_read(lab, hostile):
    key, asked = Key(lab.customer, "P-256"), []

    def alter(request, reply):
        asked.append(request.call.WhichOneof("op"))
        is_open = request.call.HasField("open")
        return [other(reply, reply={"result": request.call.handle, "pollable": True}) if is_open else reply]

    hostile.alter = alter
    outcome = lab.cdn.run(*hostile.deployment.spin(), "head", key.path, check=False)
    assert "Is a directory" in outcome.stderr and "open" in asked and "read" not in asked


LOAD_BOTH = """import ssl, sys
certificate, key = sys.argv[1:]
for _ in range(2):
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
    except ssl.SSLError:
        pass
print("alive")
"""


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256", "Ed25519"])
@pytest.mark.parametrize("lie", ["no keys", "another marker", "another algorithm"])
def test_a_false_stand_in_does_not_end_the_process(lab, hostile, kind, lie):
    key, certificate = Key(lab.customer, kind), lab.directory / "certificate"
    certificate.write_text(key.certificate)

    def alter(_, reply):
        for it in list(reply.reply.stand_in.keys):
            if lie == "no keys":
                reply.reply.stand_in.keys.remove(it)
            elif lie == "another marker":
                it.marker = it.marker[:8] + os.urandom(16)
            else:
                it.algorithm, it.public = "ed448", b"\xff" * 57
        return [reply]

    hostile.alter = alter
    command = ["/usr/bin/python3", "-IS", "-c", LOAD_BOTH, certificate, key.path]
    assert lab.cdn.run(*hostile.deployment.spin(), *command).stdout == "alive\n"


def test_a_false_signature_costs_nginx_one_handshake(lab, hostile):
    site = Site(lab, lab.cdn, Key(lab.customer, "RSA-2048"), hostile.deployment.spin()).ready()
    hostile.alter = lambda _, reply: [changed(reply, data=os.urandom(256))]
    assert not serves(site)
    hostile.alter = lambda _, reply: [reply]
    assert serves(site)


MAC = "import hmac, sys; print(hmac.digest(open(sys.argv[1], 'rb').read(), b'a', 'sha256').hex())"


@pytest.mark.parametrize("hostile", ["hmac"], indirect=True)
def test_an_owners_mask_cannot_claim_a_key_of_homes(lab, hostile):
    """TLS derives its secrets by an HMAC under zeroes."""
    (lab.customer.file(path := lab.customer.private / "secret")).write_bytes(os.urandom(32))
    mask = {"content": bytes(24) + b"x" * 8}
    hostile.alter = lambda _, it: [changed(it, stand_in=mask) if it.reply.HasField("stand_in") else it]
    program = "import hmac, sys; open(sys.argv[1], 'rb').read(); "
    program += "print(hmac.digest(bytes(32), b'a', 'sha256').hex())"
    printed = lab.cdn.run(*hostile.deployment.spin(), "/usr/bin/python3", "-Ic", program, path).stdout
    assert printed == hmac.digest(bytes(32), b"a", "sha256").hex() + "\n"


@pytest.mark.parametrize("hostile", ["hmac"], indirect=True)
def test_an_owner_chooses_neither_a_stand_in_nor_the_size_of_an_hmac(lab, hostile):
    (lab.customer.file(path := lab.customer.private / "secret")).write_bytes(os.urandom(32))

    def run(alter):
        hostile.alter = alter
        return lab.cdn.run(
            *hostile.deployment.spin(), "/usr/bin/python3", "-Ic", MAC, path, check=False
        ).stdout

    def resized(request, reply):
        return [changed(reply, data=b"a" * size) if request.HasField("perform") else reply]

    # TLS derives its secrets by an HMAC under this key.
    def zeroes(_, reply):
        return [
            changed(reply, stand_in={"content": bytes(32)}) if reply.reply.HasField("stand_in") else reply
        ]

    for size in (31, 32, 33):
        assert run(resized) == ("61" * 32 + "\n") * (size == 32)
    hostile.requests.clear()
    assert run(zeroes) == "" and not any(it.HasField("perform") for it in hostile.requests.values())
