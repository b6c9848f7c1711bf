"""A server goes on serving while its calls wait. A test freezes the owner, to decide when they end."""

import signal
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from test_outages import kill, reload, serves, workers

from lab import Example, Key, Lab, Site, wait_until
from lab.hosts import memory
from lab.nginx import CALLS, CONFIGURATION, HTTPS, PAGE, STOCK, get
from lab.tenants import NAMES, Tenants

PATIENT = CALLS.replace("customer: { a", "customer: { timeout: 60s, a")
AT_ONCE = 12  # More than HAProxy has threads.
MOST_SUSPENDED = 512


@contextmanager
def frozen(spry):
    spry.child.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        spry.child.send_signal(signal.SIGCONT)


def in_flight(deployment):
    return sum(1 if move.source == "cdn" else -1 for move in deployment.trace.moves())


def await_in_flight(deployment, count):
    wait_until(lambda: in_flight(deployment) == count, f"{count} calls to be in flight", 20)


def shake_hands(lab, key, port=HTTPS, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context(cadata=key.certificate)
    context.maximum_version = version
    with context.wrap_socket(lab.cdn.connect(port), server_hostname="localhost") as connection:
        return connection.version()


def say_hello(lab, port=HTTPS):
    """A connection that has sent its ClientHello, and does no more."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ecdh_curve("prime256v1")  # With another, the server might ask for a second hello.
    client = context.wrap_bio(incoming, outgoing, server_hostname="localhost")
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    connection = lab.cdn.connect(port)
    connection.sendall(outgoing.read())
    return connection


def start(lab, deploy, name, *options):
    key, deployment = Key(lab.customer, "P-256"), deploy(PATIENT)
    under = deployment.spin(*options)
    server = Site(lab, lab.cdn, key, under) if name == "nginx" else Example(lab, lab.cdn, name, key, under)
    return key, deployment, server.ready(), 6379 if name == "redis" else HTTPS


@pytest.mark.parametrize("name", ["nginx", "haproxy", "redis", "apache"])
def test_many_calls_are_in_flight_at_once(lab, deploy, name):
    key, deployment, server, port = start(lab, deploy, name)
    versions = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3] * (AT_ONCE // 2)
    with ThreadPoolExecutor(AT_ONCE) as clients:
        with frozen(deployment.sprys["customer"]):
            made = [clients.submit(shake_hands, lab, key, port, version) for version in versions]
            await_in_flight(deployment, AT_ONCE)
        assert [it.result() for it in made] == ["TLSv1.2", "TLSv1.3"] * (AT_ONCE // 2)
    assert "spin: " not in server.process.output()


@pytest.mark.parametrize("is_suspended", [True, False])
def test_plain_http_and_open_connections_are_served_meanwhile(lab, deploy, is_suspended):
    _, deployment, site, _ = start(
        lab, deploy, "nginx", *([] if is_suspended else ["--without", "suspension"])
    )
    with site.connect() as established, frozen(deployment.sprys["customer"]), say_hello(lab):
        await_in_flight(deployment, 1)
        assert (site.curl("-m", 30 if is_suspended else 1, scheme="http").stdout == PAGE) == is_suspended
        assert not is_suspended or get(established) == PAGE


def test_replies_come_in_any_order():
    with Lab("cdn", *NAMES) as lab, ThreadPoolExecutor() as clients:
        tenants, (slow, quick, *_) = Tenants(lab, False, visits="call"), NAMES
        tenants.start()
        with frozen(tenants.deployment.sprys[slow]):
            first = clients.submit(tenants.fetch, slow)
            await_in_flight(tenants.deployment, 1)
            assert quick in tenants.fetch(quick) and not first.done()
        assert slow in first.result()


@pytest.mark.parametrize("name", ["nginx", "haproxy", "redis"])
def test_clients_that_hang_up_or_chatter_meanwhile_harm_nothing(lab, deploy, name):
    key, deployment, server, port = start(lab, deploy, name)
    with ExitStack() as open_ones, frozen(deployment.sprys["customer"]):
        closes, resets, chatters = (open_ones.enter_context(say_hello(lab, port)) for _ in range(3))
        await_in_flight(deployment, 3)
        resets.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        closes.close()
        resets.close()
        chatters.sendall(b"\x17\x03\x03\x00\x01x")
        # A socket that stayed in an epoll would make its loop spin.
        inode = f"ino:{peer_inode(lab, chatters):x} "

        def is_unwatched():
            with suppress(FileNotFoundError):  # It has just closed another.
                watched = "".join(
                    path.read_text() for path in Path(f"/proc/{server.process.pid}/fdinfo").iterdir()
                )
                return "tfd:" in watched and inode not in watched

        server.process.wait_until(is_unwatched, "the socket to leave the epoll")
    await_in_flight(deployment, 0)
    assert shake_hands(lab, key, port) == "TLSv1.3" and "spin: " not in server.process.output()


def peer_inode(lab, connection):
    """Of the server's end of a connection."""
    listing = lab.cdn.run("ss", "-Hte", "dport", "=", f":{connection.getsockname()[1]}").stdout
    return int(listing.partition("ino:")[2].split()[0])


def test_a_timeout_cancels_a_call_and_frees_all_that_it_held(lab, deploy):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(PATIENT)
    configuration = CONFIGURATION.replace("access_log off;", "access_log off; client_header_timeout 300ms;")
    site = Site(lab, lab.cdn, key, deployment.spin(), configuration=configuration).ready()

    def footprint_after(rounds):
        for _ in range(rounds):
            with ExitStack() as stack, frozen(deployment.sprys["customer"]):
                connections = [stack.enter_context(say_hello(lab)) for _ in range(50)]
                assert not any(connection.recv(1) for connection in connections)
            site.process.wait_until(lambda: serves(site), "a handshake")
        return memory(site.process.pid), len([*Path(f"/proc/{site.process.pid}/fd").iterdir()])

    # After so many handshakes that make no call, Spin has stopped watching for the ends of connections.
    for _ in range(64):
        with lab.cdn.connect(HTTPS) as connection:
            connection.sendall(b"\x16")
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    before, after = footprint_after(2), footprint_after(4)
    # A handshake that was left half done would keep some 50 KiB.
    assert after[0] - before[0] < 2 << 20 and after[1] <= before[1] + 1
    cancelled = [
        event for event in deployment.trace.events() if "ended the connection" in event.get("failed", "")
    ]
    assert len(cancelled) >= 200 and in_flight(deployment) == 0 and site.process.output() == ""


def test_a_reload_finishes_suspended_calls_and_an_exit_drops_them(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(PATIENT)
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    owner = deployment.sprys["customer"]
    with ThreadPoolExecutor(4) as clients:
        with frozen(owner):
            made = [clients.submit(shake_hands, lab, key) for _ in range(4)]
            await_in_flight(deployment, 4)
            old = workers(site)
            site.process.child.send_signal(signal.SIGHUP)
        assert [it.result() for it in made] == ["TLSv1.3"] * 4
    site.process.wait_until(lambda: not workers(site) & old, "the old workers to end")
    reload(site)
    with frozen(owner), say_hello(lab) as connection:
        await_in_flight(deployment, 1)
        assert site.process.stop() == 0 and not connection.recv(1)
    assert site.process.output() == ""


def test_a_suspended_call_outlasts_homes_spry_and_is_suspended_again(lab, deploy):
    key, deployment, site, _ = start(lab, deploy, "nginx")
    owner = deployment.sprys["customer"]
    with ThreadPoolExecutor() as clients:
        with frozen(owner):
            made = clients.submit(shake_hands, lab, key)
            await_in_flight(deployment, 1)
            with frozen(site.process):
                kill(deployment.sprys["cdn"])
                deployment.serve(lab.cdn)
                # A call waits only two seconds for a link.
                owner.child.send_signal(signal.SIGCONT)
                deployment.sprys["cdn"].wait_for_output("connected to customer")
                owner.child.send_signal(signal.SIGSTOP)
            assert site.curl(scheme="http").stdout == PAGE and not made.done()
        assert made.result() == "TLSv1.3"


def test_calls_past_the_limit_fail_at_once(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(PATIENT)
    configuration = CONFIGURATION.replace(
        "events {}", "worker_rlimit_nofile 4096; events { worker_connections 999; }"
    )
    under = ["prlimit", "--nofile=4096", *deployment.spin()]
    site = Site(lab, lab.cdn, key, under, configuration=configuration).ready()
    with ExitStack() as stack, frozen(deployment.sprys["customer"]):
        for _ in range(MOST_SUSPENDED):
            stack.enter_context(say_hello(lab))
        await_in_flight(deployment, MOST_SUSPENDED)
        assert (
            not serves(site) and f"{MOST_SUSPENDED} calls are waiting for customer" in site.process.output()
        )
    await_in_flight(deployment, 0)
    assert serves(site)


def test_a_server_that_does_not_use_epoll_just_waits(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(CALLS)
    with_poll = [*deployment.spin(), "sh", "-c", 'exec "$@" -de', "-"]
    example = Example(lab, lab.cdn, "haproxy", key, with_poll).ready()
    assert example.ask() == example.answer


CLIENTS = {
    "nginx": """daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; server {{ listen 8080; location / {{
            proxy_pass https://127.0.0.1:8443; proxy_ssl_session_reuse off;
            proxy_ssl_certificate {0}; proxy_ssl_certificate_key {1}; }} }} }}""",
    "haproxy": """global
            nbthread 1
        listen proxy
            mode http
            bind :8080
            server origin 127.0.0.1:8443 ssl verify none no-ssl-reuse pool-max-conn 0 crt {1}\n""",
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_proxy_suspends_the_calls_for_its_client_certificate(lab, deploy, name):
    key, deployment = Key(lab.customer, "P-256"), deploy(PATIENT)
    certificate, configuration = lab.directory / "client.crt", lab.directory / "proxy.conf"
    certificate.write_text(key.certificate)
    key.file.write_text(key.file.read_text() + key.certificate)
    demands = f"listen 8443 ssl; ssl_verify_client on; ssl_client_certificate {certificate};"
    Site(
        lab, lab.cdn, Key(lab.cdn, "P-256"), (), {}, CONFIGURATION.replace("listen 443 ssl;", demands)
    ).ready()
    configuration.write_text(CLIENTS[name].format(certificate, key.path))
    command = ["-p", lab.directory, "-e", "stderr", "-c"] if name == "nginx" else ["-f"]
    proxy = lab.cdn.spawn(*deployment.spin(), name, *command, configuration)

    def fetch():
        return lab.cdn.run("curl", "-qsS", "--noproxy", "*", "http://127.0.0.1:8080/", check=False).stdout

    proxy.wait_until(lambda: fetch() == PAGE, "a first response")
    with ThreadPoolExecutor(4) as clients:
        with frozen(deployment.sprys["customer"]):
            made = [clients.submit(fetch) for _ in range(4)]
            await_in_flight(deployment, 4)
        assert [it.result() for it in made] == [PAGE] * 4


def test_a_redis_replica_suspends_the_call_for_its_client_certificate(lab, deploy):
    key, primarys, deployment = Key(lab.customer, "P-256"), Key(lab.cdn, "P-256"), deploy(PATIENT)
    certificates = {it: lab.directory / f"{it.owner.name}.crt" for it in (key, primarys)}
    for it, path in certificates.items():
        path.write_text(it.certificate)

    def start_redis(under, own, other, *options):
        files = ["--tls-cert-file", certificates[own], "--tls-key-file", own.path]
        files += ["--tls-ca-cert-file", certificates[other], "--dir", lab.directory, "--save", ""]
        server = lab.cdn.spawn(*under, "redis-server", "--bind", "127.0.0.1", *files, *options)
        server.wait_for_output("Ready to accept")
        return server

    start_redis([], primarys, key, "--port", 0, "--tls-port", 6380, "--repl-diskless-sync-delay", 0)
    replica = start_redis(deployment.spin(), key, primarys, "--tls-replication", "yes")
    with frozen(deployment.sprys["customer"]):
        lab.cdn.run("redis-cli", "replicaof", "127.0.0.1", 6380)
        await_in_flight(deployment, 1)
        assert "master_link_status:down" in lab.cdn.run("redis-cli", "info", "replication", timeout=20).stdout
    replica.wait_for_output("sync: Finished with success")
    assert "spin: " not in replica.output()


WRITER = """import os, ssl, sys, threading
reader, writer = os.pipe()
for _ in range(40):
    os.write(writer, b"x"), os.read(reader, 1)
counts = []
thread = threading.Thread(target=lambda: counts.append(os.write(writer, bytes(1 << 18))))
thread.start()
taken = len(os.read(reader, 1))
ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*sys.argv[1:])
while thread.is_alive() and taken < 1 << 18:
    taken += len(os.read(reader, 1 << 16))
thread.join()
print(counts)
"""


def test_loading_a_key_cuts_no_other_threads_write_short(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(CALLS)
    (lab.directory / "tls.crt").write_text(key.certificate)
    command = ["/usr/bin/python3", "-c", WRITER, lab.directory / "tls.crt", key.path]
    assert lab.cdn.run(*deployment.spin(trace=False), *command).stdout == f"[{1 << 18}]\n"
