"""Installing, and docs/deploying.md, on machines that boot systemd and keep every change to themselves."""

import json
import re
import shutil
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path
from string import Template

import pytest

from lab import Key, Search, Site, wait_until
from lab.deployment import REPOSITORY
from lab.machines import Machines
from lab.nginx import PAGE, POLICY, get

GUIDE = (REPOSITORY / "docs/deploying.md").read_text()
OTHERS_LINE = "spry pair spry1.THE-OTHER-MACHINES-LINE"
SYSTEM = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "DEBIAN_FRONTEND": "noninteractive"}


@pytest.fixture
def lab():
    with Machines() as lab:
        yield lab


@pytest.fixture(scope="module")
def built_package(tmp_path_factory):
    directory = tmp_path_factory.mktemp("package")
    subprocess.run(["packaging/build-deb", directory], cwd=REPOSITORY, check=True, timeout=300)
    return next(directory.glob("*.deb"))


@pytest.fixture
def package(lab, built_package):
    return Path(shutil.copy(built_package, lab.directory))


def shell(lab, machine, script, **variables):
    script = f"set -euo pipefail; cd {lab.directory}\n{script}"
    outcome = machine.run("bash", "-c", script, env=SYSTEM | variables, timeout=300, check=False)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def follow(lab, heading):
    """Runs the commands of one section of the guide, as its reader would."""
    section = GUIDE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    machines = {"both": [lab.customer, lab.cdn], "the CDN": [lab.cdn], "the customer": [lab.customer]}
    output = ""
    for place, script in re.findall(r"(?s)```sh\n# On (.*?)\n(.*?)```", section):
        for machine in machines[place]:
            if "spin doctor" in script:  # A reader takes longer to type than a link takes to come up.
                wait_until(lambda m=machine: status(lab, m)["peers"][0]["up"], "the link")
            typed = script
            if OTHERS_LINE in script:
                line = shell(lab, lab.cdn if machine is lab.customer else lab.customer, "spry pair").strip()
                typed = script.replace(OTHERS_LINE, f"{line} --yes")
            output += shell(lab, machine, typed)
    return output


def status(lab, machine):
    return json.loads(shell(lab, machine, "spry status --json"))


def serves_the_customers_site(lab):
    certificate = lab.customer.file("/etc/site/tls.crt").read_text()
    context = ssl.create_default_context(cadata=certificate)
    context.check_hostname = False
    with suppress(ssl.SSLError, ConnectionError), context.wrap_socket(lab.cdn.connect(443)) as connection:
        return get(connection) == "keyless\n"
    return False


@pytest.mark.long
def test_the_guide(lab, package):
    def main_pid(machine, unit):
        return shell(lab, machine, f"systemctl show -P MainPID {unit}")

    headings = re.findall(r"(?m)^## (.*)", GUIDE)
    for heading in headings[:4]:
        output = follow(lab, heading)
    assert "keyless\n" in output and serves_the_customers_site(lab)
    assert not lab.cdn.file("/etc/site").exists()
    assert lab.cdn.file("/etc/spry/key").stat().st_mode & 0o777 == 0o640
    for machine in lab.hosts:
        assert shell(lab, machine, "ps -o user= -C spry,spry-root") == "spry\n"
    assert "successful" in shell(lab, lab.cdn, "spin -- nginx -t 2>&1")
    nginx, key = main_pid(lab.cdn, "nginx"), status(lab, lab.cdn)["key"]

    for machine in lab.hosts:
        shell(lab, machine, "systemctl stop spry; systemctl start spry")
        assert serves_the_customers_site(lab)

    for heading in headings[4:6]:
        follow(lab, heading)
        wait_until(lambda: serves_the_customers_site(lab), f"the site after '{heading}'")
    assert status(lab, lab.cdn)["key"] != key

    spry = main_pid(lab.customer, "spry")
    for machine in lab.hosts:
        shell(lab, machine, f"dpkg -i {package}")
    assert main_pid(lab.customer, "spry") != spry and main_pid(lab.cdn, "nginx") == nginx
    wait_until(lambda: serves_the_customers_site(lab), "the site, from the nginx of before the upgrade")
    assert headings[6] == "Upgrade"
    follow(lab, "Upgrade")
    assert serves_the_customers_site(lab)

    lab.cdn.file("/etc/spry/policy.yaml").write_text("version: 2\n")
    assert lab.cdn.run("systemctl", "reload", "spry", check=False).returncode
    assert serves_the_customers_site(lab)
    lines = shell(lab, lab.cdn, "journalctl --sync; journalctl -t spry -o json").splitlines()
    journal = {entry["MESSAGE"]: entry["PRIORITY"] for entry in map(json.loads, lines)}
    assert journal["connected to customer"] == "6"
    assert {priority for message, priority in journal.items() if "unknown version" in message} == {"3"}
    assert not any(message.startswith(("spry:", "<")) for message in journal)


def run_the_keyless_example(lab, prefix):
    """With the checkout out of sight."""
    key, policy = Key(lab.customer, "P-256"), lab.directory / "policy.yaml"
    keys = {m.name: shell(lab, m, "spry keygen | tee /run/key | spry pubkey").strip() for m in lab.hosts}
    policy.write_text(Template(POLICY).substitute(keys))
    for machine in (lab.customer, lab.cdn):
        shell(lab, machine, f"! test -e {REPOSITORY} || mount -t tmpfs none {REPOSITORY}")
        options = ["--policy", policy, "--key", "/run/key"]
        machine.spawn(f"{prefix}/bin/spry", "serve", *options, env=SYSTEM).wait_for_output("ready")
    site = Site(lab, lab.cdn, key, under=[f"{prefix}/bin/spin", "--"]).ready()
    assert site.curl().stdout == PAGE
    search = Search(key.secret_numbers())
    assert search.in_memory(lab.customer.twins()) and not search.in_memory([site.process.pid])


def test_the_package_runs_the_keyless_example(lab, package):
    for machine in lab.hosts:
        shell(lab, machine, f"dpkg -i {package}")
    run_the_keyless_example(lab, "/usr")
    assert "--study" in shell(lab, lab.cdn, "zcat /usr/share/man/man1/spin.1spry.gz").replace("\\", "")
    completion = ". /usr/share/bash-completion/completions/spry; COMP_WORDS=(spry sta); COMP_CWORD=1"
    assert shell(lab, lab.cdn, f"set +eu; {completion}; _spry spry sta spry; echo $COMPREPLY") == "status\n"


@pytest.mark.long
def test_the_model_checker_keeps_its_name(lab, package):
    """A stand-in for Debian's `spin` has its two files, and comes and goes on either side of ours."""
    make = """mkdir -p checker/DEBIAN checker/usr/bin checker/usr/share/man/man1
              printf 'Package: spin\nVersion: 6\nArchitecture: all\nMaintainer: x\nDescription: x\n' \\
                  >checker/DEBIAN/control
              echo 'echo checker' | install /dev/stdin checker/usr/bin/spin
              touch checker/usr/share/man/man1/spin.1.gz; dpkg-deb -b checker"""
    shell(lab, lab.cdn, make)
    for step, owner in [
        ("-i checker.deb", "checker"),
        (f"-i {package}", "checker"),
        ("-r spin", "spin"),
        ("-i checker.deb", "checker"),
    ]:
        assert shell(lab, lab.cdn, f"dpkg {step} >&2; spin --version").split()[0] == owner
    assert shell(lab, lab.cdn, "spry-spin --version").startswith("spin ")
    assert shell(lab, lab.cdn, "dpkg -P spin-spry >&2; spin") == "checker\n"


@pytest.mark.long
def test_a_clone_installs_and_runs_the_keyless_example(lab):
    clone, stage = lab.directory / "clone", lab.directory / "stage"
    subprocess.run(["git", "-c", "safe.directory=*", "clone", "-q", REPOSITORY.as_uri(), clone], check=True)
    subprocess.run(["make", "install", f"DESTDIR={stage}"], cwd=clone, check=True, timeout=3600)
    shutil.rmtree(clone)
    for machine in lab.hosts:
        shell(lab, machine, f"cp -a {stage}/usr/local /usr")
    run_the_keyless_example(lab, "/usr/local")
