"""What the OpenSSL summaries cover, beyond the keys that the nginx tests use, and what they must not."""

import hashlib
import re
import subprocess
from pathlib import Path

import pytest
from guest import PEER, Trial, build

KEYS = {
    "RSA-3072": "RSA -pkeyopt rsa_keygen_bits:3072",
    "RSA-uneven-primes": "RSA -pkeyopt rsa_keygen_bits:2047",
    "RSA-three-primes": "RSA -pkeyopt rsa_keygen_primes:3",
    "RSA-PSS": "RSA-PSS",
    **{curve: f"EC -pkeyopt ec_paramgen_curve:{curve}" for curve in ["P-224", "P-521", "secp256k1"]},
}
# Masks for OPENSSL_ia32cap, which make OpenSSL choose the code that it would on an older CPU.
CPUS = {"no-avx512": ":~0xc0230000", "no-adx": ":~0xc02b0100", "no-avx": "~0x1000000000000000:0"}
P256 = "EC -pkeyopt ec_paramgen_curve:P-256"
P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
SIGN = Path(__file__).parent.parent / "policies/openssl/sign.yaml"


@pytest.fixture
def trial(tmp_path):
    trial = Trial(tmp_path)
    trial.branches = "secret"
    return trial


def openssl(*arguments, stdin=b""):
    return subprocess.run(
        ["openssl", *arguments], input=stdin, capture_output=True, check=True, timeout=60
    ).stdout


def pin_key(trial, algorithm):
    path = trial.file("private/tls.key", openssl("genpkey", "-algorithm", *algorithm.split()))
    trial.secrets["key"] = {"owner": PEER, "release": ["openssl/sign"]}
    trial.rule(path=path, owner=PEER, secret="key", format="private-key")
    return path


def assert_signs(trial, algorithm):
    key, message = pin_key(trial, algorithm), trial.file("message", b"a transcript")
    signing = trial.spin("on-demand", "openssl", "dgst", "-sign", key, message)
    assert signing.status == 0 and signing.events("release")
    openssl("dgst", "-prverify", key, "-signature", trial.file("signature", signing.stdout), message)


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.sampled
def test_other_keys(trial, kind):
    assert_signs(trial, KEYS[kind])


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("algorithm", ["RSA", P256], ids=["RSA", "P-256"])
@pytest.mark.sampled
def test_older_cpus(trial, monkeypatch, cpu, algorithm):
    monkeypatch.setenv("OPENSSL_ia32cap", CPUS[cpu])
    assert_signs(trial, algorithm)


def test_a_secret_message_is_not_authenticated(trial):
    """Under a key that the peer knows, the code would let it test guesses at the message."""
    guest, key = build("deltas", libraries=("-lcrypto",)), pin_key(trial, "ED25519")
    public = trial.spin("on-demand", guest, "authenticate", trial.file("public", key.read_bytes()))
    secret = trial.spin("on-demand", guest, "authenticate", key)
    assert (public.stdout, secret.stdout) == (b"1 1\n", b"0 0\n")
    assert secret.reports("EVP_DigestSign in", '"key"') and secret.reports("EVP_DigestSignUpdate", '"key"')
    assert not secret.events("release")


def release_without(trial, field):
    """Lists a copy of openssl/sign that lacks one of its conditions."""
    text, count = re.subn(rf"(?m)^( *){field}:.*\n(\1 +.*\n)*", "", SIGN.read_text())
    assert count == 1
    trial.secrets["key"]["release"] = [str(trial.file("lax.yaml", text.encode()))]


@pytest.mark.parametrize("algorithm", ["RSA", P256, "ED25519"], ids=["RSA", "P-256", "Ed25519"])
def test_a_static_program_signs_with_openssl(trial, algorithm):
    guest, key = build("nonces", "static", ("-lcrypto",)), pin_key(trial, algorithm)
    signing = trial.spin("on-demand", guest, "own_nonce", key)
    assert signing.status == 0 and signing.events("release")
    signature = trial.file("signature", bytes.fromhex(signing.stdout.decode()))
    message = trial.file("message", b"a transcript")
    openssl("pkeyutl", "-verify", "-rawin", "-inkey", key, "-in", message, "-sigfile", signature)


@pytest.mark.parametrize("linking", ["dynamic", "static"])
def test_a_signature_whose_nonce_home_knows_is_not_released(trial, linking):
    trial.branches = "public"  # The guest takes the key apart.
    guest, key = build("nonces", linking, ("-lcrypto",)), pin_key(trial, P256)
    refused = trial.spin("on-demand", guest, "random_nonce", key)
    assert refused.stdout.split()[1:] == [b"failed", b"0"] and not refused.events("release")
    assert refused.reports("EVP_DigestSignFinal", '"key"', "openssl/sign", "engine or provider")

    release_without(trial, "labelled")
    inverse, signature = trial.spin("on-demand", guest, "random_nonce", key).stdout.decode().split()
    halves = openssl("asn1parse", "-inform", "DER", stdin=bytes.fromhex(signature)).decode()
    r, s = (int(half, 16) for half in re.findall(r"INTEGER *:(\w+)", halves))
    nonce, digest = pow(int(inverse, 16), -1, P256_ORDER), hashlib.sha256(b"a transcript").digest()
    recovered = (s * nonce - int.from_bytes(digest)) * pow(r, -1, P256_ORDER) % P256_ORDER
    assert recovered.to_bytes(32) in openssl("pkey", "-in", key, "-outform", "DER")


def test_another_library_with_the_same_names_gets_no_key(trial):
    guest, key = build("lookalike", "static"), pin_key(trial, P256)
    refused = trial.spin("on-demand", guest, "sign", key)
    assert (refused.status, refused.stdout) == (13, b"")
    assert refused.reports('"key"', "openssl/sign", "EVP_SIGNATURE_fetch is missing", "link the program")

    release_without(trial, "defines")
    assert key.read_bytes().splitlines()[1] in trial.spin("on-demand", guest, "sign", key).stdout
