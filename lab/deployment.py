"""One Spry on each host of a lab, under one policy, and the trace of what Spin does there."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from lab.hosts import Host, Lab, Process, Word

REPOSITORY = Path(__file__).resolve().parent.parent
SPIN = REPOSITORY / "target/release/spin"
SPRY = REPOSITORY / "target/release/spry"

# Each host has its own.
STATE = Path("/run/spry")
IDENTITY = Path("/run/spry.key")
CAPTURE = Path("/run/spry.capture")


def policy(lab: Lab, rules: str) -> str:
    """A policy with a domain for each host, the first being home, followed by `rules`."""
    domains = "".join(f'  {h.name}: {{ address: "{h.address}:7401", key: "${h.name}" }}\n' for h in lab.hosts)
    return f"version: 1\nhome: {lab.hosts[0].name}\ndomains:\n{domains}{rules}"


@dataclass(frozen=True)
class Move:
    source: str
    destination: str
    cause: str
    bytes: int
    pid: int
    first: bool
    labelled: int
    time: float
    is_call: bool


class Trace:
    def __init__(self, path: Path) -> None:
        self.path = path

    def events(self) -> list[dict[str, Any]]:
        text = self.path.read_text() if self.path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # The last may be half written.

    def moves(self) -> list[Move]:
        return [
            Move(
                e["from"],
                e["to"],
                e["cause"],
                e["bytes"],
                e["pid"],
                e["first"],
                e["labelled"],
                e["time"],
                "scope" in e,
            )
            for e in self.events()
            if e["event"] == "migrate"
        ]

    @contextmanager
    def recording(self) -> Iterator[list[Move]]:
        """Gives a list that, after the block, holds the moves made during it."""
        before = len(self.moves())
        moves: list[Move] = []
        yield moves
        moves += self.moves()[before:]


class Deployment:
    """Gives each host a key and writes the policy, in which `$NAME` stands for that host's public key."""

    def __init__(self, lab: Lab, template: str) -> None:
        self.lab = lab
        self.policy = lab.directory / "policy.yaml"
        self.trace = Trace(lab.directory / "trace.jsonl")
        self.sprys: dict[str, Process] = {}
        self.domains = {host.name: host.name for host in lab.hosts}  # What each host serves.
        self.public_keys = {host.name: self.new_key(host) for host in lab.hosts}
        self.policy.write_text(Template(template).safe_substitute(self.public_keys))

    def new_key(self, host: Host) -> str:
        """Replaces a host's private key, and returns the public one."""
        private = host.run(SPRY, "keygen").stdout
        host.file(IDENTITY).touch(0o600)
        host.file(IDENTITY).write_text(private)
        return host.run(SPRY, "pubkey", stdin=private).stdout.strip()

    def owners_trace(self, host: Host) -> Trace:
        return Trace(self.lab.directory / f"{host.name}.jsonl")

    def serve(
        self, *hosts: Host, capture: bool = False, trace: bool = False, env: Mapping[str, str] = {}
    ) -> None:
        """Starts Spry on the hosts, or on all.

        With `capture`, each saves what it receives in `CAPTURE`. With `trace`, owners trace their twins.
        """
        for host in hosts or reversed(self.lab.hosts):
            options: list[Word] = [
                "--policy",
                self.policy,
                "--domain",
                self.domains[host.name],
                "--key",
                IDENTITY,
                "--state",
                STATE,
            ]
            if capture:
                options += ["--capture", CAPTURE]
            if trace and self.domains[host.name] != self.lab.cdn.name:
                options += ["--trace", self.owners_trace(host).path]
            self.sprys[host.name] = host.spawn(SPRY, "serve", *options, env=env)
            self.sprys[host.name].wait_for_output(r"\bready\b")

    def spin(self, *options: str, trace: bool = True) -> list[Word]:
        """What to put before a command at home to run it under Spin."""
        tracing: list[Word] = ["--trace", self.trace.path] if trace else []
        return [SPIN, "--spry", STATE / "spry.sock", *tracing, *options, "--"]
