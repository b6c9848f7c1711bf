"""A site's private key, made on its owner's host, and its self-signed certificate."""

import base64
import hashlib
import re

from lab.hosts import Host

KINDS = {
    "RSA-2048": "RSA -pkeyopt rsa_keygen_bits:2048",
    "RSA-4096": "RSA -pkeyopt rsa_keygen_bits:4096",
    "P-256": "EC -pkeyopt ec_paramgen_curve:P-256",
    "P-384": "EC -pkeyopt ec_paramgen_curve:P-384",
    "P-521": "EC -pkeyopt ec_paramgen_curve:P-521",
    "Ed25519": "ED25519",
    "Ed448": "ED448",
    "SM2": "SM2",
}
PUBLIC_NUMBERS = {"modulus", "pub"}


class Key:
    def __init__(self, owner: Host, kind: str, name: str = "tls.key", site: str = "localhost") -> None:
        self.owner, self.kind = owner, kind
        self.path = owner.private / name  # As the owner sees it.
        self.file = owner.file(self.path)  # As we see it.
        owner.run("openssl", "genpkey", "-algorithm", *KINDS[kind].split(), "-out", self.path)
        names = ["-subj", f"/CN={site}", "-addext", f"subjectAltName=DNS:{site}"]
        self.certificate = owner.run("openssl", "req", "-x509", "-key", self.path, *names).stdout

    def pem(self, *options: str) -> str:
        """What `openssl pkey` makes of it."""
        return self.owner.run("openssl", "pkey", "-in", self.path, *options).stdout

    def public_bytes(self) -> bytes:
        """The end of the public key's encoding."""
        return base64.b64decode("".join(self.pem("-pubout").splitlines()[1:-1]))[-32:]

    def secret_numbers(self) -> dict[str, bytes]:
        """By OpenSSL's names, and big-endian."""
        fields = re.findall(r"^(\w+):\n((?: +[0-9a-f:]+\n)+)", self.pem("-noout", "-text"), re.MULTILINE)
        numbers = {
            name: bytes.fromhex(digits.replace(":", ""))
            for name, digits in fields
            if name not in PUBLIC_NUMBERS
        }
        if self.kind == "Ed25519":
            numbers["expanded priv"] = hashlib.sha512(numbers["priv"]).digest()
        return numbers
