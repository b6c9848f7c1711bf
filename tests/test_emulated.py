"""What needs another CPU or kernel than ours: protection keys, fewer instruction sets, and Linux 6.1."""

import errno
import re
from pathlib import Path

import pytest
from guest import HOME, PEER, Trial, build, scenarios
from test_strays import SECRET, owner
from test_travel import CHECKSUM

from lab import Deployment, Key, Site, wait_until
from lab.deployment import IDENTITY, REPOSITORY, SPIN, SPRY
from lab.emulator import PATIENCE, emulate, wait_for_output
from lab.nginx import PAGE, POLICY

pytestmark = pytest.mark.long

PROGRAMS = [SPIN, SPRY, SPRY.with_name("criu")]
OPENED_BY_GUESTS = Path("/lib/x86_64-linux-gnu/libz.so.1")


def run_all(lab, cpu, trial, commands):
    """Runs commands in one machine, and gives each one's status and output."""
    frame = """
        cd $(mktemp -d); echo "<<<"; (setsid {} 2>/errors; echo $? >/status) | cat
        echo ">>> $(cat /status)"; cat /errors
    """
    script = "".join(frame.format(" ".join(map(str, command))) for command in commands)
    named = [word for command in commands for word in command if isinstance(word, Path)]
    machine = emulate(lab.cdn, lab.directory, cpu, [*PROGRAMS, OPENED_BY_GUESTS, *named], script)
    machine.wait(PATIENCE)
    print(machine.output())
    return [
        (int(status), text)
        for text, status in re.findall(r"<<<\n(.*?)>>> (\d+)", machine.output(), re.DOTALL)
    ]


@pytest.fixture
def trial(lab):
    trial = Trial(lab.directory)
    trial.domains[PEER]["timeout"] = "10m"  # CRIU is slow there.
    return trial


def stray_commands(trial, names):
    files = {domain: trial.secret(f"of-{domain}", domain, SECRET) for domain in (HOME, PEER)}
    return [
        [SPIN, "--policy", trial.policy(), "--", build("strays"), name, files[owner(name)]] for name in names
    ]


def test_protection_keys_stop_stray_writes(lab, trial):
    commands = stray_commands(trial, scenarios("strays"))
    assert run_all(lab, "max", trial, commands) == [(errno.EACCES, "faulted\n")] * len(commands)


def test_without_keys_a_stray_write_loses_a_label(lab, trial):
    assert run_all(lab, "max,-pku", trial, stray_commands(trial, ["labels"])) == [(0, SECRET.decode())]


def test_a_program_cannot_use_keys_to_unlock_a_page(lab, trial):
    secret, routes = trial.secret("data", HOME, SECRET), ["wrpkru", "xrstor", "pkey_calls"]
    native = [[build("unlocking"), route, secret] for route in routes]
    spun = [[SPIN, "--policy", trial.policy(), "--", *command] for command in native]
    results = run_all(lab, "max", trial, native + spun)
    assert results[:3] == [(0, SECRET.decode())] * 3
    assert (
        all(status in (errno.EACCES, 125) and text == "" for status, text in results[3:])
        and len(results) == 6
    )


def test_the_fast_path_works_with_keys(lab, trial):
    secret = trial.secret("data", HOME, SECRET)
    native = [[build("fast_path"), name, "$PWD", secret] for name in scenarios("fast_path", "PARITY")]
    spun = [[SPIN, "--policy", trial.policy(), "--", *command] for command in native]
    results = run_all(lab, "max", trial, native + spun)
    assert [status for status, _ in results] == [0] * 2 * len(native)
    assert results[len(native) :] == results[: len(native)]


@pytest.mark.parametrize("owner", [HOME, PEER])
@pytest.mark.parametrize("guest", ["memory", "processes", "signals", "threads"])
def test_programs_behave_natively_with_keys(lab, trial, guest, owner):
    secret = trial.secret("data", owner, SECRET)
    native = [[build(f"travel/{guest}"), name, secret, CHECKSUM] for name in scenarios(f"travel/{guest}")]
    spun = [[SPIN, "--policy", trial.policy(), "--", *command] for command in native]
    expected = [(0, trial.native(*command).stdout.decode()) for command in native]
    assert run_all(lab, "max", trial, spun) == expected


@pytest.mark.parametrize(("cpu", "level"), [("Haswell-v4", "x86-64-v3"), ("Denverton-v3", "x86-64-v2")])
def test_nginx_signs_on_an_older_cpu(lab, cpu, level):
    """Home is this machine. Neither peer has AVX-512 or XSAVEC, and the second has no AVX or BMI at all."""
    key, deployment = Key(lab.customer, "P-256"), Deployment(lab, f"{POLICY}cpu: {level}\n")
    policy = deployment.policy.read_text().replace(f"{lab.customer.address}:", "10.0.2.15:")
    script = f"""
        mkdir -p {key.path.parent}; umask 77
        echo '{key.pem()}' >{key.path}; echo '{lab.customer.file(IDENTITY).read_text()}' >{IDENTITY}
        cat >/policy.yaml <<'END'\n{policy}\nEND
        {SPRY} serve --policy /policy.yaml --domain {PEER} --key {IDENTITY}
    """
    deployment.policy.write_text(
        deployment.policy.read_text().replace("customer: {", "customer: { timeout: 10m,")
    )
    wait_for_output(emulate(lab.customer, lab.directory, cpu, PROGRAMS, script, port=7401), "ready")
    deployment.serve(lab.cdn)
    site = Site(lab, lab.cdn, key, deployment.spin(), {})
    wait_until(lambda: len(deployment.trace.moves()) > 1 or not site.process.running(), "a visit", PATIENCE)
    site.ready()
    for version in ["1.2", "1.3"]:
        assert site.curl(f"--tlsv{version}", "--tls-max", version).stdout == PAGE
    assert any(event["event"] == "release" for event in deployment.trace.events())


def test_call_visits_work_on_debian_12s_own_kernel(lab):
    """Both domains and nginx run there as an ordinary user."""
    key, files = Key(lab.customer, "P-256"), lab.directory / "files"
    files.mkdir()
    (files / "tls.key").write_text(key.pem())
    (files / "tls.crt").write_text(key.certificate)
    configuration = (REPOSITORY / "packaging/kubernetes/edge/nginx.conf").read_text()
    (files / "nginx.conf").write_text(configuration.replace("/etc/site", str(files)))
    (files / "steps").write_text(f"""
        set -e; export PATH={SPRY.parent}:/usr/sbin:/usr/bin:/bin
        home="env HOME=/tmp/home"; owner="env HOME=/tmp/owner"
        a=$($home spry init cdn)
        b=$($owner spry init shop --home cdn --address 127.0.0.1:7401 --sign {files}/tls.key \\
            --share {files}/tls.crt)
        $home $b --yes; $owner $a --yes
        $owner spry serve & $home spry serve &
        until $home spin doctor >/tmp/doctor; do sleep 1; done; cat /tmp/doctor
        $home spin -- nginx -e stderr -c {files}/nginx.conf
        printf 'GET / HTTP/1.0\\r\\n\\r\\n' |
            openssl s_client -quiet -verify_return_error -CAfile {files}/tls.crt 127.0.0.1:8443
        $home spry status
    """)
    programs = [SPIN, SPRY, Path("/usr/sbin/nginx"), Path("/usr/bin/openssl"), *files.iterdir()]
    script = f"chmod 755 /; timeout 120 su nobody -s /bin/sh {files}/steps"
    machine = emulate(lab.cdn, lab.directory, "max", programs, script, kernel="kernel-6.1")
    machine.wait(PATIENCE)
    output = machine.output()
    assert "kernel: Linux 6.1." in output and "keyless\n" in output and "calls:   1\n" in output, output
