"""What the OpenSSL summaries cover, beyond the keys that the nginx tests use, and what they must not."""

import subprocess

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


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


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
def test_other_keys(trial, kind):
    assert_signs(trial, KEYS[kind])


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("algorithm", ["RSA", "EC -pkeyopt ec_paramgen_curve:P-256"], ids=["RSA", "P-256"])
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
