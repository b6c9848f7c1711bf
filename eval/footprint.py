"""The memory that Spin adds to a process: what is resident, page tables included."""

from contextlib import ExitStack

from eval.labelled import RULES, work
from eval.report import Report
from eval.samples import MIB
from eval.servers import keyless, native
from eval.tools import spin_with
from lab import Lab
from lab.hosts import Word, memory

ALLOWANCE = 32
LABELLED = 64


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []

    def compare(what: str, plain: int, under_spin: int, labelled: int = 0) -> None:
        rows.append([what, plain / MIB, under_spin / MIB])
        report.at_most(f"Memory added to {what}", (under_spin - plain) / MIB, ALLOWANCE + 2 * labelled, "MiB")

    with ExitStack() as labs:
        servers = native(labs, "RSA-2048"), keyless(labs, "RSA-2048")
        for server in servers:
            server.latencies(report.size(300, 30))
        plain, home = (memory(server.site.process.pid) for server in servers)
        compare("nginx at home", plain, home)
        compare("nginx's twin", plain, max(map(memory, servers[1].lab.customer.twins())))

    with Lab() as lab:
        lab.cdn.file(lab.cdn.private / "data").write_bytes(b"secret\n\n" * (LABELLED * MIB // 8))
        compare(
            f"a process that hashes {LABELLED} MiB of secrets",
            hashing(lab, []),
            hashing(lab, spin_with(lab, RULES)),
            LABELLED,
        )
    report.table(["Process", "Native, MiB", "Spin, MiB"], rows)


def hashing(lab: Lab, under: list[Word]) -> int:
    process = lab.cdn.spawn(*under, work(), "hash", "/run/cdn/data", 60)
    process.wait_for_output(r"^[\d.]+ ")
    size = memory(process.pid)
    process.stop()
    return size
