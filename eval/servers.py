"""nginx as each contender runs it. Each has a lab to itself, so all that runs there is its server side."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from eval.samples import alternate
from eval.tools import compiled, cpu_times
from lab import Deployment, Example, Host, Key, Lab, Process, Site
from lab.hosts import Word
from lab.nginx import CONFIGURATION, HTTPS, POLICY

NATIVE, SPIN, BY_CALLS, PKCS11 = "native", "Spin", "Spin, by calls", "PKCS#11"
SOFTHSM = "/usr/lib/softhsm/libsofthsm2.so"
P11_KIT_CLIENT = "/usr/lib/x86_64-linux-gnu/pkcs11/p11-kit-client.so"
PIN = "1234"
# Connections are spread evenly over the workers, and each says its pid.
ANSWERING = CONFIGURATION.replace("443 ssl;", '443 ssl reuseport; if ($https) { return 200 "$pid"; }')
CLIENTS = 8
# nginx's own `ssl_engine` would send all cryptography through the engine, and not only the key's.
OPENSSL_CONF = f"""
openssl_conf = start
[start]
engines = engines
[engines]
pkcs11 = pkcs11
[pkcs11]
MODULE_PATH = {P11_KIT_CLIENT}
init = 1
"""


@dataclass
class Request:
    start: float  # In seconds, on its host's monotonic clock.
    latency: float  # In milliseconds.
    reply: str  # The last line of the response.


def client() -> Path:
    return compiled("lab/client.c", "-lssl", "-lcrypto")


def parse(output: str) -> list[Request]:
    lines = (line.split(" ", 2) for line in output.split("\n")[:-1])
    return [Request(float(start), float(seconds) * 1e3, reply) for seconds, start, reply in lines]


def firsts(load: Process) -> dict[str, Request]:
    """The first request that each worker answered."""
    return {request.reply: request for request in reversed(parse(load.output()))}


def requests(host: Host, *options: Word, port: int = HTTPS) -> list[Request]:
    """Runs lab/client.c."""
    return parse(host.run(client(), *options, port).stdout)


@dataclass
class Server:
    lab: Lab
    site: Site | Example
    options: Sequence[Word] = ()  # For its client.

    def latencies(self, count: int) -> list[float]:
        return [request.latency for request in requests(self.lab.cdn, *self.options, "-n", count)]

    def pids(self) -> list[int]:
        return [pid for host in self.lab.hosts for pid in host.pids()]

    def cpu_since(self, before: Mapping[int, int]) -> float:
        """The milliseconds that these processes have used since `cpu_times` gave `before`."""
        return sum(now - before[pid] for pid, now in cpu_times(before).items()) / 1e6


def latencies(servers: Mapping[str, Server], rounds: int, count: int) -> dict[str, list[float]]:
    """After a turn to warm up, the servers alternate."""
    alternate(servers, 1, lambda server: server.latencies(count))
    turns = alternate(servers, rounds, lambda server: server.latencies(count))
    return {name: [latency for turn in turns[name] for latency in turn] for name in servers}


def native(
    labs: ExitStack, kind: str, settings: Mapping[str, Word] = {}, configuration: str = CONFIGURATION
) -> Server:
    lab = labs.enter_context(Lab())
    return Server(lab, Site(lab, lab.cdn, Key(lab.cdn, kind), (), settings, configuration).ready())


def keyless(
    labs: ExitStack,
    kind: str,
    settings: Mapping[str, Word] = {},
    configuration: str = CONFIGURATION,
    trace: bool = False,
    policy: str = POLICY,
    options: Sequence[str] = (),
    before: Sequence[Word] = (),
) -> Server:
    lab = labs.enter_context(Lab())
    key, deployment = Key(lab.customer, kind), Deployment(lab, policy)
    deployment.serve()
    under = [*before, *deployment.spin(*options, trace=trace)]
    return Server(lab, Site(lab, lab.cdn, key, under, settings, configuration).ready())


def pkcs11(labs: ExitStack, kind: str, configuration: str = CONFIGURATION, over_tcp: bool = False) -> Server:
    """The key is in the customer's SoftHSM. p11-kit speaks only to a Unix socket, which socat can extend."""
    lab = labs.enter_context(Lab())
    owner, key = lab.customer, Key(lab.customer, kind)
    settings = owner.private / "softhsm.conf"
    owner.file(owner.private / "tokens").mkdir()
    owner.file(settings).write_text(f"directories.tokendir = {owner.private}/tokens\nlog.level = ERROR\n")
    softhsm, pin = {"SOFTHSM2_CONF": str(settings)}, ["--pin", PIN]
    owner.run(
        "softhsm2-util", "--init-token", "--free", "--label", "site", "--so-pin", PIN, *pin, env=softhsm
    )
    names = ["--token", "site", "--label", "tls", "--id", "01"]
    owner.run("softhsm2-util", "--import", key.path, *names, *pin, env=softhsm)

    socket = lab.directory / "p11-kit"
    command: list[Word] = [
        "p11-kit",
        "server",
        "-f",
        "--provider",
        SOFTHSM,
        "-n",
        socket,
        "pkcs11:token=site",
    ]
    owner.spawn(*command, env=softhsm).wait_until(socket.exists, "its socket")
    if over_tcp:
        owner.spawn("socat", "-dd", "TCP-LISTEN:7512,nodelay", f"UNIX:{socket}").wait_for_output("listening")
        socket = lab.directory / "p11-kit-forwarded"
        forward = lab.cdn.spawn("socat", "-dd", f"UNIX-LISTEN:{socket}", f"TCP:{owner.address}:7512,nodelay")
        forward.wait_for_output("listening")

    (lab.directory / "openssl.cnf").write_text(OPENSSL_CONF)
    under = ["env", f"OPENSSL_CONF={lab.directory}/openssl.cnf", f"P11_KIT_SERVER_ADDRESS=unix:path={socket}"]
    name = f'"engine:pkcs11:pkcs11:token=site;object=tls;type=private?pin-value={PIN}"'
    return Server(lab, Site(lab, lab.cdn, key, under, {"ssl_certificate_key": name}, configuration).ready())


def contenders(
    labs: ExitStack, kind: str, configuration: str = CONFIGURATION, over_tcp: bool = False
) -> dict[str, Server]:
    return {
        NATIVE: native(labs, kind, configuration=configuration),
        SPIN: keyless(labs, kind, configuration=configuration),
        PKCS11: pkcs11(labs, kind, configuration, over_tcp),
    }
