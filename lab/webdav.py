"""The servers in examples/webdav, with the customer's password file and tree, and a client for them."""

import hashlib
import secrets
from collections.abc import Sequence
from contextlib import suppress

from lab.deployment import REPOSITORY
from lab.hosts import Lab, Word

EXAMPLE = REPOSITORY / "examples/webdav"
POLICY = (EXAMPLE / "policy.yaml").read_text()
SERVERS: dict[str, list[Word]] = {
    "lighttpd": ["lighttpd", "-D", "-f", EXAMPLE / "lighttpd.conf"],
    "nginx": ["nginx", "-c", EXAMPLE / "nginx.conf", "-e", "stderr"],
}
USERS = ("alice", "bob")


class Dav:
    """One of `SERVERS` on the CDN. lighttpd asks for digest authentication, and nginx for basic."""

    def __init__(self, lab: Lab, server: str, under: Sequence[Word]) -> None:
        self.host, self.server, self._is_digest = lab.cdn, server, server == "lighttpd"
        self.passwords = {user: secrets.token_urlsafe(12) for user in USERS}
        self.secrets: dict[str, bytes] = {}  # The hashes in the password file.
        self.password_file = lab.customer.file(lab.customer.private / "passwords")
        self.password_file.write_text("".join(self._entry(user) for user in USERS))
        self.tree = lab.customer.file(lab.customer.private / "dav")
        self.tree.mkdir()
        self.process = self.host.spawn(*under, *SERVERS[server], name=server)

    def _entry(self, user: str) -> str:
        if self._is_digest:
            self.secrets[user] = hashlib.md5(f"{user}:dav:{self.passwords[user]}".encode()).digest()
            return f"{user}:dav:{self.secrets[user].hex()}\n"
        line = self.host.run("openssl", "passwd", "-apr1", "-stdin", stdin=self.passwords[user]).stdout
        self.secrets[user] = line.strip().removeprefix("$apr1$").encode()
        return f"{user}:{line}"

    def ready(self) -> "Dav":
        def listens() -> bool:
            with suppress(ConnectionError), self.host.connect(80):
                return True
            return False

        self.process.wait_until(listens, "it to listen")
        return self

    def request(
        self, method: str, path: str, *options: Word, user: str = "bob", password: str = ""
    ) -> tuple[int, str]:
        """The status and the body. The password is the user's own unless one is given."""
        scheme = "--digest" if self._is_digest else "--basic"
        login = [scheme, "--user", f"{user}:{password or self.passwords[user]}"]
        curl = ["curl", "-qsS", "--noproxy", "*", "--write-out", "%{http_code}", "--request", method]
        output = self.host.run(*curl, *login, *options, f"http://127.0.0.1{path}").stdout
        return int(output[-3:]), output[:-3]
