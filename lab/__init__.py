"""Hosts, daemons and sites on one machine, for the tests, the demo and the benchmarks. It needs root."""

from lab.deployment import Deployment, Move, Trace, policy
from lab.hosts import Host, Lab, LabError, Process, wait_until
from lab.keys import Key
from lab.leaks import Search
from lab.nginx import Site
from lab.servers import Example

__all__ = [
    "Deployment",
    "Example",
    "Host",
    "Key",
    "Lab",
    "LabError",
    "Move",
    "Process",
    "Search",
    "Site",
    "Trace",
    "policy",
    "wait_until",
]
