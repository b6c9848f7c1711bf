"""The site in examples/ticket-key."""

import os
import re
from collections.abc import Mapping, Sequence

from lab.deployment import REPOSITORY
from lab.hosts import Host, Lab, LabError, Word
from lab.keys import Key
from lab.nginx import PAGE, Site

EXAMPLE = REPOSITORY / "examples/ticket-key"
POLICY = (EXAMPLE / "policy.yaml").read_text()
CONFIGURATION = (EXAMPLE / "nginx.conf").read_text()


def ticket_key(owner: Host, size: int = 80, name: str = "ticket.key") -> bytes:
    """Makes a key file. Its first 16 bytes are the key's name, which is public."""
    key = os.urandom(size)
    owner.file(owner.private / name).write_bytes(key)
    return key


def serve(lab: Lab, under: Sequence[Word], settings: Mapping[str, Word] = {}) -> Site:
    """Starts nginx on the CDN, with a TLS key of the CDN's own."""
    return Site(lab, lab.cdn, Key(lab.cdn, "P-256"), under, settings, CONFIGURATION).ready()


def handshake(site: Site, version: str, *options: Word) -> str:
    """Fetches the page, and says whether the session was New or Reused."""
    # With a group that the server prefers, there is no second ClientHello, whose ticket is opened again.
    client = site.s_client(f"-tls{version.replace('.', '_')}", "-groups", "X25519:P-256", *options)
    session = re.search(r"^(New|Reused), ", client.stdout, re.MULTILINE)
    if PAGE not in client.stdout or not session:
        raise LabError(f"the request failed:\n{client.stderr}{site.process.output()}")
    return session[1]
