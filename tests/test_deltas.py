"""Two secrets of one length send the CDN the same messages, released bytes excepted.

A search finds only copies of a secret. This finds anything that depends on one, however it was computed.
"""

import base64
import io
import os
import random
import re
import struct
import subprocess
import tempfile
from collections import Counter

import pytest
from google.protobuf import descriptor_pb2, message_factory
from guest import build

from lab import Key, policy
from lab.deployment import CAPTURE, REPOSITORY

RULES = """
secrets:
  data: { owner: customer, visits: process }
  open: { owner: customer, visits: process, branches: public }
  key: { owner: customer, visits: process, release: [openssl/sign] }
resources:
  - { path: /run/customer/data, owner: customer, secret: data }
  - { path: /run/customer/open, owner: customer, secret: open }
  - { path: /run/customer/tls.key, owner: customer, secret: key, format: private-key }
"""
SECRETS = [bytes(32), bytes([1, 254, 255, 128]) + random.Random(1).randbytes(28)]
SIGNATURE_PAGE = 0x1000_0000
SIGNATURES = 16


def message_types():
    sources = REPOSITORY / "lib/wire/proto"
    with tempfile.NamedTemporaryFile() as output:
        options = [f"-I{sources}", "--include_imports", f"-o{output.name}"]
        subprocess.run(["protoc", *options, "peer.proto", "delta.proto"], check=True, timeout=60)
        return message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(output.read()).file)


TYPES = message_types()


def envelopes(capture):
    at = 0
    while at < len(capture):
        (size,) = struct.unpack_from("<I", capture, at)
        yield TYPES["spin.peer.Envelope"].FromString(capture[at + 4 : at + 4 + size])
        at += 4 + size


def words(page):
    """The position and value of each word that has changed."""
    lines = zip((line for line in range(64) if page.lines >> line & 1), page.words, strict=True)
    data = io.BytesIO(page.data)
    return [
        (8 * line + word, bytes(8) if page.zeroed >> line & 1 else data.read(8))
        for line, chosen in lines
        for word in range(8)
        if chosen >> word & 1
    ]


def describe(envelope, public):
    """A message as lines of text, without its clock reading, its signature or the bytes `public`."""
    envelope.ClearField("conversation")  # The CDN's own number for it.
    if not envelope.HasField("move"):
        return str(envelope).splitlines()
    delta = TYPES["spin.delta.Delta"].FromString(envelope.move.delta.replace(public, bytes(len(public))))
    memory = [
        f"{page.address + 8 * word:#x}: {value.hex()}"
        for page in delta.pages
        for word, value in words(page)
        if page.address != SIGNATURE_PAGE
    ]
    memory += [f"0xregister{word}: {value.hex()}" for word, value in words(delta.thread.registers)]
    delta.thread.ClearField("registers")
    delta.ClearField("pages")
    delta.ClearField("monotonic")
    for release in delta.report.releases:
        release.ClearField("bytes")  # It follows from the signature's length.
    envelope.move.ClearField("delta")
    return [*str(envelope).splitlines(), *str(delta).splitlines(), *memory]


def renumber(messages):
    """The CDN's kernel picks the handle of each open file. This counts them from zero instead."""
    numbers = {}

    def count(handle):
        return str(numbers.setdefault(handle[0], len(numbers)))

    return [[re.sub(r"(?<= handle: )\d+$", count, line) for line in lines] for lines in messages]


def observe(lab, deployment, path, content, *command, public=b""):
    """Runs a command on a file of the customer's. Gives its result, and all that the CDN's Spry received."""
    capture = lab.cdn.file(CAPTURE)
    lab.customer.file(path).write_bytes(content)
    os.utime(lab.customer.file(path), (0, 0))
    start = capture.stat().st_size
    # Lazy binding leaves an XSAVE header on the stack, which varies with when tasks were switched.
    environment = {"LD_BIND_NOW": "1", "LC_ALL": "C", "PERL_HASH_SEED": "0"}
    result = lab.cdn.run(build("repeatable"), *deployment.spin(), *command, env=environment, check=False)
    messages = list(envelopes(capture.read_bytes()[start:]))
    assert any(message.HasField("move") for message in messages)
    kept = [message for message in messages if message.WhichOneof("kind") != "alive"]
    return result, renumber([describe(message, public) for message in kept])


@pytest.fixture
def received(lab, deploy):
    """Runs a scenario, and gives the messages."""
    deployment, guest = deploy(policy(lab, RULES), capture=True), build("deltas", libraries=("-lcrypto",))

    def received(scenario, name, content, public=b""):
        path = lab.customer.private / name
        command = [guest, scenario, path, SIGNATURE_PAGE, SIGNATURES]
        result, messages = observe(lab, deployment, path, content, *command, public=public)
        assert result.returncode == 0, result.stderr
        return messages

    received("arithmetic", "data", SECRETS[0])  # From now on, the customer has the program's files.
    return received


def differences(first, second):
    """The lines that one run has more of, by the number of their message."""
    assert len(first) == len(second)
    pairs = [(number, a, b) for number, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]
    counts = {number: (Counter(a), Counter(b)) for number, a, b in pairs}
    return {number: sorted((a - b) + (b - a)) for number, (a, b) in counts.items()}


@pytest.mark.parametrize(
    "scenario",
    [
        "arithmetic",
        "zeroed_table",
        "discarded_table",
        "initialised_table",
        "same_or_changed",
        "registers",
        "heap",
    ],
)
def test_computing_with_a_secret_does_not_show(received, scenario):
    assert differences(*(received(scenario, "data", secret) for secret in SECRETS)) == {}


def test_branching_on_a_secret_shows_if_it_is_allowed(received):
    found = differences(*(received("branch", "open", secret) for secret in SECRETS))
    assert any(line.startswith("0x") for lines in found.values() for line in lines)


def der(key):
    return base64.b64decode("".join(key.pem().splitlines()[1:-1]))


def pem(encoding):
    return b"-----BEGIN PRIVATE KEY-----\n%s-----END PRIVATE KEY-----\n" % base64.encodebytes(encoding)


def with_numbers(key, **numbers):
    """The key's file with other secret numbers, each as long as the one that it replaces."""
    original = der(key)
    encoding = bytearray(original)
    for name, old in key.secret_numbers().items():
        if name in numbers:
            at = original.index(old)
            encoding[at : at + len(old)] = numbers[name].to_bytes(len(old))
    return pem(encoding)


def assert_all_alike(received, files):
    first, *others = (received("sign", "tls.key", file) for file in files)
    for other in others:
        assert differences(first, other) == {}


@pytest.mark.parametrize("kind", ["P-256", "P-384"])
@pytest.mark.sampled
def test_ecdsa(lab, received, kind):
    """OpenSSL does not check a scalar against its public point. Each scalar brings other nonces too."""
    key, bits, generator = Key(lab.customer, kind), int(kind[2:]), random.Random(2)
    lengths = [bits, bits - 1, bits - 7, bits - 8]
    *files, short = (with_numbers(key, priv=generator.getrandbits(n - 1) | 1 << n - 1) for n in lengths)
    assert_all_alike(received, files)

    # OpenSSL 3.0 skips leading zero bytes by branching, so one byte fewer is labelled. 3.5 does not.
    found = differences(*(received("sign", "tls.key", file) for file in (files[0], short)))
    sizes = {line.strip() for lines in found.values() for line in lines}
    assert sizes in ({f"length: {bits // 8}", f"length: {bits // 8 - 1}"}, set())


def test_ed25519(lab, received):
    """The public key is derived from the secret, and so differs too."""
    keys = [Key(lab.customer, "Ed25519", name) for name in "ab"]
    for seed, key in enumerate(keys):
        key.file.write_bytes(with_numbers(key, priv=random.Random(seed).getrandbits(256)))
    runs = [received("sign", "tls.key", key.file.read_bytes(), key.public_bytes()) for key in keys]
    assert differences(*runs) == {}
    assert differences(*(received("sign", "tls.key", key.file.read_bytes()) for key in keys))


def lengths(number):
    """In DER, and without leading zeroes. Both are public."""
    return number.bit_length() // 8, (number.bit_length() + 7) // 8


def test_rsa_with_its_primes_exchanged(lab, received):
    """The only other valid key with the same modulus. Every number that signing uses is different."""
    for _ in range(100):
        key = Key(lab.customer, "RSA-2048")
        numbers = {name: int.from_bytes(value) for name, value in key.secret_numbers().items()}
        p, q, dp, dq = (numbers[name] for name in ("prime1", "prime2", "exponent1", "exponent2"))
        other = {"prime1": q, "prime2": p, "exponent1": dq, "exponent2": dp, "coefficient": pow(p, -1, q)}
        if all(lengths(value) == lengths(numbers[name]) for name, value in other.items()):
            return assert_all_alike(received, [with_numbers(key), with_numbers(key, **other)])
    pytest.fail("no key's numbers kept their lengths")


def test_rsa_with_unrelated_numbers(lab, received):
    """OpenSSL signs with them, finds the result wrong, and signs again with the private exponent."""
    key, generator = Key(lab.customer, "RSA-2048"), random.Random(3)
    numbers = {name: int.from_bytes(value) for name, value in key.secret_numbers().items()}
    del numbers["privateExponent"]

    def unrelated():
        changed = {name: value ^ generator.getrandbits(990) << 1 for name, value in numbers.items()}
        return with_numbers(key, **changed)

    assert_all_alike(received, [unrelated() for _ in range(3)])
