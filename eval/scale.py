"""One nginx with 1,000 keys of 100 tenants, by calls: starting, reloading, and its memory."""

import signal
import time
from contextlib import suppress
from statistics import median

from eval.report import Report
from eval.samples import alternate, spread
from eval.servers import BY_CALLS, NATIVE, requests
from eval.tools import host_memory, spin_with
from lab import Key, Lab, LabError, Process
from lab.hosts import Word
from lab.nginx import CONFIGURATION

KEYS_EACH = 10
MEASURES = ["start, s", "reload, s", "memory, MiB"]
SETTINGS = "server_names_hash_max_size 8192; ssl_protocols TLSv1.3; ssl_ecdh_curve X25519:prime256v1;\n"


def measure(report: Report) -> None:
    names = [f"tenant{number}" for number in range(report.size(100, 3))]
    with Lab("cdn", *names, star=True) as lab:
        secrets = "".join(f"  {name}: {{ owner: {name}, release: sign }}\n" for name in names)
        rule = "  - {{ path: /run/{0}/*.key, owner: {0}, secret: {0}, format: private-key }}\n"
        under = spin_with(lab, f"secrets:\n{secrets}resources:\n{''.join(map(rule.format, names))}")
        write_sites(lab)
        contenders = {NATIVE: ("native.conf", []), BY_CALLS: ("keyless.conf", under)}
        turns = alternate(contenders, report.size(3, 1), lambda it: life(lab, *it, f"{names[-1]}-0"))
    rows = []
    for index, name in enumerate(MEASURES):
        native, by_calls = ([turn[index] for turn in turns[it]] for it in contenders)
        rows.append([name, spread(native), spread(by_calls)])
        what = f"{len(names) * KEYS_EACH:,} keys of {len(names)} tenants by calls: {name.partition(',')[0]}"
        report.at_most(f"{what}, against native", median(by_calls) / median(native), 3)
    report.table(["Measure", "Native", "By calls"], rows)


def write_sites(lab: Lab) -> None:
    """The native server has a copy of each key."""
    sites = {"native.conf": "", "keyless.conf": ""}
    for host in lab.hosts[1:]:
        for number in range(KEYS_EACH):
            name, key = f"{host.name}-{number}", Key(host, "P-256", f"{number}.key")
            (lab.directory / f"{name}.crt").write_text(key.certificate)
            (lab.directory / f"{name}.key").write_bytes(key.file.read_bytes())
            for file, path in zip(sites, (f"{name}.key", key.path), strict=True):
                names = f"server_name {name}; ssl_certificate {name}.crt; ssl_certificate_key {path};"
                sites[file] += f'server {{ listen 443 ssl; {names} return 200 "$pid"; }}\n'
    start = CONFIGURATION.partition("    server {")[0].replace("master_process off", "master_process on")
    for file, text in sites.items():
        (lab.directory / file).write_text(f"{start}{SETTINGS}{text}}}\n")


def life(lab: Lab, configuration: str, under: list[Word], site: str) -> tuple[float, float, float]:
    """The memory is that of the master and its worker after the reload, and under Spin of home's Spry too."""
    others = [] if under else lab.cdn.pids()
    start = time.monotonic()
    nginx = lab.cdn.spawn(*under, "nginx", "-p", lab.directory, "-c", configuration, "-e", "stderr")
    worker = await_worker(lab, nginx, site, "")
    started = time.monotonic()
    nginx.child.send_signal(signal.SIGHUP)
    await_worker(lab, nginx, site, worker)
    reloaded = time.monotonic()
    time.sleep(0.5)
    memory = host_memory(pid for pid in lab.cdn.pids() if pid not in others)
    nginx.stop()
    return started - start, reloaded - started, memory


def await_worker(lab: Lab, nginx: Process, site: str, old: str) -> str:
    """The pid of the first worker other than `old` to make a handshake."""
    pid = old

    def is_new() -> bool:
        nonlocal pid
        time.sleep(0.05)
        with suppress(LabError):
            pid = requests(lab.cdn, "-s", site)[0].reply
        return pid != old

    nginx.wait_until(is_new, "a new worker")
    return pid
