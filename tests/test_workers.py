"""nginx as Debian lays it out: a daemon with a master as root, two workers and a shared session cache."""

import os
import pwd
import signal
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from lab import Key, Search, Site, policy, wait_until
from lab.hosts import status
from lab.nginx import CONFIGURATION, PAGE, STOCK, get

# Only the archive is named as secret. The links in live/ are secret because of where they lead.
RULES = """
secrets:
  tls-key: { owner: customer, visits: process, release: [openssl/sign] }
resources:
  - { path: "/run/customer/**", owner: customer, access: migrate }
  - { path: "/run/customer/archive/*/privkey*.pem", owner: customer, secret: tls-key, format: private-key }
"""
LIVE, ARCHIVE = Path("/run/customer/live/site"), Path("/run/customer/archive/site")
SETTINGS = {
    **STOCK,
    "daemon": "on",
    "ssl_session_tickets": "off",
    "ssl_certificate": LIVE / "fullchain.pem",
    "ssl_certificate_key": LIVE / "privkey.pem",
}
REGEX_LOCATION = r"location ~ ^/users/([a-z]+)/(\d+)$ { return 200 $2:$1; }"
CLIENTS = 4


class Daemon(Site):
    """nginx under Spin on the CDN, with its key and certificate kept by certbot on the customer's host."""

    def __init__(self, lab, deployment):
        self.lab, self.deployment, self.keys = lab, deployment, []
        for directory in (LIVE, ARCHIVE):
            lab.customer.file(directory).mkdir(parents=True)
        configuration = "pcre_jit on;\n" + CONFIGURATION.replace("root html;", f"root html; {REGEX_LOCATION}")
        # To upgrade itself, nginx must know its own path.
        under = [*deployment.spin(), "sh", "-c", 'exec "$(command -v "$0")" "$@"']
        super().__init__(lab, lab.cdn, self.issue("RSA-2048"), under, SETTINGS, configuration)
        assert self.process.wait() == 0
        self.ready()
        wait_until(lambda: len(self.workers()) == 2, "both workers")

    def issue(self, kind):
        """Archives a new key and certificate, and points the live links at them."""
        customer, number = self.lab.customer, len(self.keys) + 1
        self.keys.append(key := Key(customer, kind, f"archive/site/privkey{number}.pem"))
        customer.file(ARCHIVE / f"fullchain{number}.pem").write_text(key.certificate)
        for name in ("privkey", "fullchain"):
            link = customer.file(LIVE / f"{name}.pem")
            link.unlink(missing_ok=True)
            link.symlink_to(f"../../archive/site/{name}{number}.pem")
        return key

    def control(self, *options):
        return self.host.run(*self.command, *options)

    def master(self):
        (pid,) = (pid for pid in self.host.pids() if self.is_master(pid))
        return pid

    def is_master(self, pid):
        with suppress(OSError):
            return status(pid, "NSpid")[-1] == (self.directory / "nginx.pid").read_text().strip()

    def workers(self):
        """The master's children, once they have dropped their privileges."""
        master, user, found = self.master(), str(pwd.getpwnam("www-data").pw_uid), set()
        for pid in Path(f"/proc/{master}/task/{master}/children").read_text().split():
            with suppress(OSError):
                found |= {int(pid)} if status(pid, "Uid")[0] == user else set()
        return found

    @contextmanager
    def under_load(self):
        """Counts requests by the certificate that served them. Any failed request fails the block."""
        served, done = Counter(), threading.Event()

        def client():
            while not done.is_set():
                with self.connect() as connection:
                    assert get(connection) == PAGE
                    served[ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True))] += 1

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client) for _ in range(CLIENTS)]
            try:
                yield served
            finally:
                done.set()
                for finished in clients:
                    finished.result()

    def signers(self):
        return {event["pid"] for event in self.deployment.trace.events() if event["event"] == "release"}

    def assert_keyless(self):
        cdn, customer = self.lab.cdn, self.lab.customer
        assert Search(self.keys[-1].secret_numbers()).in_memory(customer.twins())
        numbers = {f"{key.path} {n}": value for key in self.keys for n, value in key.secret_numbers().items()}
        search = Search(numbers)
        assert not search.in_memory(cdn.pids())
        assert not search.in_files(cdn.own_files() + self.lab.shared_files())
        assert "spin: " not in self.process.output()


@pytest.fixture
def nginx(lab, deploy):
    return Daemon(lab, deploy(policy(lab, RULES), capture=True))


def test_both_workers_are_keyless_under_load(nginx):
    assert status(nginx.master(), "Uid")[0] == "0"
    with nginx.under_load() as served:
        wait_until(lambda: served.total() >= 200 and len(nginx.signers()) == 2, "both workers to sign")
    nginx.assert_keyless()


@pytest.mark.long
def test_a_session_in_the_shared_cache_outlives_its_worker(lab, nginx):
    """The workers' replacements resume it with no move, and sign for new clients."""
    session, killed = lab.directory / "session", nginx.workers()
    assert "\nNew, " in nginx.s_client("-sess_out", session).stdout
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(nginx.workers() - killed) == 2, "new workers")

    with nginx.deployment.trace.recording() as moves:
        assert "\nReused, " in nginx.s_client("-sess_in", session).stdout
    assert moves == []
    assert nginx.curl().stdout == PAGE
    nginx.assert_keyless()


def test_checking_the_configuration_and_quitting(lab, nginx):
    assert "test is successful" in nginx.control("-t").stderr
    assert nginx.curl().stdout == PAGE
    processes = {nginx.master(), *nginx.workers()}
    nginx.control("-s", "quit")
    wait_until(lambda: not processes & set(lab.cdn.pids()), "nginx to end")
    wait_until(lambda: not lab.customer.twins(), "the twins to go")
    assert not (nginx.directory / "nginx.pid").exists()


@pytest.mark.long
def test_renewing_twice_fails_no_request(lab, nginx):
    with nginx.under_load() as served:
        wait_until(served.total, "a first request")
        for kind in ("P-256", "RSA-2048"):
            key, old = nginx.issue(kind), nginx.workers()
            trusted = nginx.directory / "trusted"
            trusted.write_text("".join(key.certificate for key in nginx.keys))
            trusted.replace(nginx.certificate)
            nginx.control("-s", "reload")
            wait_until(lambda: served[key.certificate] >= 20, "the new certificate")  # noqa: B023
            wait_until(lambda: not old & nginx.workers(), "the old workers to end")  # noqa: B023
    assert set(served) == {key.certificate for key in nginx.keys}
    nginx.assert_keyless()

    def cat(path):
        return lab.cdn.run(*nginx.deployment.spin(), "cat", path, check=False)

    assert cat(LIVE / "fullchain.pem").stdout == nginx.keys[-1].certificate
    for path in (LIVE / "privkey.pem", *(key.path for key in nginx.keys)):
        refused = cat(path)
        assert refused.returncode == 1 and refused.stdout == "" and '"tls-key"' in refused.stderr


def test_a_regex_location_runs_generated_code(nginx):
    for scheme in ("https", "http"):
        assert nginx.curl("--request-target", "/users/ada/1815", scheme=scheme).stdout == "1815:ada"
    for pid in nginx.workers():
        mappings = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
        assert any(m[1] == "rwxp" and int(m[0].partition("-")[0], 16) < 1 << 44 for m in mappings)
