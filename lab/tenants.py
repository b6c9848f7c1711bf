"""The hosts, policies and servers of examples/tenants. Every host but the first is a tenant."""

import http.client
import secrets
import shutil
import socket
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

from lab.deployment import REPOSITORY, Deployment
from lab.hosts import Host, Lab, Process, Word
from lab.keys import Key
from lab.leaks import Search

EXAMPLE = REPOSITORY / "examples/tenants"
RULES = {path.stem: path.read_text() for path in sorted(EXAMPLE.glob("tenants/*.yaml"))}
NAMES = tuple(RULES)
POLICY = Path("/run/policy/policy.yaml")  # Each host has its own.
HTTPS = 443


class Cookie(Search):
    """A fresh cookie, and a quick search for it. nginx keeps a header just as it came."""

    def __init__(self) -> None:
        super().__init__({})
        self.value = secrets.token_hex(8)

    def in_bytes(self, data: bytes) -> set[str]:
        return {"cookie"} if self.value.encode() in data else set()


class Tenants:
    def __init__(
        self,
        lab: Lab,
        exclusive: bool,
        rules: Mapping[str, str] = RULES,
        capture: bool = True,
        visits: str = "process",
    ) -> None:
        """Makes the keys and starts Spry everywhere. `rules` has each tenant's file."""
        self.lab, self.exclusive = lab, exclusive
        self.keys = {host.name: Key(host, "P-256", site=f"{host.name}.example") for host in lab.hosts[1:]}
        self.ports = {name: HTTPS + number * exclusive for number, name in enumerate(self.keys)}
        self.deployment = Deployment(lab, (EXAMPLE / "policy.yaml").read_text())
        for host in lab.hosts:
            folder = host.file(POLICY).with_name("tenants")
            folder.mkdir(parents=True)
            shutil.copy(self.deployment.policy, host.file(POLICY))
            for name in self.keys if host is lab.cdn else [host.name]:
                text = Template(rules[name]).substitute(self.deployment.public_keys)
                text = text.replace("exclusive: true", f"exclusive: {str(exclusive).lower()}")
                text = text.replace("visits: call", f"visits: {visits}")
                (folder / f"{name}.yaml").write_text(text)
        self.deployment.policy = POLICY
        self.deployment.serve(capture=capture)

    def start(self, trace: bool = True, more: str = "") -> list[Process]:
        """Starts the layout's servers, and waits until each answers."""
        groups = [[name] for name in self.keys] if self.exclusive else [list(self.keys)]
        servers = [self.nginx(names, trace, more=more) for names in groups]
        for server, names in zip(servers, groups, strict=True):
            self._await(server, names[0])
        return servers

    def nginx(
        self, names: Sequence[str], trace: bool = True, master: bool = False, more: str = ""
    ) -> Process:
        """Starts one nginx for these tenants, under Spin. `more` is further configuration."""
        directory = self.lab.directory / f"nginx-{names[0]}-{len(names)}"
        (directory / "sites").mkdir(parents=True)
        configuration = (EXAMPLE / "nginx.conf").read_text()
        (directory / "nginx.conf").write_text(configuration.replace("process off", "process on", master))
        (directory / "sites/more.conf").write_text(more)
        site = Template((EXAMPLE / "site.conf").read_text())
        for name in names:
            (directory / f"{name}.crt").write_text(self.keys[name].certificate)
            (directory / f"sites/{name}.conf").write_text(site.substitute(tenant=name, port=self.ports[name]))
        command: list[Word] = ["nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
        return self.lab.cdn.spawn(*self.deployment.spin(trace=trace), *command, name="nginx")

    def _await(self, server: Process, name: str) -> None:
        def answers() -> bool:
            with suppress(ConnectionError):
                return bool(self.fetch(name))
            return False

        server.wait_until(answers, "a first response")

    def connect(self, name: str) -> ssl.SSLSocket:
        """A connection that has verified the tenant's own certificate."""
        context = ssl.create_default_context(cadata=self.keys[name].certificate)
        connection = self.lab.cdn.connect(self.ports[name])
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(connection, server_hostname=f"{name}.example")

    def fetch(self, name: str) -> str:
        with self.connect(name) as connection:
            return _ask(connection, name, "")

    @contextmanager
    def request_in_flight(self, name: str, cookie: Cookie) -> Iterator[None]:
        """Sends a request whose body never comes, so that nginx has read it and still holds it."""
        with self.connect(name) as connection:
            _ask(connection, name, f"Cookie: session={cookie.value}\r\nContent-Length: 1\r\n")
            yield

    def holders(self, search: Search) -> list[str]:
        """The hosts that have it in any process or file, which includes all that their Spry has received."""

        def has(host: Host) -> bool:
            return bool(search.in_files(host.own_files()) or search.in_memory(host.pids()))

        return [host.name for host in self.lab.hosts if has(host)]


def _ask(connection: ssl.SSLSocket, name: str, headers: str) -> str:
    connection.sendall(f"GET / HTTP/1.1\r\nHost: {name}.example\r\n{headers}\r\n".encode())
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.read().decode()
