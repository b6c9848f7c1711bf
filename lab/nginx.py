"""The site in examples/keyless-nginx, served by the system's nginx, and clients for it."""

import http.client
import re
import shutil
import socket
import ssl
import statistics
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from lab.deployment import REPOSITORY
from lab.hosts import Host, Lab, LabError, Word
from lab.keys import Key

EXAMPLE = REPOSITORY / "examples/keyless-nginx"
# The key is used by calls under the first, and by process visits under the second.
CALLS = (EXAMPLE / "policy.yaml").read_text()
POLICY = (EXAMPLE / "moving.yaml").read_text()
CONFIGURATION = (EXAMPLE / "nginx.conf").read_text()
PAGE = (EXAMPLE / "html/index.html").read_text()
HTTP, HTTPS = 80, 443

# Settings for Debian's own layout: a master as root, two workers as www-data, and a shared session cache.
STOCK = {"master_process": "on", "worker_processes": "2", "ssl_session_cache": "shared:sessions:1m"}


class Site:
    """nginx on a host, run natively or `under` Spin. `settings` replace directives in the example's file."""

    def __init__(
        self,
        lab: Lab,
        host: Host,
        key: Key,
        under: Sequence[Word] = (),
        settings: Mapping[str, Word] = {},
        configuration: str = CONFIGURATION,
    ) -> None:
        self.host = host
        self.directory = Path(tempfile.mkdtemp(prefix=f"{host.name}-site-", dir=lab.directory))
        self.directory.chmod(0o755)
        self.certificate = self.directory / "tls.crt"
        self.certificate.write_text(key.certificate)
        shutil.copytree(EXAMPLE / "html", self.directory / "html")

        for name, value in {"ssl_certificate_key": key.path, **settings}.items():
            configuration, count = re.subn(rf"(?m)^( *{name}) [^;]*;", rf"\1 {value};", configuration)
            if count != 1:
                raise LabError(f"the example's nginx.conf has {count} {name} directives, not one")
        (self.directory / "nginx.conf").write_text(configuration)
        self.command: list[Word] = [*under, "nginx", "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"]
        self.process = host.spawn(*self.command, name="nginx")

    def ready(self) -> "Site":
        """Waits until it answers plain HTTP."""

        def answers() -> bool:
            with suppress(ConnectionError), self.host.connect(HTTP) as connection:
                return get(connection) == PAGE
            return False

        self.process.wait_until(answers, "a first response")
        return self

    def curl(self, *options: Word, scheme: str = "https") -> subprocess.CompletedProcess[str]:
        """Fetches the page, verifying the certificate."""
        return self.host.run(
            "curl",
            "-qsS",
            "--noproxy",
            "*",
            "--cacert",
            self.certificate,
            *options,
            f"{scheme}://localhost/",
            check=False,
        )

    def s_client(self, *options: Word) -> subprocess.CompletedProcess[str]:
        """The same with `openssl s_client`."""
        verify: list[Word] = [
            "-CAfile",
            self.certificate,
            "-verify_return_error",
            "-verify_hostname",
            "localhost",
        ]
        return self.host.run(
            "openssl",
            "s_client",
            "-connect",
            f"127.0.0.1:{HTTPS}",
            "-ign_eof",
            *verify,
            *options,
            stdin="GET / HTTP/1.0\r\n\r\n",
            check=False,
        )

    def connect(self) -> ssl.SSLSocket:
        """A verified connection, for `get`."""
        context = ssl.create_default_context(cafile=self.certificate)
        return context.wrap_socket(self.host.connect(HTTPS), server_hostname="localhost")

    def handshakes(self, count: int) -> list[float]:
        """Makes requests with a full handshake each, and returns how many seconds each took."""
        output = self.host.run(self.client, "-n", count, HTTPS, timeout=60 + count).stdout
        return [float(line.split()[0]) for line in output.splitlines()]

    @cached_property
    def client(self) -> Path:
        client = self.directory / "client"
        self.host.run("cc", "-O2", "-o", client, REPOSITORY / "lab/client.c", "-lssl", "-lcrypto")
        return client


def get(connection: socket.socket) -> str:
    """Fetches the page, and leaves the connection open."""
    connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.read().decode()


def median_latencies(sites: Sequence[Site], rounds: int, requests: int) -> list[float]:
    """The sites take turns, so that a noisy moment falls on all alike."""
    times: dict[Site, list[float]] = {site: [] for site in sites}
    for _ in range(rounds):
        for site in sites:
            times[site] += site.handshakes(requests)
    return [statistics.median(times[site]) for site in sites]
