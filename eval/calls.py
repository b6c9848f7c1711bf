"""Call visits where moving costs most: many keys, a fork for each connection, and many workers."""

import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from eval.report import Report
from eval.samples import alternate, spread
from eval.servers import ANSWERING, BY_CALLS, CLIENTS, NATIVE, client, firsts, keyless, requests
from eval.tools import owners_memory, spin_with
from lab import Key, Lab
from lab.hosts import Host, Word
from lab.nginx import CALLS, CONFIGURATION, HTTPS

RULES = """
secrets:
  keys: { owner: customer, release: sign }
resources:
  - { path: /run/customer/*.key, owner: customer, secret: keys, format: private-key }
"""
# socat offers no other key exchange.
SOCAT_CLIENT: list[Word] = ["-k", "P-256", "-n", 20]
Contender = tuple[Host, list[Word]]


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []

    def compare(what: str, samples: dict[str, list[float]]) -> None:
        ratio = median(samples[BY_CALLS]) / median(samples[NATIVE])
        rows.append([what, spread(samples[NATIVE]), spread(samples[BY_CALLS]), ratio])
        report.at_most(f"{what}, by calls, against native", ratio, 3)

    count = report.size(300, 30)
    with Lab() as lab:
        # The native programs run where the keys are.
        contenders = {NATIVE: (lab.customer, []), BY_CALLS: (lab.cdn, spin_with(lab, RULES))}
        write_sites(lab, count)
        alternate(contenders, 1, partial(check, lab))
        compare(
            f"`nginx -t` with {count} keys", alternate(contenders, report.size(11, 2), partial(check, lab))
        )
        for contender in contenders.values():
            start_socat(lab, contender)
        turns = alternate(contenders, report.size(10, 2), lambda it: requests(it[0], *SOCAT_CLIENT))
        latencies = {name: [it.latency for turn in turns[name] for it in turn] for name in turns}
        compare("A handshake with socat, which forks for each", latencies)
    report.table(["Measure", "Native, ms", "By calls, ms", "× native"], rows)

    workers = report.size(64, 4)
    one, many = memory_with(1), memory_with(workers)
    report.table(["The owner's memory with one worker, MiB", f"With {workers}"], [[one, many]])
    report.at_most(f"The owner's memory with {workers} workers, by calls, against one", many / one, 1.2)


def write_sites(lab: Lab, count: int) -> None:
    sites = ""
    for number in range(count):
        key = Key(lab.customer, "P-256", f"{number}.key")
        (lab.directory / f"{number}.crt").write_text(key.certificate)
        names = f"server_name s{number}; ssl_certificate {number}.crt; ssl_certificate_key {key.path};"
        sites += f"server {{ listen 443 ssl; {names} }}\n"
    (lab.directory / "nginx.conf").write_text(f"{CONFIGURATION.partition('    server {')[0]}{sites}}}\n")


def start_socat(lab: Lab, contender: Contender) -> None:
    """With the first site's key."""
    (lab.directory / "answer").write_text("HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\nok\n")
    options = f"fork,backlog=128,nodelay,verify=0,cert={lab.directory}/0.crt,key=/run/customer/0.key"
    answer = f"OPEN:{lab.directory}/answer,rdonly!!OPEN:/dev/null,wronly"
    host, under = contender
    socat = host.spawn(*under, "socat", f"OPENSSL-LISTEN:{HTTPS},{options}", answer)
    socat.wait_until(lambda: f":{HTTPS} " in host.run("ss", "-Hltn").stdout, "its socket")


def check(lab: Lab, contender: Contender) -> float:
    (host, under), start = contender, time.monotonic()
    host.run(*under, "nginx", "-t", "-p", lab.directory, "-c", "nginx.conf", "-e", "stderr")
    return (time.monotonic() - start) * 1e3


def memory_with(workers: int) -> float:
    """Once every worker has made a handshake."""
    with ExitStack() as labs:
        settings: dict[str, Word] = {"master_process": "on", "worker_processes": workers}
        server = keyless(labs, "P-256", settings, ANSWERING, policy=CALLS)
        load = server.lab.cdn.spawn(client(), "-c", CLIENTS, "-t", 600, HTTPS)
        load.wait_until(lambda: len(firsts(load)) == workers, "every worker to answer")
        return owners_memory(server.lab.customer)
