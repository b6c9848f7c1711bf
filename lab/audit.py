"""A host's audit log, through `spry audit`."""

import subprocess
from typing import NamedTuple

from lab.deployment import SPRY, STATE
from lab.hosts import Host, Word

DIRECTORY = STATE / "spry.audit"


class Entry(NamedTuple):
    number: str
    time: str
    event: str
    secrets: str
    function: str
    bytes: str
    resource: str
    peer: str
    host: str
    program: str
    input: str


def audited(policy: str, mode: str = "on") -> str:
    """A policy from the examples, with the customer's log turned on."""
    return policy.replace('key: "$customer"', f'key: "$customer", audit: {mode}')


def entries(host: Host, event: str) -> list[Entry]:
    lines = host.run(SPRY, "audit", "--state", STATE).stdout.splitlines()
    return [entry for entry in (Entry(*line.split("\t")) for line in lines) if entry.event == event]


def verify(host: Host, *options: Word) -> subprocess.CompletedProcess[str]:
    return host.run(SPRY, "audit", "--state", STATE, "--verify", *options, check=False)
