"""Keys that are not plain PEM work from the customer's host too. test_ssh.py has OpenSSH's format."""

import pytest

from lab import Key, Search
from lab.deployment import CAPTURE
from lab.nginx import POLICY


def assert_only_the_customer_has(lab, key, secrets):
    """The CDN's files include every message that its Spry received, decrypted."""
    search = Search(secrets)
    assert search.in_memory(lab.customer.twins())
    assert Search({"public key": key.public_bytes()}).in_files([lab.cdn.file(CAPTURE)])
    assert not search.in_memory(lab.cdn.pids())
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())


@pytest.mark.parametrize(
    ("kind", "writer"),
    [("RSA-2048", ["rsa", "-traditional"]), ("P-256", ["ec"]), ("Ed25519", ["pkcs8", "-topk8", "-nocrypt"])],
    ids=["pkcs1", "sec1", "pkcs8"],
)
def test_a_server_signs_with_a_key_in_der(lab, deploy, kind, writer):
    key, deployment = Key(lab.customer, kind), deploy(POLICY, capture=True)
    numbers, der = key.secret_numbers(), lab.customer.private / "der"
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
    assert_only_the_customer_has(lab, key, numbers)
