"""Debian's servers, keyless by calls: through reloads, upgrades, a change of key, and outages."""

import os
import shutil
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import test_workers
from test_outages import SEVERAL, kill, recovers, reload, serves
from test_reloading import rewrite, status

from lab import Deployment, Example, Key, Lab, Search, Site, policy, wait_until
from lab.deployment import STATE
from lab.hosts import PATIENCE
from lab.nginx import CALLS, CONFIGURATION, PAGE, POLICY, STOCK
from lab.tripwire import Tripwire

VERSIONS = {"1.2": ssl.TLSVersion.TLSv1_2, "1.3": ssl.TLSVersion.TLSv1_3}


def assert_keyless(lab, deployment, *keys):
    for key in keys:
        search = Search(key.secret_numbers())
        assert search.in_memory(lab.customer.executors())
        assert not search.in_memory(lab.cdn.pids())
        assert not search.in_files(lab.cdn.own_files() + lab.shared_files())
    assert {event["scope"] for event in deployment.trace.events() if event["event"] == "migrate"} == {"call"}


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256", "Ed25519", "Ed448"])
@pytest.mark.serves("OpenSSL 3", "sign", "nginx")
@pytest.mark.sampled
def test_nginx_is_keyless(lab, deploy, kind):
    key, deployment = Key(lab.customer, kind), deploy(CALLS, capture=True)
    # Not every build of OpenSSL offers Ed448 by default.
    schemes = "RSA-PSS+SHA256:RSA+SHA384:ECDSA+SHA256:ed25519:ed448"
    configuration = CONFIGURATION.replace(
        "root html;", f"root html; ssl_conf_command SignatureAlgorithms {schemes};"
    )
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK, configuration).ready()
    assert deployment.trace.moves() == []
    for version in ("-tls1_2", "-tls1_3"):
        assert PAGE in site.s_client(version, "-sigalgs", schemes).stdout
    if kind == "RSA-2048":
        assert PAGE in site.s_client("-tls1_2", "-sigalgs", "RSA+SHA384").stdout
    assert "spin: " not in site.process.output()
    assert_keyless(lab, deployment, key)
    assert {status(host)["peers"][0]["calls"] for host in lab.hosts} == {2 + (kind == "RSA-2048")}


@pytest.mark.parametrize(
    ("text", "runs"), [(CALLS.replace("[sign]", "[openssl/sign]"), False), (POLICY, True)]
)
def test_no_criu_runs_unless_a_process_is_to_move(lab, deploy, text, runs):
    criu, ran = lab.directory / "criu", lab.directory / "ran"
    criu.write_text(f"#!/bin/sh\ntouch {ran}\nexit 1\n")
    criu.chmod(0o755)
    key, deployment = Key(lab.customer, "P-256"), deploy(text, env={"SPRY_CRIU": str(criu)})
    signing = lab.cdn.run(*deployment.spin(), "openssl", "dgst", "-sign", key.path, check=False)
    assert (ran.exists(), signing.returncode != 0) == (runs, runs)


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256"])
@pytest.mark.parametrize("name", Example.NAMES)
@pytest.mark.sampled
def test_a_server_is_keyless(lab, deploy, name, kind):
    key, deployment = Key(lab.customer, kind), deploy(CALLS, capture=True)
    example = Example(lab, lab.cdn, name, key, deployment.spin()).ready()

    def handshake(version):
        context = ssl.create_default_context(cadata=key.certificate)
        context.minimum_version = context.maximum_version = VERSIONS[version]
        connection = lab.cdn.connect(6379 if name == "redis" else 443)
        with context.wrap_socket(connection, server_hostname="localhost") as secured:
            return secured.version()

    with ThreadPoolExecutor(4) as clients:
        assert list(clients.map(handshake, [*VERSIONS] * 10)) == ["TLSv1.2", "TLSv1.3"] * 10
    assert example.ask() == example.answer and "spin: " not in example.process.output()
    assert_keyless(lab, deployment, key)


def test_static_rsa_fails_its_own_handshake(lab, deploy):
    key, deployment = Key(lab.customer, "RSA-2048"), deploy(CALLS)
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    assert PAGE not in site.s_client("-tls1_2", "-cipher", "AES128-GCM-SHA256").stdout
    assert "it would decrypt" in site.process.output() and serves(site)


def test_nginx_opens_an_encrypted_key_with_the_released_policy(lab, deploy):
    key, passwords = Key(lab.customer, "P-256"), lab.customer.private / "passwords"
    search, password = Search(key.secret_numbers()), os.urandom(12).hex()
    key.file.write_text(key.pem("-aes256", "-passout", f"pass:{password}"))
    lab.customer.file(passwords).write_text(f"a wrong one\r\n{password}\r\n")
    rules = f"    password: {passwords}\n  - {{ path: {passwords}, owner: customer, secret: tls-key }}\n"
    deployment = deploy(
        CALLS.replace("[sign]", "[openssl/sign, openssl/encrypted-key]") + rules, capture=True
    )
    configuration = CONFIGURATION.replace("root html;", f"root html; ssl_password_file {passwords};")
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK, configuration).ready()
    reload(site)
    assert serves(site) and "spin: " not in site.process.output()
    for secret in (search, Search({"password": password.encode()})):
        assert secret.in_memory(lab.customer.executors()) or secret.in_files([lab.customer.file(passwords)])
        assert not secret.in_memory(lab.cdn.pids()) and not secret.in_files(lab.cdn.own_files())


def test_renewing_and_upgrading_a_daemon_fail_no_request(lab, deploy):
    """With certbot's links, and no rule that asks for a move."""
    rules = test_workers.RULES.replace(" visits: process,", "").replace(", access: migrate", "")
    nginx = test_workers.Daemon(lab, deploy(policy(lab, rules), capture=True))
    with nginx.under_load() as served:
        wait_until(lambda: len(nginx.signers()) == 2, "both workers to sign")
        key, old = nginx.issue("P-256"), nginx.workers()
        (nginx.directory / "trusted").write_text("".join(key.certificate for key in nginx.keys))
        (nginx.directory / "trusted").replace(nginx.certificate)
        nginx.control("-s", "reload")
        wait_until(lambda: served[key.certificate] and not old & nginx.workers(), "the new certificate")

        master, signers = nginx.master(), nginx.signers()
        os.kill(master, signal.SIGUSR2)
        wait_until((nginx.directory / "nginx.pid.oldbin").exists, "the old master to step aside")
        wait_until(
            lambda: nginx.signers() - signers and any(map(nginx.is_master, lab.cdn.pids())), "a new one"
        )
        os.kill(master, signal.SIGQUIT)
        wait_until(lambda: master not in lab.cdn.pids(), "the old master to end")
        before = served.total()
        wait_until(lambda: served.total() > before + 10, "more requests")
    assert "spin: " not in nginx.process.output()
    assert_keyless(lab, nginx.deployment, *nginx.keys)


def test_a_replaced_key_works_until_nginx_has_reloaded(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(CALLS)
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    new = Key(lab.customer, "RSA-2048")
    lab.cdn.run(*deployment.spin(), "openssl", "dgst", "-sign", new.path)
    rewrite(deployment, CALLS + "  - { path: /run/customer/note, owner: customer }\n", *lab.hosts)
    recovers(site)

    # The old key was only in the executor.
    kill(deployment.sprys["customer"])
    deployment.serve(lab.customer)
    wait_until(lambda: not serves(site) and "has another key now" in site.process.output(), "the cause")
    assert status(lab.cdn)["peers"][0]["failing"]
    site.certificate.write_text(new.certificate)
    reload(site)
    assert serves(site)


@pytest.mark.parametrize("loss", ["executor", "customer", "cdn", "customer's state", "cdn's state", "keys"])
def test_handshakes_come_back_with_no_reload(lab, deploy, loss):
    key, deployment = Key(lab.customer, "Ed25519"), deploy(CALLS)
    site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
    assert serves(site)
    if loss == "executor":
        os.kill(*lab.customer.executors(), signal.SIGKILL)
        assert serves(site)
    elif loss == "keys":
        deployment.public_keys = {host.name: deployment.new_key(host) for host in lab.hosts}
        rewrite(deployment, CALLS, *lab.hosts)
    else:
        host = lab.cdn if loss.startswith("cdn") else lab.customer
        kill(deployment.sprys[host.name])
        assert not serves(site) and site.curl(scheme="http").stdout == PAGE
        if loss.endswith("state"):
            shutil.rmtree(host.file(STATE))
        deployment.serve(host)
    recovers(site)
    assert "exited on signal" not in site.process.output()


def test_any_of_the_owners_hosts_that_has_the_key_answers():
    with Lab("cdn", "customer", "empty", "spare") as lab:
        hosts = ", ".join(f"{{ address: '{it.address}:7401', key: '${it.name}' }}" for it in lab.hosts[1:])
        text = SEVERAL.format(cdn="{ key: '$cdn' }", customer=f"[{hosts}]").replace("visits: process", "")
        key, deployment, spare = Key(lab.customer, "RSA-2048"), Deployment(lab, text), lab.hosts[3]
        spare.file(key.path).parent.mkdir()
        spare.file(key.path).write_text(key.pem("-traditional"))
        deployment.domains |= {"empty": "customer", "spare": "customer"}
        deployment.serve()
        wait_until(lambda: all(peer["up"] for peer in status(lab.cdn)["peers"]), "every link")
        site = Site(lab, lab.cdn, key, deployment.spin(), STOCK).ready()
        assert serves(site) and not spare.executors()
        kill(deployment.sprys["customer"])
        assert all(serves(site) for _ in range(4)) and spare.executors()


@pytest.mark.parametrize("fault", ["cut", "stall", "executor", "customer", "cdn"])
@pytest.mark.parametrize("step", [1, 2], ids=["request", "reply"])
def test_a_fault_fails_at_most_its_own_call(lab, fault, step):
    wire, key = Tripwire(lab.cdn, lab.customer), Key(lab.customer, "P-256")
    deployment = Deployment(lab, CALLS.replace("customer: { a", "customer: { timeout: 2s, a"))
    policies = {"customer": deployment.policy, "cdn": lab.directory / "cdn.yaml"}
    policies["cdn"].write_text(
        deployment.policy.read_text().replace(f"{lab.customer.address}:7401", wire.address)
    )

    def revive():
        for host in reversed(lab.hosts):
            if host.name not in deployment.sprys or not deployment.sprys[host.name].running():
                deployment.policy = policies[host.name]
                deployment.serve(host)
        wait_until(lambda: status(lab.cdn)["peers"][0]["up"], "the link")

    def bring_about():
        if fault == "executor":
            os.kill(*lab.customer.executors(), signal.SIGKILL)
        else:
            kill(deployment.sprys[fault]) if fault in policies else getattr(wire, fault)()

    try:
        revive()
        site = Site(lab, lab.cdn, key, deployment.spin()).ready()
        with site.connect() as bystander:
            wire.arm(step, bring_about)
            with suppress(OSError):
                serves(site)
            assert wire.tripped.wait(PATIENCE)
            wire.resume()
            revive()
            assert all(serves(site) for _ in range(3)) and test_workers.get(bystander) == PAGE
    finally:
        wire.close()


SHARER = """import os, socket, sys
def show(fd):
    print(os.read(fd, 5).decode(), flush=True)
fd = os.open(sys.argv[1], os.O_RDONLY)
show(fd)
if sys.argv[2] == "another":
    os.open(sys.argv[1], os.O_RDONLY)
elif sys.argv[2] == "fork":
    os.wait() if os.fork() else (show(fd), os._exit(0))
elif sys.argv[2] == "send":
    ours, theirs = socket.socketpair()
    socket.send_fds(ours, [b"x"], [fd])
    show(socket.recv_fds(theirs, 1, 1)[1][0])
elif sys.argv[2] == "exec":
    os.dup2(fd, 0)
    os.execv("/usr/bin/head", ["head", "-c5"])
show(fd)
print(os.lseek(fd, 0, os.SEEK_CUR), os.lseek(fd, 0, os.SEEK_END) == os.fstat(fd).st_size)
"""


@pytest.mark.parametrize("how", ["alone", "another", "fork", "send", "exec"])
def test_a_stand_in_has_one_position_however_it_is_shared(lab, deploy, how):
    key, deployment = Key(lab.customer, "P-256"), deploy(CALLS)
    command = ["/usr/bin/python3", "-IS", "-c", SHARER, key.path, how]
    native = lab.customer.run(*command).stdout
    assert "BEGIN" in native and lab.cdn.run(*deployment.spin(trace=False), *command).stdout == native
