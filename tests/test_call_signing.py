"""Every way to sign with OpenSSL by calls, and what becomes of any other use of a stand-in."""

import functools
import hashlib
import os
import subprocess

import pytest
from guest import HOME, PEER, Trial, build

MESSAGE = b"a message"
CURVES = ["P-192", "P-256", "P-384", "P-521", "secp256k1", "brainpoolP256r1"]
KINDS = {
    "RSA": "RSA -pkeyopt rsa_keygen_bits:2048",
    "RSA-2049": "RSA -pkeyopt rsa_keygen_bits:2049 -pkeyopt rsa_keygen_pubexp:3",
    "RSA-3-primes": "RSA -pkeyopt rsa_keygen_bits:2048 -pkeyopt rsa_keygen_primes:3",
    "RSA-PSS": "RSA-PSS -pkeyopt rsa_keygen_bits:2048",
    **{curve: f"EC -pkeyopt ec_paramgen_curve:{curve}" for curve in CURVES},
    "Ed25519": "ED25519",
    "Ed448": "ED448",
    "SM2": "SM2",
}
FAMILIES = ["RSA", "P-256", "Ed25519"]
PSS = ["-pkeyopt", "rsa_padding_mode:pss"]


def openssl(*arguments, stdin=b""):
    command = ["openssl", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, check=True, timeout=60).stdout


@functools.cache
def pem(kind):
    return openssl("genpkey", "-algorithm", *KINDS[kind].split())


class Signer(Trial):
    def give(self, kind, content=None, **fields):
        """Makes a key the customer's."""
        self.kind, self.key = kind, self.file("private/key", content or pem(kind))
        self.message = self.file("message", MESSAGE)
        self.secrets["key"] = {"owner": PEER, "visits": "call", "release": "sign"}
        self.rule(path=self.key, owner=PEER, secret="key", format="private-key", **fields)

    def run(self, *command, **options):
        return self.spin("on-demand", *command, **options)

    def hashing(self):
        return ["-rawin", "-in", self.message, *([] if self.kind.startswith("Ed") else ["-digest", "sha256"])]

    def sign(self, *options, mode="on-demand"):
        return self.spin(mode, "openssl", "pkeyutl", "-sign", "-inkey", self.key, *self.hashing(), *options)

    def is_signed(self, request):
        verdict = self.native("openssl", "req", "-verify", "-noout", stdin=request)
        return b"verify OK" in verdict.stdout + verdict.stderr

    def verify(self, outcome, *options):
        """The signature is the real key's, and one call made it."""
        assert outcome.status == 0 and outcome.stderr.count(b"\n") == 1  # That it is a trial.
        assert {move["scope"] for move in outcome.events("migrate")} == {"call"}
        files = ["-inkey", self.file("real", pem(self.kind)), "-sigfile", self.file("sig", outcome.stdout)]
        openssl("pkeyutl", "-verify", *files, *self.hashing(), *options)


@pytest.fixture
def trial(tmp_path):
    return Signer(tmp_path)


def signer(linking="dynamic"):
    return build("signer", linking, ("-lcrypto",))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "SM2"])
@pytest.mark.serves("OpenSSL 3", "sign", "`openssl`")
def test_each_algorithm_signs(trial, kind):
    trial.give(kind)
    trial.verify(outcome := trial.sign())
    assert outcome.visits(PEER) == outcome.visits(HOME) == len(outcome.events("release")) == 1


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_call_is_the_same_in_tracked_code(trial, kind):
    trial.give(kind)
    trial.verify(trial.sign(mode="always"))


@pytest.mark.parametrize(
    "option", ["rsa_pss_saltlen:digest", "rsa_pss_saltlen:max", "rsa_pss_saltlen:0", "rsa_mgf1_md:sha512"]
)
def test_pss_keeps_its_parameters(trial, option):
    trial.give("RSA")
    outcome = trial.sign(*PSS, "-pkeyopt", option)
    # These pad the block themselves, and the owner takes only a padding that it can tell from a ciphertext.
    if tuple(map(int, openssl("version").split()[1].split(b".")[:2])) >= (3, 4) and option.endswith(
        ("max", "sha512")
    ):
        assert outcome.status and outcome.stdout == b"" and outcome.reports("signing it could decrypt")
    else:
        trial.verify(outcome, *PSS, "-pkeyopt", option)


@pytest.mark.parametrize("hash", ["sha1", "sha512", "sha3-384", ""])
def test_a_digest_is_signed_just_as_it_is_natively(trial, hash):
    trial.give("RSA")
    digest = trial.file("digest", hashlib.new(hash.replace("-", "_") or "sha512", MESSAGE).digest())
    command = ["openssl", "pkeyutl", "-sign", "-inkey", trial.key, "-in", digest]
    command += ["-pkeyopt", f"digest:{hash}"] if hash else []
    assert trial.run(*command).behaviour == trial.native(*command).behaviour


@pytest.mark.parametrize(
    ("kind", "scenario"),
    [
        *(("RSA", it) for it in ["sign_final", "rsa_sign", "own_padding"]),
        ("RSA-2049", "own_padding"),
        *(("P-256", it) for it in ["sign_final", "ecdsa_sign", "ecdsa_do_sign", "ecdsa_do_sign_ex"]),
        *((kind, it) for kind in FAMILIES for it in ["duplicate", "encode_and_decode", "hand_on", "threads"]),
    ],
)
def test_each_interface_signs(trial, kind, scenario):
    trial.give(kind)
    trial.verify(trial.run(signer(), scenario, trial.key), *(PSS if scenario == "own_padding" else []))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_static_program_signs(trial, kind):
    trial.give(kind)
    trial.verify(trial.run(signer("static"), "digest_sign", trial.key))


FORMS = {
    "traditional": lambda key: openssl("pkey", "-traditional", stdin=key),
    "DER": lambda key: openssl("pkey", "-outform", "DER", stdin=key),
    "PKCS#8 DER": lambda key: openssl("pkcs8", "-topk8", "-nocrypt", "-outform", "DER", stdin=key),
    "from Windows": lambda key: b"\xef\xbb\xbf" + key.replace(b"\n", b"\r\n") + b"\r\n",
    "with text": lambda key: openssl("pkey", "-text", stdin=key),
    "before another": lambda key: key + pem("P-384"),
    "compressed": lambda key: openssl("pkey", "-ec_conv_form", "compressed", stdin=key),
}


@pytest.mark.parametrize(
    ("kind", "form"),
    [(kind, form) for kind in ["RSA", "P-256"] for form in FORMS if (kind, form) != ("RSA", "compressed")]
    + [("Ed448", "DER")],
)
def test_each_form_of_file_signs(trial, kind, form):
    trial.give(kind, FORMS[form](pem(kind)))
    trial.verify(trial.sign())


@pytest.mark.parametrize(("kind", "cipher"), [("RSA", "-aes256"), ("P-256", "-des3"), ("Ed25519", "-aes128")])
def test_an_encrypted_key_signs_and_its_password_stays_away(trial, kind, cipher):
    password = trial.file("private/password", b"open sesame\n")
    trial.give(
        kind, openssl("pkey", cipher, "-passout", "pass:open sesame", stdin=pem(kind)), password=password
    )
    trial.rule(path=password, owner=PEER, secret="key")
    trial.verify(trial.sign("-passin", f"file:{password}"))
    copied = trial.run("cat", password)
    assert copied.stdout == b"" and copied.reports("stand-in for a key's password")
    assert trial.run("grep", "-q", "sesame", password).status == 1
    assert trial.native("grep", "-q", "sesame", password).status == 0


@pytest.mark.parametrize("kind", [*FAMILIES, "Ed448"])
def test_the_public_key_is_the_real_one(trial, kind):
    trial.give(kind)
    assert trial.run("openssl", "pkey", "-in", trial.key, "-pubout").stdout == openssl(
        "pkey", "-pubout", stdin=pem(kind)
    )
    request = trial.run("openssl", "req", "-new", "-subj", "/CN=a", "-key", trial.key).stdout
    assert trial.is_signed(request)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    "command",
    [
        "cat",
        "base64",
        "sha256sum",
        "openssl pkey -in",
        "openssl pkey -outform DER -in",
        "openssl pkey -noout -text -in",
        "openssl pkey -aes256 -passout pass:1234 -in",
        "openssl pkcs8 -topk8 -nocrypt -in",
        "openssl pkcs8 -topk8 -passout pass:1234 -in",
        "openssl pkcs12 -export -nocerts -passout pass:1234 -inkey",
        "openssl pkcs12 -export -nocerts -keypbe NONE -passout pass:1234 -inkey",
        "secret_number",
    ],
)
def test_no_copy_of_a_stand_in_is_written(trial, kind, command):
    trial.give(kind)
    command = [signer(), command, trial.key] if command == "secret_number" else [*command.split(), trial.key]
    native, outcome = trial.native(*command), trial.run(*command)
    assert native.status == 0 and len(outcome.stdout) < len(native.stdout)
    assert outcome.reports("refused write", "stand-in for the key in", 'secret "key" of customer')


def test_a_loaded_keys_file_is_not_copied_as_a_message(trial):
    trial.give("P-256")
    certificate = trial.file("certificate", openssl("req", "-x509", "-subj", "/CN=a", "-key", trial.key))
    command = ["openssl", "cms", "-sign", "-binary", "-signer", certificate, "-inkey", trial.key, "-in"]
    assert MESSAGE in trial.run(*command, trial.message).stdout
    assert b"PRIVATE KEY" in trial.native(*command, trial.key).stdout
    outcome = trial.run(*command, trial.key)
    assert outcome.status and b"PRIVATE KEY" not in outcome.stdout


def test_a_key_that_is_never_loaded_keeps_the_tripwire_to_itself(trial):
    trial.give("RSA")
    other = trial.file("private/other", pem("P-256"))
    trial.rule(path=other, owner=PEER, secret="key", format="private-key")
    request = trial.run(
        "openssl", "req", "-new", "-subj", "/CN=a", "-passin", f"file:{other}", "-key", trial.key
    )
    assert trial.is_signed(request.stdout)
    certificate = trial.file("certificate", openssl("req", "-x509", "-subj", "/CN=a", "-key", trial.key))
    program = (
        "import ssl, sys; a = open(sys.argv[1]).read(); ssl.SSLContext(17).load_cert_chain(*sys.argv[2:])"
    )
    outcome = trial.run(
        "/usr/bin/python3", "-IS", "-c", f"{program}; print(a)", other, certificate, trial.key
    )
    assert outcome.stdout == b"" and outcome.reports("refused write", "private/other")


def test_a_strangers_signature_that_looks_like_a_marker_is_only_invalid(trial):
    trial.give("P-256")
    r = b"Sp\x9a\xf1\x1d\xc4In" + b"A" * 16
    signature = trial.file("forged", b"\x30\x1d\x02\x18" + r + b"\x02\x01\x01")
    command = ["openssl", "dgst", "-prverify", trial.key, "-signature", signature, trial.message]
    native, outcome = trial.native(*command), trial.run(*command)
    assert outcome.status == native.status == 1 and b"stopped" not in outcome.stderr


def test_a_directory_of_keys_can_be_opened(trial):
    directory = trial.file("private/unused", b"").with_name("keys")
    directory.mkdir()
    trial.file("private/keys/key", pem("P-256"))
    trial.secrets["key"] = {"owner": PEER, "visits": "call", "release": "sign"}
    trial.rule(path=f"{directory.parent}/**", owner=PEER, secret="key", format="private-key")
    program = "import os, sys; print(os.listdir(fd := os.open(sys.argv[1], 0))); os.read(fd, 1)"
    outcome = trial.run("/usr/bin/python3", "-IS", "-c", program, directory)
    assert outcome.stdout == b"['key']\n" and b"IsADirectoryError" in outcome.stderr


# Signs with Python's own numbers, and so stands for any library that has no summary.
OWN_RSA = """import base64, sys
if len(sys.argv) > 2:
    import ssl
    ssl.create_default_context(cafile=sys.argv[2])
der = base64.b64decode("".join(open(sys.argv[1]).read().splitlines()[1:-1]))
n, d = int.from_bytes(der[11:268]), der[277 : 277 + int.from_bytes(der[275:277])]
signature = 1
for bit in f"{int.from_bytes(d[:8]):b}":
    signature = signature * signature * (3 if bit == "1" else 1) % n
sys.stdout.buffer.write(signature.to_bytes(256))
"""


@pytest.mark.parametrize("also_loads_a_certificate", [False, True])
def test_a_library_with_no_summary_emits_no_signature(trial, also_loads_a_certificate):
    trial.give("RSA", FORMS["traditional"](pem("RSA")))
    certificate = trial.file("certificate", openssl("req", "-x509", "-subj", "/CN=a", "-key", trial.key))
    command = ["/usr/bin/python3", "-IS", "-c", OWN_RSA, trial.key, *[certificate][:also_loads_a_certificate]]
    assert len(trial.native(*command).stdout) == 256
    outcome = trial.run(*command)
    assert (
        outcome.status
        and outcome.stdout == b""
        and outcome.reports("python3", "OpenSSL 3", "visits: process")
    )


@pytest.mark.parametrize("kind", [*FAMILIES, "Ed448"])
@pytest.mark.serves("GnuTLS", "sign", "`certtool`")
def test_certtool_signs_a_request_and_exports_no_key(trial, kind):
    trial.give(kind)
    template = trial.file("template", b'cn = "a"\n')
    request = trial.run(
        "certtool", "--generate-request", "--no-text", "--template", template, "--load-privkey", trial.key
    )
    assert trial.is_signed(request.stdout)
    export = ["certtool", "--to-p8", "--password=", "--load-privkey", trial.key]
    outcome = trial.run(*export)
    assert (
        b"BEGIN" in trial.native(*export).stdout
        and b"BEGIN" not in outcome.stdout
        and outcome.reports("export")
    )


@pytest.mark.long
def test_gnutls_loads_a_stand_in_whichever_digit_has_the_tripwire(trial):
    """Each run has a new stand-in. One digit in about 30 takes the base64 decoder another way."""
    trial.give("P-256")
    command = ["certtool", "--generate-request", "--template", trial.file("template", b'cn = "a"\n')]
    assert [trial.run(*command, "--load-privkey", trial.key).status for _ in range(200)] == [0] * 200


@pytest.mark.parametrize(
    ("kind", "command", "message"),
    [
        ("RSA", "pkeyutl -decrypt -in {block} -inkey", "would decrypt"),
        ("RSA", "rsautl -sign -raw -in {block} -inkey", "could decrypt"),
        ("RSA", "dgst -sigopt rsa_padding_mode:x931 -sign", "X9.31"),
        ("P-256", "pkeyutl -derive -peerkey {public} -inkey", "agree on a key"),
        *((kind, "pkey -check -noout -in", "check") for kind in ("RSA", "Ed25519")),
        ("SM2", "pkey -pubout -in", "does not cover SM2"),
    ],
)
def test_what_is_no_signature_fails_by_name(trial, kind, command, message):
    trial.give(kind)
    public = trial.file("public", openssl("pkey", "-pubout", stdin=pem(kind)))
    block = openssl("pkeyutl", "-encrypt", "-inkey", trial.key, stdin=MESSAGE) if kind == "RSA" else b""
    words = command.format(block=trial.file("block", block), message=trial.message, public=public).split()
    assert trial.native("openssl", *words, trial.key).status == 0
    outcome = trial.run("openssl", *words, trial.key)
    assert outcome.status and outcome.stdout == b"" and outcome.reports(message)


def test_an_ec_key_passes_its_check_as_the_real_one_does(trial):
    trial.give("P-256")
    outcome = trial.run("openssl", "pkey", "-check", "-noout", "-in", trial.key)
    assert (outcome.status, outcome.stdout) == (0, b"Key is valid\n")


def test_without_a_release_nothing_is_signed(trial):
    trial.give("P-256")
    del trial.secrets["key"]["release"]
    outcome = trial.sign()
    assert outcome.stdout == b"" and outcome.reports("lacks `sign`", "only customer can add it")


def test_the_owner_is_not_shown_a_secret_of_homes(trial):
    trial.give("P-256")
    secret, public = trial.secret("own", HOME, os.urandom(32)), trial.file("public", os.urandom(32))
    refused, control = (trial.run(signer(), "secret_input", trial.key, path) for path in (secret, public))
    assert refused.reports("its input is labelled") and (refused.visits(PEER), control.visits(PEER)) == (0, 1)


def test_one_process_makes_both_kinds_of_visit(trial):
    trial.give("P-256")
    other = trial.file("private/other", pem("RSA"))
    trial.secrets["other"] = {"owner": PEER, "release": "sign"}
    trial.rule(path=other, owner=PEER, secret="other", format="private-key")
    request = ["req", "-new", "-subj", "/CN=a", "-key"]
    for leaf, authority in [(trial.key, other), (other, trial.key)]:
        certificate = trial.file("authority", openssl(*request, authority, "-x509"))
        outcome = trial.run("openssl", *request, leaf, "-CA", certificate, "-CAkey", authority)
        openssl("verify", "-CAfile", certificate, stdin=outcome.stdout)
        assert any(move.get("first") for move in outcome.events("migrate"))
        assert any(move.get("scope") == "call" for move in outcome.events("migrate")) == (
            authority == trial.key
        )


def test_a_stand_in_has_the_files_size_and_times(trial):
    trial.give("P-256")
    show = (
        "import os, sys; s = os.fstat(fd := os.open(sys.argv[1], 0)); print(s[:7], s[8], os.lseek(fd, 0, 2))"
    )
    command = ["/usr/bin/python3", "-IS", "-c", show, trial.key]
    assert trial.run(*command).behaviour == trial.native(*command).behaviour
