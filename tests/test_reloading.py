"""Changing the policy under running Sprys and running programs."""

import json
import os
import shutil
import signal
import ssl
import subprocess
from contextlib import suppress
from string import Template

import pytest

from lab import Key, Lab, Search, Site, policy, wait_until
from lab.deployment import SPRY
from lab.nginx import PAGE, POLICY, STOCK
from lab.tenants import NAMES, Tenants
from lab.tenants import POLICY as TENANTS_POLICY

# Runs each line that it is sent, and answers with a line.
OBEY = """import os, sys
for line in sys.stdin:
    try: print(repr(eval(line)), flush=True)
    except OSError as error: print(error.strerror, flush=True)
"""
OLD = "secrets:\n  old: { owner: cdn }\nresources:\n- { path: /run/cdn/old, owner: cdn, secret: old }\n"
NEW = OLD.replace("secrets:\n", "secrets:\n  new: { owner: cdn }\n") + (
    "- { path: /run/cdn/new, owner: cdn, secret: new }\n"
)


def status(host):
    return json.loads(host.run(SPRY, "status", "--json").stdout)


def rewrite(deployment, template, *hosts):
    deployment.policy.write_text(Template(template).safe_substitute(deployment.public_keys))
    for host in hosts:
        host.run(SPRY, "reload")


@pytest.fixture
def keyless(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(POLICY)
    site = Site(
        lab, lab.cdn, key, under=deployment.spin(), settings=STOCK | {"worker_processes": "1"}
    ).ready()
    assert site.curl().stdout == PAGE
    return deployment, site


class Program:
    """A Python under Spin that outlasts changes of policy."""

    def __init__(self, lab, deployment):
        for name in ("old", "new", "other"):
            lab.cdn.file(f"/run/cdn/{name}").write_text(f"{name} words")
        command = (*deployment.spin(), "/usr/bin/python3", "-Sc", OBEY)
        self.child = lab.cdn._start(command, {}, subprocess.PIPE, subprocess.PIPE)
        assert self.ask("1") == "1"

    def ask(self, expression):
        self.child.stdin.write(f"{expression}\n")
        self.child.stdin.flush()
        return self.child.stdout.readline().strip()

    def copy(self, source):
        """Gives the count written, or the error."""
        if not source.isdigit():
            source = f"os.open('/run/cdn/{source}', 0)"
        return self.ask(f"os.write(os.open('/dev/null', 1), os.read({source}, 99))")

    def end(self):
        errors = self.child.communicate(timeout=60)[1]
        return self.child.returncode, errors


def test_a_bad_policy_leaves_the_old_in_force(lab, keyless):
    deployment, site = keyless
    twins, spry = lab.customer.twins(), deployment.sprys["customer"]
    rewrite(deployment, POLICY.replace("release:", "relase:"))
    for pid in lab.customer.pids():  # As `killall -HUP spry` would.
        with suppress(OSError):
            if SPRY.samefile(f"/proc/{pid}/exe"):
                os.kill(pid, signal.SIGHUP)
    spry.wait_for_output(r'old policy stays.*policy.yaml:\d+: unknown field "relase"')
    assert "relase" in status(lab.customer)["reload_error"]
    for template, complaint in [
        (POLICY.replace("$customer", "A" * 43 + "="), "is not the key that the policy gives customer"),
        (POLICY.replace("home: cdn", "home: customer"), "restart Spry"),
        (POLICY.replace("192.0.2.2", "192.0.2.9").replace("[openssl/sign]", "[]"), "cannot listen at"),
    ]:
        rewrite(deployment, template)
        refusal = lab.customer.run(SPRY, "reload", check=False)
        assert refusal.returncode == 1 and complaint in refusal.stderr
    assert site.curl().stdout == PAGE and lab.customer.twins() == twins

    rewrite(deployment, POLICY)
    deployment.policy.chmod(0o600)  # Only the root process can read it.
    spry.child.send_signal(signal.SIGHUP)
    spry.wait_for_output("reloaded")
    assert status(lab.customer)["reload_error"] is None and lab.customer.twins() == twins


def test_no_twin_goes_on_under_a_withdrawn_release(lab, keyless):
    deployment, site = keyless
    twins = set(lab.customer.twins())
    rewrite(deployment, POLICY.replace("[openssl/sign]", "[]"), lab.customer)
    wait_until(lambda: not twins & set(lab.customer.twins()), "the twins to go")
    assert site.curl().returncode != 0
    (peer,) = status(lab.customer)["peers"]
    assert peer["links"] == 1 and peer["plantings"] > 1


def test_a_withdrawn_rule_takes_the_key_out_of_the_vault(lab, keyless):
    deployment, site = keyless
    rewrite(deployment, POLICY.replace("tls.key", "other.key"), lab.customer)
    deployment.sprys["cdn"].wait_for_output("the policies disagree on owner of /run/customer/tls.key")
    rewrite(deployment, POLICY, lab.customer)
    wait_until(lambda: status(lab.cdn)["peers"][0]["up"], "the link")
    assert site.curl().returncode != 0
    site.process.child.send_signal(signal.SIGHUP)
    site.process.wait_until(lambda: site.curl().stdout == PAGE, "nginx to load the key again")


def test_new_terms_that_withdraw_nothing_keep_the_key(lab, keyless):
    deployment, site = keyless
    more = (
        POLICY.replace("2:7401", "2:7402")
        + "  - { path: /run/customer/note, owner: customer, access: migrate }\n"
    )
    rewrite(deployment, more, lab.customer, lab.cdn)
    assert site.curl().stdout == PAGE
    lab.customer.file("/run/customer/note").write_text("hello")
    assert lab.cdn.run(*deployment.spin(), "cat", "/run/customer/note").stdout == "hello"


def test_rotated_keys_replace_the_old(lab, keyless):
    deployment, site = keyless
    deployment.public_keys["customer"] = deployment.new_key(lab.customer)
    rewrite(deployment, POLICY, lab.customer)
    deployment.sprys["cdn"].wait_for_output("wrong key for customer")
    deployment.public_keys["cdn"] = deployment.new_key(lab.cdn)
    rewrite(deployment, POLICY, lab.cdn, lab.customer)
    site.process.child.send_signal(signal.SIGHUP)
    site.process.wait_until(lambda: site.curl().stdout == PAGE, "nginx to load the key again")
    assert status(lab.cdn)["peers"][0]["key"] == deployment.public_keys["customer"]


def test_a_running_nginx_gains_and_loses_a_tenant():
    def serves(name):
        with suppress(ssl.SSLError, ConnectionError):
            return tenants.fetch(name) == f"Welcome to the {name}.\n"
        return False

    first, second = NAMES[:2]
    with Lab("cdn", first, second) as lab:
        tenants = Tenants(lab, exclusive=False)
        folder = lab.cdn.file(TENANTS_POLICY).with_name("tenants")
        (folder / f"{second}.yaml").rename(folder / "aside")
        lab.cdn.run(SPRY, "reload")
        assert [peer["domain"] for peer in status(lab.cdn)["peers"]] == [first]
        nginx = tenants.nginx([first], master=True)
        nginx.wait_until(lambda: serves(first), "a first response")
        twins = lab.hosts[1].twins()

        (folder / "aside").rename(folder / f"{second}.yaml")
        shutil.copy(folder / f"{second}.yaml", lab.hosts[1].file(TENANTS_POLICY).with_name("tenants"))
        for host in lab.hosts[:2]:
            host.run(SPRY, "reload")
        assert serves(first) and lab.hosts[1].twins() == twins
        sites = lab.directory / f"nginx-{first}-1/sites"
        (sites.parent / f"{second}.crt").write_text(tenants.keys[second].certificate)
        (sites / "new.conf").write_text((sites / f"{first}.conf").read_text().replace(first, second))
        nginx.child.send_signal(signal.SIGHUP)
        nginx.wait_until(lambda: serves(second), "the new tenant's site")
        assert tenants.holders(Search(tenants.keys[second].secret_numbers())) == [second]

        (folder / f"{second}.yaml").unlink()
        lab.cdn.run(SPRY, "reload")
        wait_until(lambda: not lab.hosts[2].twins(), "the old tenant's twins to go")
        assert not serves(second) and serves(first)
        assert status(lab.cdn)["peers"][0]["links"] == 1 and "exited" not in nginx.output()


def test_a_running_program_labels_what_has_become_secret(lab, deploy):
    deployment = deploy(policy(lab, OLD + "- { path: /run/cdn/other, owner: cdn }\n"))
    program = Program(lab, deployment)
    direct, served, kept = (program.ask(f"os.open('/run/cdn/{name}', 0)") for name in ("new", "other", "old"))
    assert program.copy("new") == "9" and program.copy("old") == "Permission denied"
    other = "- { path: /run/cdn/other, owner: cdn, secret: new }\n"
    rewrite(deployment, policy(lab, NEW + other), lab.cdn)
    assert program.copy(direct) == "Bad file descriptor"
    assert program.copy(served) == "Stale file handle"
    assert [program.copy(source) for source in ("new", kept)] == ["Permission denied"] * 2
    code, errors = program.end()
    assert code == 0 and f"descriptor {direct} " in errors
    assert [line.split('"')[1] for line in errors.splitlines() if "let out" in line] == ["old", "new", "old"]


def test_a_secret_that_needs_other_summaries_is_refused_after_a_restart_too(lab, deploy):
    deployment = deploy(policy(lab, ""))
    program = Program(lab, deployment)
    assert program.copy("new") == "9"
    deployment.sprys["cdn"].stop()
    rewrite(deployment, policy(lab, NEW))
    deployment.serve(lab.cdn)
    assert program.ask("os.open('/run/cdn/new', 0)") == "Permission denied" and program.copy("other") == "11"
    assert "lacked when the program started; start it again" in program.end()[1]


@pytest.mark.parametrize(
    ("before", "rules", "reason"),
    [
        (
            "(kept := __import__('mmap').mmap(os.open('/run/cdn/new', 0), 0, 2, 1))",
            NEW,
            "/run/cdn/new mapped",
        ),
        ("len(os.read(os.open('/run/cdn/old', 0), 9))", "", 'may hold secret "old"'),
        ("1", OLD.replace("cdn }", "cdn, env: TOKEN }"), "a variable or standard input"),
    ],
    ids=["mapped", "withdrawn", "environment"],
)
def test_a_program_that_cannot_follow_the_policy_stops(lab, deploy, before, rules, reason):
    deployment = deploy(policy(lab, OLD))
    program = Program(lab, deployment)
    program.ask(before)
    rewrite(deployment, policy(lab, rules), lab.cdn)
    assert program.ask("1") == ""
    code, errors = program.end()
    assert code == 125 and "the policy has changed" in errors and reason in errors
