"""Keys that are not plain PEM work from the customer's host too. test_ssh.py has OpenSSH's format."""

import base64
import re

import pytest

from lab import Key, Search, Site
from lab.deployment import CAPTURE
from lab.nginx import CALLS, CONFIGURATION, PAGE, POLICY

PASSWORD = "Zq7vTm2Kx9RbLw4YpHc8"
ENCRYPTED = POLICY.replace("openssl/sign", "openssl/sign, openssl/encrypted-key") + (
    """\
    password: /run/customer/passwords
  - { path: /run/customer/passwords, owner: customer, secret: tls-key }
"""
)


def assert_only_the_customer_has(lab, public, secrets):
    """The CDN's files include every message that its Spry received, decrypted."""
    search = Search(secrets)
    assert search.in_memory(lab.customer.twins())
    assert Search({"public key": public}).in_files([lab.cdn.file(CAPTURE)])
    assert not search.in_memory(lab.cdn.pids())
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())


@pytest.mark.parametrize(
    ("kind", "writer"),
    [("RSA-2048", ["rsa", "-traditional"]), ("P-256", ["ec"]), ("Ed25519", ["pkcs8", "-topk8", "-nocrypt"])],
    ids=["pkcs1", "sec1", "pkcs8"],
)
@pytest.mark.sampled
def test_a_server_signs_with_a_key_in_der(lab, deploy, kind, writer):
    key, deployment = Key(lab.customer, kind), deploy(POLICY, capture=True)
    numbers, public, der = key.secret_numbers(), key.public_bytes(), lab.customer.private / "der"
    lab.customer.run("openssl", *writer, "-in", key.path, "-outform", "DER", "-out", der)
    lab.customer.file(der).replace(key.file)
    certificate = lab.directory / "tls.crt"
    certificate.write_text(key.certificate)

    options = ["-accept", "127.0.0.1:443", "-www", "-cert", certificate, "-key", key.path, "-keyform", "DER"]
    server = lab.cdn.spawn(*deployment.spin(), "openssl", "s_server", *options, "-no_dhe")
    server.wait_for_output("ACCEPT")
    with deployment.trace.recording() as moves:
        curl = lab.cdn.run("curl", "-qsS", "--noproxy", "*", "--cacert", certificate, "https://localhost/")
    assert "s_server" in curl.stdout
    assert [move.destination for move in moves] == ["customer", "cdn"]
    assert_only_the_customer_has(lab, public, numbers)


def renamed(pem, label):
    return re.sub(r"(BEGIN|END) [A-Z ]+", rf"\1 {label}", pem)


UNTIDY = {
    "pkcs8-as-ec": ("P-256", lambda key: renamed(key.pem(), "EC PRIVATE KEY")),
    "pkcs8-as-rsa": ("RSA-2048", lambda key: renamed(key.pem(), "RSA PRIVATE KEY")),
    "plain-as-encrypted": ("P-256", lambda key: renamed(key.pem(), "ENCRYPTED PRIVATE KEY")),
    "text-first": ("RSA-2048", lambda key: key.pem("-text", "-noout") + key.pem()),
    "text-last": ("P-256", lambda key: key.pem("-text")),
    "pasted": ("P-256", lambda key: key.pem().replace("\n", "\xa0\r\n") + "\0"),
    "unknown-block": ("P-256", lambda key: renamed(key.certificate, "PKCS7") + key.pem()),
}


@pytest.mark.parametrize("layout", UNTIDY)
@pytest.mark.sampled
def test_an_untidy_key_file_that_native_nginx_loads_works(lab, deploy, layout):
    kind, content = UNTIDY[layout]
    key, deployment = Key(lab.customer, kind), deploy(POLICY, capture=True)
    numbers, public = key.secret_numbers(), key.public_bytes()
    key.file.write_text(content(key))
    assert Site(lab, lab.customer, key).ready().curl().stdout == PAGE
    assert Site(lab, lab.cdn, key, deployment.spin()).ready().curl().stdout == PAGE
    assert_only_the_customer_has(lab, public, numbers)


@pytest.mark.parametrize("layout", UNTIDY)
@pytest.mark.sampled
def test_an_untidy_key_file_has_a_stand_in(lab, deploy, layout):
    kind, content = UNTIDY[layout]
    key, deployment = Key(lab.customer, kind), deploy(CALLS, capture=True)
    search = Search(key.secret_numbers())
    key.file.write_text(content(key))
    assert Site(lab, lab.cdn, key, deployment.spin()).ready().curl().stdout == PAGE
    assert search.in_files(lab.customer.own_files())
    assert not search.in_memory(lab.cdn.pids())
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())


def serve_encrypted(lab, deployment, key, cipher, passwords):
    key.file.write_text(key.pem(cipher, "-passout", f"pass:{PASSWORD}"))
    lab.customer.file("/run/customer/passwords").write_text(passwords)
    configuration = CONFIGURATION.replace("server {", "ssl_password_file /run/customer/passwords; server {")
    return Site(lab, lab.cdn, key, deployment.spin(), configuration=configuration)


@pytest.mark.parametrize(("kind", "cipher"), [("RSA-2048", "-aes256"), ("P-256", "-des3")])
@pytest.mark.sampled
def test_nginx_decrypts_a_key_with_a_password_that_is_secret_too(lab, deploy, kind, cipher):
    key, deployment = Key(lab.customer, kind), deploy(ENCRYPTED, capture=True)
    numbers, public = key.secret_numbers(), key.public_bytes()
    site = serve_encrypted(lab, deployment, key, cipher, f"an older one\n{PASSWORD}\n").ready()
    with deployment.trace.recording() as moves:
        assert site.curl().stdout == PAGE
    assert [move.destination for move in moves] == ["customer", "cdn"]

    ciphertext = base64.b64decode("".join(key.file.read_text().splitlines()[1:-1]))[-128:]
    others = {"password": PASSWORD.encode(), "ciphertext": ciphertext}
    assert all(Search({name: text}).in_files(lab.customer.own_files()) for name, text in others.items())
    assert_only_the_customer_has(lab, public, numbers | others)


@pytest.mark.parametrize(
    ("policy", "passwords", "named"),
    [
        (ENCRYPTED, "wrong\n", "no line of its password file"),
        (ENCRYPTED.replace(", secret: tls-key }", " }"), PASSWORD, "must be as secret as the key"),
    ],
    ids=["wrong", "public"],
)
def test_an_unfit_password_is_refused_by_name(lab, deploy, policy, passwords, named):
    nginx = serve_encrypted(lab, deploy(policy), Key(lab.customer, "P-256"), "-aes256", passwords).process
    assert nginx.wait() != 0
    assert named in nginx.output()
