"""What one call adds to an operation, and what Spin adds to a job that makes one call."""

import os
import time
from functools import partial
from statistics import median

from eval.report import Report
from eval.samples import alternate, spread
from eval.servers import BY_CALLS, NATIVE
from eval.tools import spin_with
from lab import Key, Lab
from lab.hosts import Host, Word
from lab.postgres import Postgres

RULES = """
secrets:
  keys: { owner: customer, release: [sign, decrypt] }
  text: { owner: customer, release: [hmac, aws/sigv4] }
  login: { owner: customer, release: [scram] }
resources:
  - { path: /run/customer/pgpass, owner: customer, secret: login, format: pgpass }
  - { path: /run/customer/*.key, owner: customer, secret: keys, format: private-key }
  - { path: /run/customer/text, owner: customer, secret: text }
"""
# It prints the median time of an operation, in milliseconds.
TIMER = """import ctypes, hmac, statistics, sys, timeit
from functools import reduce
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding
read = lambda name: open(f"/run/customer/{name}", "rb").read()
load = lambda name: serialization.load_pem_private_key(read(name), None)
mac = lambda key, text: hmac.digest(key, text, "sha256")
oaep = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)
exec(sys.argv[1])
print(1e3 * statistics.median(timeit.repeat(sys.argv[2], number=1, repeat=60, globals=globals())))
"""
LOGIN = """libpq = ctypes.CDLL("libpq.so.5")
libpq.PQconnectdb.restype = ctypes.c_void_p
def log_in(server):
    connection = ctypes.c_void_p(libpq.PQconnectdb(server.encode()))
    assert libpq.PQstatus(connection) == 0
    libpq.PQfinish(connection)
"""
OPERATIONS = {
    "`sign`, P-256": ("key = load('ec.key')", "key.sign(b'a', ec.ECDSA(hashes.SHA256()))"),
    "`decrypt`, RSA-2048": (
        "key = load('rsa.key'); text = key.public_key().encrypt(b'a', oaep)",
        "key.decrypt(text, oaep)",
    ),
    "`hmac`": ("key = read('text')", "mac(key, b'a')"),
    "`aws/sigv4`": (
        "key = b'AWS4' + read('text')",
        "reduce(mac, b'20260101 eu-west-1 s3 aws4_request a'.split(), key)",
    ),
}
JOBS: dict[str, list[Word]] = {
    "`openssl dgst -sign`": ["openssl", "dgst", "-sign", "/run/customer/ec.key"],
    "`ssh-keygen -Y sign`": ["ssh-keygen", "-Y", "sign", "-n", "git", "-f", "/run/customer/ssh.key"],
    "An HMAC in Python": [
        "/usr/bin/python3",
        "-Ic",
        "import hmac; hmac.digest(open('/run/customer/text', 'rb').read(), b'a', 'sha256')",
    ],
    "A signature in Node": [
        "node",
        "-e",
        "crypto.sign('sha256', Buffer.of(1), fs.readFileSync('/run/customer/ec.key'))",
    ],
}
Contender = tuple[Host, list[Word]]


def measure(report: Report) -> None:
    rows: list[list[str | float]] = []

    def compare(what: str, samples: dict[str, list[float]], most: float | None) -> None:
        added = median(samples[BY_CALLS]) - median(samples[NATIVE])
        rows.append([what, spread(samples[NATIVE]), spread(samples[BY_CALLS]), added])
        if most is not None:
            report.at_most(f"{what}: the time that calls add", added, most, "ms")

    with Lab() as lab:
        Key(lab.customer, "P-256", "ec.key")
        Key(lab.customer, "RSA-2048", "rsa.key")
        lab.customer.run("ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", "/run/customer/ssh.key")
        lab.customer.file("/run/customer/text").write_text(os.urandom(20).hex())
        postgres = Postgres(lab.customer, password := os.urandom(12).hex())
        (passwords := lab.customer.file("/run/customer/pgpass")).write_text(f"*:*:*:*:{password}\n")
        passwords.chmod(0o600)
        server = f"host={lab.customer.address} user=postgres passfile=/run/customer/pgpass"
        read_once = LOGIN + "password = read('pgpass').decode().split(':')[4].strip()"
        login = f"log_in('host={lab.customer.address} user=postgres password=' + password)"
        operations = OPERATIONS | {"`scram`, a whole login": (read_once, login)}
        psql: list[Word] = [postgres.programs / "psql", "-wc", "select 1", server]
        # The native programs run where the secrets are.
        contenders = {NATIVE: (lab.customer, []), BY_CALLS: (lab.cdn, spin_with(lab, RULES))}
        for name, code in operations.items():
            compare(name, alternate(contenders, report.size(21, 1), partial(operation, code)), 1)
        rereading = partial(operation, (LOGIN, f"log_in({server!r})"))
        compare(
            "The same, reading `.pgpass` again", alternate(contenders, report.size(21, 1), rereading), None
        )
        for name, command in (JOBS | {"A login by `psql`": psql}).items():
            compare(name, alternate(contenders, report.size(15, 3), partial(job, command)), 50)
    report.table(["Measure", "Native, ms", "By calls, ms", "Added, ms"], rows)


def operation(code: tuple[str, str], contender: Contender) -> float:
    host, under = contender
    return float(host.run(*under, "/usr/bin/python3", "-Ic", TIMER, *code).stdout)


def job(command: list[Word], contender: Contender) -> float:
    (host, under), start = contender, time.monotonic()
    host.run(*under, *command)
    return (time.monotonic() - start) * 1e3
